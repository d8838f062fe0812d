//! The rules that a setting's type does not express.

use std::fmt::Display;
use std::ops::RangeInclusive;

use chrono::NaiveDate;
use serde_json::Value;

use super::keys::Problem;
use super::{Config, Device, ModelConfig, Precision, ServerConfig};
use crate::api::Extra;

type Checked = Result<(), Problem>;

const MAX_TOKENS: usize = 1 << 24;
const MAX_MIB: u64 = 1 << 24;

pub(super) fn check(config: &Config) -> Checked {
    let Config { model, hooks, kv, server, guests, profiles } = config;
    check_model(model)?;
    within("hooks.max_write_ratio", Some(hooks.max_write_ratio), 0.0..=100.0)?;
    within("kv.pool_mib", kv.pool_mib, 1..=MAX_MIB)?;
    check_sizes(server)?;
    check_access(server)?;
    within("guests.max_withheld", Some(guests.max_withheld), 0..=4096)?;
    within("guests.max_rewound", Some(guests.max_rewound), 0..=1 << 20)?;
    within("guests.max_forced", Some(guests.max_forced), 0..=1 << 20)?;
    check_limits(&guests.limits)?;
    profiles.iter().try_for_each(|(name, extra)| check_profile(name, extra))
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

fn check_sizes(server: &ServerConfig) -> Checked {
    within("server.max_concurrency", Some(server.max_concurrency), 1..=4096)?;
    within("server.max_step_tokens", server.max_step_tokens, 1..=65_536)?;
    within("server.max_mixed_tokens", Some(server.max_mixed_tokens), 1..=65_536)?;
    within("server.max_queue", Some(server.max_queue), 0..=1 << 20)?;
    within("server.max_body_bytes", Some(server.max_body_bytes), 1..=1 << 30)?;
    within("server.max_n", Some(server.max_n), 1..=1024)?;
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
    require(server.api_keys.iter().all(|key| is_word(key)), "server.api_keys", form)?;
    if let Some(key) = &server.admin_key {
        require(is_word(key), "server.admin_key", form)?;
        let cause = "it is also an API key, which would let clients change guests";
        require(!server.api_keys.contains(key), "server.admin_key", cause)?;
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

fn check_profile(name: &str, extra: &Value) -> Checked {
    let key = format!("profiles.{name}");
    let valid = is_word(name) && !name.contains([':', '.', '/']);
    require(valid, &key, "expected a name of ASCII characters, without spaces, `:`, `.` or `/`")?;
    let extra: Extra = serde_path_to_error::deserialize(extra).map_err(|error| {
        let inside = error.path().iter().map(|segment| format!(".{segment}"));
        Problem::new(key.clone() + &inside.collect::<String>(), error.inner())
    })?;
    let has_memory = extra.memory.is_some_and(|memory| memory.namespace.is_some());
    require(!has_memory, &format!("{key}.memory.namespace"), "this version has no memory")
}
