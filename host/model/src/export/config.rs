//! The `config.json` of an export.

use serde_json::{Map, Value, json};
use ws_core::files::{Fields, hf_folder};
use ws_core::{Activation, CacheKind, Error, Family, ModelSpec, Result};

use super::{rope, student};
use crate::loaded::RopeSettings;
use crate::{Checkpoint, Weights, hf};

pub(super) type Config = Map<String, Value>;

/// A layer's entry in `layer_types`.
pub(super) fn layer_type(cache: CacheKind) -> &'static str {
    if cache == CacheKind::Full { "full_attention" } else { "sliding_attention" }
}

/// Adds or replaces the members of a JSON object.
pub(super) fn set(config: &mut Config, fields: Value) {
    if let Value::Object(fields) = fields {
        config.extend(fields);
    }
}

/// The `config.json` for a model that was read from GGUF.
pub(super) fn from_gguf(checkpoint: &Checkpoint, settings: RopeSettings) -> Config {
    let Checkpoint { weights, tokenizer, .. } = checkpoint;
    let spec = &weights.spec;
    let traits = spec.family.traits();
    let common = json!({
        "architectures": [traits.export_class],
        "model_type": traits.model_types[0],
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_hidden_layers": spec.layers.len(),
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shortest(spec.norm_eps),
        "max_position_embeddings": spec.context_length,
        "rope_theta": settings.theta,
        "rope_scaling": rope::scaling(spec, settings),
        "bos_token_id": tokenizer.bos(),
        "eos_token_id": tokenizer.eos(),
        "pad_token_id": null,
    });
    let attention_bias = weights.layers.iter().any(|layer| layer.output.bias.is_some());
    let mlp_bias = weights.layers.iter().any(|layer| layer.experts[0].down.bias.is_some());
    let layer_types: Vec<&str> = spec.layers.iter().copied().map(layer_type).collect();
    let specific = match spec.family {
        Family::GptOss => json!({
            "attention_bias": attention_bias,
            "layer_types": layer_types,
            "sliding_window": spec.window,
            "num_local_experts": spec.experts,
            "num_experts_per_tok": spec.active_experts,
        }),
        Family::Llama => json!({"attention_bias": attention_bias, "mlp_bias": mlp_bias}),
        Family::Qwen2 => json!({"use_sliding_window": false}),
        Family::Phi3 => json!({"sliding_window": (spec.window > 0).then_some(spec.window)}),
        _ => Value::Null,
    };
    let mut config = Config::new();
    set(&mut config, common);
    set(&mut config, specific);
    if let Activation::ClampedSwiGlu { limit, .. } = spec.activation {
        set(&mut config, json!({"swiglu_limit": shortest(limit)}));
    }
    config
}

/// The number with the fewest digits that rounds to this one: 1e-5, and not 9.999999747e-6.
pub(super) fn shortest(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(f64::from(number))
}

/// The origin's configuration, updated to describe these weights in BF16, with MXFP4 experts if
/// they are `packed`.
pub(super) fn for_weights(origin: &Config, weights: &Weights, packed: bool) -> Result<Value> {
    let mut config = origin.clone();
    // `auto_map` names Python files, which are not copied.
    config.retain(|key, _| {
        !matches!(key.as_str(), "quantization_config" | "packed_experts" | "auto_map")
    });
    if packed {
        set(&mut config, json!({"quantization_config": {"quant_method": "mxfp4"}}));
    }
    // transformers 4 reads `torch_dtype`.
    let storage = json!({
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": weights.head.is_none(),
    });
    set(&mut config, storage);
    if let Some(sizes) = weights.spec.student {
        student::describe(&mut config, &weights.spec, sizes);
    }
    if !describes(&config, &weights.spec) {
        let message = "the weights to write fit neither their origin's model nor its student";
        return Err(Error::Argument(message.to_owned()));
    }
    Ok(Value::Object(config))
}

/// Whether loading this configuration gives this model.
pub(super) fn describes(config: &Config, spec: &ModelSpec) -> bool {
    hf::read_spec(&Fields::new(hf_folder::CONFIG, config.clone())).is_ok_and(|read| {
        let window =
            if spec.layers.contains(&CacheKind::Window) { read.window } else { spec.window };
        let same_rope = rope::agree(&read.rope, &spec.rope);
        same_rope && *spec == ModelSpec { rope: spec.rope.clone(), window, ..read }
    })
}
