//! A model's configuration, from `config.json`. Absent keys get transformers' defaults.

use ws_core::files::Fields;
use ws_core::{
    Activation, CacheKind, Error, Family, FeedForward, ModelSpec, Result, SWIGLU_LIMIT, Windows,
};

use super::rope::{query_growth, rope, window_rope};
use super::{delta, gemma4, multimodal};
use crate::assemble::ModelConfig;
use crate::limits::{self, size};
use crate::{export, student};

pub(super) fn model_config(config: &Fields) -> Result<ModelConfig> {
    if let Some(quantization) = config.object("quantization_config")?
        && !matches!(quantization.get::<&str>("quant_method")?, Some("mxfp4" | "fp8"))
    {
        return Err(
            quantization.unsupported("quant_method", "mxfp4, fp8, or an unquantised checkpoint")
        );
    }

    let text = multimodal::text_config(config)?;
    let is_tied = config.get::<bool>("tie_word_embeddings")?.or(text.is_some().then_some(true));
    let config = text.as_ref().unwrap_or(config);
    let is_student = config.require::<&str>("model_type")? == student::MODEL_TYPE;
    let family = family(config, if is_student { "teacher_model_type" } else { "model_type" })?;
    let traits = family.traits();
    check_arithmetic(config, family)?;

    let sized = |key: &str, limit: usize, default: Option<usize>| {
        size(config, key, limit, traits.size(key).or(default))
    };
    let hidden_size = size(config, "hidden_size", limits::WIDTH, None)?;
    let heads = sized("num_attention_heads", limits::HEADS, None)?;
    let head_dim = sized("head_dim", limits::HEAD_DIM, Some(hidden_size / heads))?;
    let score_width = match traits.size("query_pre_attn_scalar") {
        Some(_) => sized("query_pre_attn_scalar", limits::WIDTH, None)?,
        None if traits.gemma4_layers => 1,
        None => head_dim,
    };
    let context_length = sized("max_position_embeddings", limits::CONTEXT, None)?;
    // A student states its window and `layer_types` as gpt-oss does, whatever its teacher.
    let mask_family = if is_student { Family::GptOss } else { family };
    let (layers, window) = caches(config, mask_family, context_length)?;
    let (experts, active_experts, intermediate_size) = feed_forward(config, family)?;
    let mut spec = ModelSpec {
        family,
        vocab_size: sized("vocab_size", limits::VOCAB, None)?,
        hidden_size,
        intermediate_size,
        heads,
        kv_heads: sized("num_key_value_heads", limits::HEADS, Some(heads))?,
        head_dim,
        window_heads: None,
        layers,
        shared_kv_layers: 0,
        window,
        experts,
        active_experts,
        activation: family.activation(config.positive("swiglu_limit", Some(SWIGLU_LIMIT))?),
        norm_eps: config.positive("rms_norm_eps", Some(traits.norm_eps))? as f32,
        rope: rope(config, family, head_dim, context_length)?,
        window_rope: window_rope(config, family, head_dim)?,
        embedding_scale: traits.embedding_scale(hidden_size),
        post_norms: traits.post_norms,
        head_norms: traits.head_norms,
        value_norm: false,
        keys_as_values: false,
        query_growth: query_growth(config)?,
        attention_gate: traits.attention_gate,
        shared_expert_size: if traits.shared_expert {
            size(config, "shared_expert_intermediate_size", limits::WIDTH, None)?
        } else {
            0
        },
        dense_branch_size: 0,
        double_wide_mlp: false,
        layer_embedding_size: 0,
        layer_scalars: false,
        logit_cap: None,
        delta: None,
        context_length,
        student: None,
    };
    if is_student {
        student::describe(config, &mut spec)?;
    } else if traits.delta_layers {
        delta::describe(config, &mut spec)?;
    } else if traits.gemma4_layers {
        gemma4::describe(config, &mut spec)?;
    }
    limits::check(&spec, config.file())?;
    if is_student && let Some(feature) = export::obstacle(&spec) {
        return Err(Error::unsupported(
            config.file(),
            format!("student of a model with {feature}"),
        ));
    }
    let needs_attention_bias = match traits.attention_bias {
        Some(always) => always,
        None => config.get::<bool>("attention_bias")?.unwrap_or(family == Family::GptOss),
    };
    Ok(ModelConfig {
        spec,
        needs_head: !is_tied.unwrap_or(traits.tied),
        needs_attention_bias,
        gain_offset: traits.gain_offset,
        score_width,
    })
}

