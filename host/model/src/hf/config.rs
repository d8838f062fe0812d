//! A model's configuration, from `config.json`. Absent keys get transformers' defaults.

use ws_core::files::Fields;
use ws_core::{CacheKind, Family, ModelSpec, Result, SWIGLU_LIMIT};

use super::rope::rope;
use crate::assemble::ModelConfig;
use crate::limits::{self, size};
use crate::student;

pub(super) fn model_config(config: &Fields) -> Result<ModelConfig> {
    let is_student = config.require::<&str>("model_type")? == student::MODEL_TYPE;
    let type_key = if is_student { "teacher_model_type" } else { "model_type" };
    let family = match config.require::<&str>(type_key)? {
        "gpt_oss" => Family::GptOss,
        "llama" => Family::Llama,
        "qwen2" => Family::Qwen2,
        "phi3" => Family::Phi3,
        _ => {
            return Err(
                config.unsupported(type_key, "the architecture gpt_oss, llama, qwen2 or phi3")
            );
        }
    };
    let routed = family == Family::GptOss;
    if !routed && !matches!(config.get::<&str>("hidden_act")?, None | Some("silu" | "swish")) {
        return Err(config.unsupported("hidden_act", "silu"));
    }
    if let Some(quantization) = config.object("quantization_config")?
        && !matches!(quantization.get::<&str>("quant_method")?, Some("mxfp4" | "fp8"))
    {
        return Err(
            quantization.unsupported("quant_method", "mxfp4, fp8, or an unquantised checkpoint")
        );
    }

    let hidden_size = size(config, "hidden_size", limits::WIDTH, None)?;
    let heads = size(config, "num_attention_heads", limits::HEADS, None)?;
    let usual_head_dim = if routed { 64 } else { hidden_size / heads };
    let head_dim = size(config, "head_dim", limits::HEAD_DIM, Some(usual_head_dim))?;
    let context_length = size(config, "max_position_embeddings", limits::CONTEXT, None)?;
    // A student states its window and `layer_types` as gpt-oss does, whatever its teacher.
    let mask_family = if is_student { Family::GptOss } else { family };
    let (layers, window) = caches(config, mask_family, context_length)?;
    let (experts, active_experts) = if routed {
        let active = config.get::<usize>("experts_per_token")?.or(Some(4));
        (
            size(config, "num_local_experts", limits::EXPERTS, None)?,
            size(config, "num_experts_per_tok", limits::EXPERTS, active)?,
        )
    } else {
        (1, 1)
    };
    let usual_eps = if matches!(family, Family::Llama | Family::Qwen2) { 1e-6 } else { 1e-5 };
    let mut spec = ModelSpec {
        family,
        vocab_size: size(config, "vocab_size", limits::VOCAB, None)?,
        hidden_size,
        intermediate_size: size(config, "intermediate_size", limits::WIDTH, None)?,
        heads,
        kv_heads: size(config, "num_key_value_heads", limits::HEADS, Some(heads))?,
        head_dim,
        layers,
        window,
        experts,
        active_experts,
        activation: family.activation(config.positive("swiglu_limit", Some(SWIGLU_LIMIT))?),
        norm_eps: config.positive("rms_norm_eps", Some(usual_eps))? as f32,
        rope: rope(config, family, head_dim, context_length)?,
        context_length,
        student: None,
    };
    if is_student {
        student::describe(config, &mut spec)?;
    }
    limits::check(&spec, config.file())?;
    let needs_attention_bias = match family {
        Family::GptOss | Family::Llama => config.get::<bool>("attention_bias")?.unwrap_or(routed),
        Family::Qwen2 => true,
        Family::Phi3 => false,
    };
    let needs_head = config.get::<bool>("tie_word_embeddings")? != Some(true);
    Ok(ModelConfig { spec, needs_head, needs_attention_bias })
}

/// Each layer's cache, and the window.
fn caches(
    config: &Fields,
    family: Family,
    context_length: usize,
) -> Result<(Vec<CacheKind>, usize)> {
    let count = size(config, "num_hidden_layers", limits::LAYERS, None)?;
    let window_or = |default| size(config, "sliding_window", limits::CONTEXT, default);
    let has_window = config.value("sliding_window").is_some();
    let (window, first_window) = match family {
        Family::GptOss => (window_or(Some(128))?, None),
        Family::Phi3 if has_window => (window_or(None)?, Some(0)),
        Family::Qwen2 if has_window && config.get::<bool>("use_sliding_window")? == Some(true) => {
            (window_or(None)?, config.get::<usize>("max_window_layers")?.or(Some(28)))
        }
        _ => (0, None),
    };
    let mut layers = family.caches(count, first_window);
    if matches!(family, Family::GptOss | Family::Qwen2)
        && let Some(types) = config.list::<&str>("layer_types")?
    {
        if types.len() != count {
            let message =
                format!("should have {count} entries, one for each layer, found {}", types.len());
            return Err(config.invalid("layer_types", message));
        }
        for (layer, name) in layers.iter_mut().zip(types) {
            *layer = match name {
                "full_attention" => CacheKind::Full,
                "sliding_attention" => CacheKind::Window,
                _ => {
                    let expected = format!("full_attention or sliding_attention, not {name:.60}");
                    return Err(config.unsupported("layer_types", expected));
                }
            };
        }
    }
    // A window that holds the whole context hides nothing.
    if family != Family::GptOss && window >= context_length {
        layers.fill(CacheKind::Full);
    }
    let window = if layers.contains(&CacheKind::Window) { window } else { 0 };
    Ok((layers, window))
}
