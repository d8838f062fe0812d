//! PEFT's `adapter_config.json`.

use std::path::Path;

use serde_json::{Map, Value};
use ws_core::files::{Fields, read_text};
use ws_core::{Error, MAX_LORA_RANK, Result};

/// Keys that only matter in training, or whose effect shows in which tensors there are.
const IGNORED: &[&str] = &[
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
];

/// The other ways to initialise, such as PiSSA, also change the base model's weights.
const PLAIN_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// The rank, and what multiplies every update.
pub(super) fn rank_and_scale(path: &Path) -> Result<(usize, f32)> {
    let map: Map<String, Value> = serde_json::from_str(&read_text(path)?).map_err(|cause| {
        Error::invalid(path.display(), format!("expected a JSON object: {cause}"))
    })?;
    let config = Fields::new(path.display(), map.clone());
    if config.require::<&str>("peft_type")? != "LORA" {
        return Err(config.unsupported("peft_type", "LORA"));
    }
    for (key, value) in &map {
        if let Some(expected) = objection(key, value) {
            return Err(config.unsupported(key, expected));
        }
    }
    let rank: usize = config.require("r")?;
    if !(1..=MAX_LORA_RANK).contains(&rank) {
        return Err(config.invalid("r", format!("should be 1 to {MAX_LORA_RANK}, found {rank}")));
    }
    let alpha: f64 = config.require("lora_alpha")?;
    let is_stabilised = config.get::<bool>("use_rslora")?.unwrap_or(false);
    let divisor = if is_stabilised { (rank as f64).sqrt() } else { rank as f64 };
    Ok((rank, (alpha / divisor) as f32))
}

/// What a setting should have been. PEFT keeps gaining variants, so an unknown one must be off.
fn objection(key: &str, value: &Value) -> Option<&'static str> {
    let is_off = match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.is_empty(),
        _ => false,
    };
    match key {
        _ if is_off || IGNORED.contains(&key) => None,
        _ if key.starts_with("unsloth_") => None,
        "peft_type" | "r" | "lora_alpha" | "use_rslora" => None,
        "bias" => (value.as_str() != Some("none")).then_some("none"),
        "init_lora_weights" => value
            .as_str()
            .filter(|init| !PLAIN_INITS.contains(init))
            .map(|_| "one that leaves the base model's weights alone"),
        // Trainers add notes of their own, and no variant is switched on by a text.
        _ if value.is_string() => None,
        _ => Some("a plain LoRA, which does not set it"),
    }
}