/// Refuses settings that would change the family's arithmetic.
fn check_arithmetic(config: &Fields, family: Family) -> Result<()> {
    match family.traits().activation {
        Activation::SwiGlu => {
            if !matches!(config.get::<&str>("hidden_act")?, None | Some("silu" | "swish")) {
                return Err(config.unsupported("hidden_act", "silu"));
            }
        }
        Activation::GeGlu => {
            if !matches!(config.get::<&str>("hidden_activation")?, None | Some("gelu_pytorch_tanh"))
            {
                return Err(config.unsupported("hidden_activation", "gelu_pytorch_tanh"));
            }
        }
        Activation::ClampedSwiGlu { .. } => {}
    }
    for key in ["attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"]
    {
        let Some(value) = config.value(key) else { continue };
        // Under `vision` only the tokens of an image see each other both ways.
        let is_known = family.traits().gemma4_layers
            && (key == "final_logit_softcapping" || value.as_str() == Some("vision"));
        if !is_known && value.as_bool() != Some(false) {
            return Err(config.unsupported(key, "none"));
        }
    }
    Ok(())
}

fn family(config: &Fields, key: &str) -> Result<Family> {
    let name: &str = config.require(key)?;
    Family::find(|traits| traits.model_types.contains(&name)).ok_or_else(|| {
        let known = Family::ALL.iter().flat_map(|family| family.traits().model_types);
        let known: Vec<&str> = known.copied().collect();
        config.unsupported(key, format!("one of the architectures {}", known.join(", ")))
    })
}

/// The number of experts, the number that a token visits, and their width.
fn feed_forward(config: &Fields, family: Family) -> Result<(usize, usize, usize)> {
    let width = |key: &str| size(config, key, limits::WIDTH, None);
    let count = |key: &str, default: Option<usize>| size(config, key, limits::EXPERTS, default);
    match family.traits().feed_forward {
        FeedForward::Dense | FeedForward::Fused => Ok((1, 1, width("intermediate_size")?)),
        FeedForward::BiasedExperts => {
            let active = config.get::<usize>("experts_per_token")?.or(Some(4));
            Ok((
                count("num_local_experts", None)?,
                count("num_experts_per_tok", active)?,
                width("intermediate_size")?,
            ))
        }
        FeedForward::Experts => {
            // Qwen3.5 always normalises, and has no such key.
            if !family.traits().shared_expert && config.get::<bool>("norm_topk_prob")? != Some(true)
            {
                return Err(config.unsupported("norm_topk_prob", "true"));
            }
            if config.get::<usize>("decoder_sparse_step")?.is_some_and(|step| step != 1) {
                return Err(config.unsupported("decoder_sparse_step", "1: experts in every layer"));
            }
            if config.list::<usize>("mlp_only_layers")?.is_some_and(|dense| !dense.is_empty()) {
                return Err(config.unsupported("mlp_only_layers", "none: experts in every layer"));
            }
            Ok((
                // transformers 5 saves the count under gpt-oss's name for it.
                count("num_experts", config.get::<usize>("num_local_experts")?)?,
                count("num_experts_per_tok", Some(8))?,
                width("moe_intermediate_size")?,
            ))
        }
    }
}

/// Each layer's cache, and the window.
fn caches(
    config: &Fields,
    family: Family,
    context_length: usize,
) -> Result<(Vec<CacheKind>, usize)> {
    let count = size(config, "num_hidden_layers", limits::LAYERS, None)?;
    let traits = family.traits();
    // A null turns the family's default window off.
    let has_window = config.value("sliding_window").is_some()
        || (traits.window.is_some() && !config.contains("sliding_window"));
    let is_on = || config.get::<bool>("use_sliding_window").map(|on| on == Some(true));
    let first_window = match traits.windows {
        Windows::Periodic(_) => Some(0),
        Windows::Stated if has_window => Some(0),
        Windows::Switched if has_window && is_on()? => Some(0),
        Windows::SwitchedLate if has_window && is_on()? => {
            config.get::<usize>("max_window_layers")?.or(Some(28))
        }
        _ => None,
    };
    let window = match first_window {
        Some(_) => size(config, "sliding_window", limits::CONTEXT, traits.window)?,
        None => 0,
    };
    if let Windows::Periodic(period) = traits.windows
        && config.value("layer_types").is_none()
        && config.get::<usize>("sliding_window_pattern")?.is_some_and(|stated| stated != period)
    {
        return Err(
            config.unsupported("sliding_window_pattern", format!("{period}, or `layer_types`"))
        );
    }
    let mut layers = family.caches(count, first_window);
    if traits.layer_types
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
    if !matches!(traits.windows, Windows::Periodic(_)) && window >= context_length {
        layers.fill(CacheKind::Full);
    }
    let window = if layers.contains(&CacheKind::Window) { window } else { 0 };
    Ok((layers, window))
}
