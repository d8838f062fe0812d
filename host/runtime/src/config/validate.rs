//! The rules that a setting's type does not express.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use chrono::NaiveDate;
use serde_json::Value;
use ws_core::MAX_NVIRT;

use super::extra::Extra;
use super::keys::Problem;
use super::{Config, Device, HooksConfig, ModelConfig, Precision, ServerConfig, check_tenant};

type Checked = Result<(), Problem>;

const MAX_TOKENS: usize = 1 << 24;
const MAX_MIB: u64 = 1 << 24;

pub(super) fn check(config: &Config) -> Checked {
    let Config { model, hooks, server, guests, profiles, .. } = config;
    check_model(model)?;
    check_device_map(model)?;
    check_hooks(hooks)?;
    check_kv(config)?;
    check_memory(&config.memory)?;
    check_sizes(server)?;
    check_access(server)?;
    within("guests.max_withheld", Some(guests.max_withheld), 0..=4096)?;
    within("guests.max_rewound", Some(guests.max_rewound), 0..=1 << 20)?;
    within("guests.max_forced", Some(guests.max_forced), 0..=1 << 20)?;
    within("guests.max_branches", Some(guests.max_branches), 1..=64)?;
    within("guests.max_branch_tokens", Some(guests.max_branch_tokens), 1..=1 << 30)?;
    check_limits(&guests.limits)?;
    profiles.iter().try_for_each(|(name, extra)| check_profile(name, extra, hooks))
}

fn require(holds: bool, key: &str, cause: impl ToString) -> Checked {
    if holds { Ok(()) } else { Err(Problem::new(key, cause)) }
}

fn within<T: PartialOrd + Display>(
    key: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Checked {
    let Some(value) = value else { return Ok(()) };
    let cause = format!("expected {} to {}, found {value}", range.start(), range.end());
    require(range.contains(&value), key, cause)
}

fn check_model(model: &ModelConfig) -> Checked {
    for (key, text) in [("model.source", &model.source), ("model.name", &model.name)] {
        require(text.as_deref() != Some(""), key, "expected a name, found an empty string")?;
    }
    require(
        !model.aliases.contains(&String::new()),
        "model.aliases",
        "expected names, found an empty string",
    )?;
    for name in model.loras.keys() {
        let cause = format!("expected a name with no colon, found {name:?}");
        require(!name.is_empty() && !name.contains(':'), "model.loras", cause)?;
    }
    within("model.context_length", model.context_length, 2..=MAX_TOKENS)?;
    within("model.threads", model.threads, 1..=1024)?;
    within("model.copy_chunk_kib", Some(model.copy_chunk_kib), 1..=1 << 20)?;
    within("model.vram_limit_mib", model.vram_limit_mib, 1..=MAX_MIB)?;
    require(
        model.precision != Precision::F32 || !matches!(model.device, Device::Cuda(_)),
        "model.precision",
        "f32 runs only on the CPU, and model.device names a GPU",
    )?;
    let date = model.harmony_date.as_deref().unwrap_or_default();
    let is_date = date.len() == 10 && NaiveDate::parse_from_str(date, "%Y-%m-%d").is_ok();
    let cause = format!("expected YYYY-MM-DD, found `{date}`");
    require(date.is_empty() || is_date, "model.harmony_date", cause)
}

fn check_device_map(model: &ModelConfig) -> Checked {
    const KEY: &str = "model.device_map";
    let Some(shards) = &model.device_map else { return Ok(()) };
    require(!shards.is_empty(), KEY, "expected at least one GPU, or null")?;
    for shard in shards {
        let cause = format!("expected cuda:N as a device, found {}", String::from(shard.device));
        require(matches!(shard.device, Device::Cuda(_)), KEY, cause)?;
        within(KEY, Some(shard.layers), 1..=4096)?;
    }
    let on_cpu = model.device == Device::Cpu || model.precision == Precision::F32;
    require(!on_cpu, KEY, "it names GPUs, and model.device or model.precision asks for the CPU")
}

fn check_hooks(hooks: &HooksConfig) -> Checked {
    within("hooks.max_write_ratio", Some(hooks.max_write_ratio), 0.0..=100.0)?;
    within("hooks.kv_strength", Some(hooks.kv_strength), 0.0..=1.0)?;
    within("hooks.residual_strength", Some(hooks.residual_strength), 0.0..=1.0)?;
    within("hooks.max_nvirt", Some(hooks.max_nvirt), 0..=MAX_NVIRT)?;
    check_nvirt("hooks.nvirt", hooks.nvirt, hooks)?;
    within("hooks.slots", Some(hooks.slots), 1..=16)?;
    within("hooks.iterations", Some(hooks.iterations), 1..=4)?;
    for (key, width) in [("hooks.probe_dim", hooks.probe_dim), ("hooks.slot_dim", hooks.slot_dim)] {
        within(key, Some(width), 2..=512)?;
        require(width.is_multiple_of(2), key, format!("expected an even number, found {width}"))?;
    }
    Ok(())
}

fn check_nvirt(key: &str, nvirt: usize, hooks: &HooksConfig) -> Checked {
    hooks.check_nvirt(nvirt).map_err(|cause| Problem::new(key, cause))
}

/// Both kinds of KV, real and virtual.
fn check_kv(config: &Config) -> Checked {
    let Config { kv, recall, retention, .. } = config;
    within("kv.pool_mib", kv.pool_mib, 1..=MAX_MIB)?;
    within("kv.window", kv.window, 1..=MAX_TOKENS)?;
    within("kv.keep_first", Some(kv.keep_first), 0..=MAX_TOKENS)?;
    within("kv.spill_mib", Some(kv.spill_mib), 0..=MAX_MIB)?;
    if let Some(layers) = &recall.layers {
        require(!layers.is_empty(), "recall.layers", "expected at least one layer, or null")?;
        within("recall.layers", layers.iter().copied().max(), 0..=u128::BITS as usize - 1)?;
    }
    let entries = retention.virt_kv_max_tokens_per_layer;
    within("retention.virt_kv_max_tokens_per_layer", Some(entries), 0..=1 << 16)?;
    within("retention.virt_kv_ttl_steps", Some(retention.virt_kv_ttl_steps), 1..=1 << 30)
}

fn check_memory(memory: &ws_memory::Settings) -> Checked {
    memory.validate().map_err(|error| {
        // The message starts with the key.
        let message = error.to_string();
        let (key, cause) = message.split_once(": ").unwrap_or(("memory", &message));
        Problem::new(key, cause)
    })
}

fn check_sizes(server: &ServerConfig) -> Checked {
    within("server.max_concurrency", Some(server.max_concurrency), 1..=4096)?;
    within("server.max_step_tokens", server.max_step_tokens, 1..=65_536)?;
    within("server.max_mixed_tokens", Some(server.max_mixed_tokens), 1..=65_536)?;
    within("server.max_queue", Some(server.max_queue), 0..=1 << 20)?;
    within("server.max_body_bytes", Some(server.max_body_bytes), 1..=1 << 30)?;
    within("server.max_n", Some(server.max_n), 1..=1024)?;
    within("server.max_prompts", Some(server.max_prompts), 1..=65_536)?;
    within("server.response_ttl_s", Some(server.response_ttl as usize), 1..=u32::MAX as usize)?;
    within("server.max_schema_bytes", Some(server.max_schema_bytes), 1..=1 << 30)
}

fn check_limits(limits: &ws_wasm::Limits) -> Checked {
    const HOUR_MS: u64 = 3_600_000;
    let budgets = [
        ("start_fuel", limits.start_fuel, 1 << 60),
        ("step_fuel", limits.step_fuel, 1 << 60),
        ("start_timeout_ms", limits.start_timeout_ms, HOUR_MS),
        ("step_timeout_ms", limits.step_timeout_ms, HOUR_MS),
        ("memory_mib", limits.memory_mib, 4096),
        ("module_mib", limits.module_mib, 4096),
    ];
    budgets.into_iter().try_for_each(|(name, value, most)| {
        within(&format!("guests.limits.{name}"), Some(value), 1..=most)
    })
}

/// Whether text can stand alone in an HTTP header.
fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

fn check_access(server: &ServerConfig) -> Checked {
    require(is_word(&server.host), "server.host", "expected an address or a host name")?;
    // No message quotes a key, as it would end up in the log.
    let form = "expected a key of ASCII characters, without spaces";
    let mut tenants = HashMap::new();
    for entry in &server.api_keys {
        const KEY: &str = "server.api_keys";
        require(is_word(entry.secret()), KEY, form)?;
        entry.tenant().map_or(Ok(()), check_tenant).map_err(|cause| Problem::new(KEY, cause))?;
        if let Some(tenant) = entry.tenant() {
            let first = *tenants.entry(entry.secret()).or_insert(tenant);
            require(
                first == tenant,
                KEY,
                format!("one key is given to both `{first}` and `{tenant}`"),
            )?;
        }
    }
    if let Some(key) = &server.admin_key {
        require(is_word(key), "server.admin_key", form)?;
        let cause = "it is also an API key, which would let clients change guests";
        require(
            server.api_keys.iter().all(|entry| entry.secret() != key),
            "server.admin_key",
            cause,
        )?;
    }
    for origin in &server.cors_origins {
        let host = origin.split_once("://").map_or("", |(_, host)| host);
        let valid = origin == "*" || (is_word(origin) && is_word(host) && !host.contains('/'));
        let cause = format!("expected `*` or SCHEME://HOST[:PORT] with no path, found `{origin}`");
        require(valid, "server.cors_origins", cause)?;
    }
    server.allowed_hosts.iter().try_for_each(|host| {
        let cause = format!("expected a host name with no scheme or path, found `{host}`");
        require(is_word(host) && !host.contains('/'), "server.allowed_hosts", cause)
    })
}

fn check_profile(name: &str, extra: &Value, hooks: &HooksConfig) -> Checked {
    let key = format!("profiles.{name}");
    let valid = is_word(name) && !name.contains([':', '.', '/']);
    require(valid, &key, "expected a name of ASCII characters, without spaces, `:`, `.` or `/`")?;
    let extra: Extra = serde_path_to_error::deserialize(extra).map_err(|error| {
        let inside = error.path().iter().map(|segment| format!(".{segment}"));
        Problem::new(key.clone() + &inside.collect::<String>(), error.inner())
    })?;
    let nvirt = extra.hooks.and_then(|asked| asked.switches.nvirt).unwrap_or(0);
    check_nvirt(&format!("{key}.hooks.nvirt"), nvirt, hooks)
}
