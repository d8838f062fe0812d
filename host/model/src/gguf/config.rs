//! A model's configuration, from GGUF metadata.

use ws_core::files::Fields;
use ws_core::{Error, Family, ModelSpec, Pairing, Result, Rope, SWIGLU_LIMIT, Yarn};

use crate::assemble::ModelConfig;
use crate::limits::{self, size};
use crate::loaded::{RopeSettings, Scaling};
use crate::names;
use crate::tensors::Tensors;

/// Llama 3's divisor for each RoPE frequency.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Reads the configuration. It removes the RoPE divisors from `tensors`, since the spec holds them.
pub(super) fn model_config(
    metadata: &Fields,
    tensors: &mut Tensors,
) -> Result<(ModelConfig, RopeSettings)> {
    let architecture: &str = metadata.require("general.architecture")?;
    let family = match architecture {
        "gpt-oss" => Family::GptOss,
        "llama" => Family::Llama,
        "qwen2" => Family::Qwen2,
        "phi3" => Family::Phi3,
        _ => {
            return Err(
                metadata.unsupported("general.architecture", "gpt-oss, llama, qwen2 or phi3")
            );
        }
    };
    let keys = &metadata.namespace(architecture);
    let hidden_size = size(keys, "embedding_length", limits::WIDTH, None)?;
    let heads = size(keys, "attention.head_count", limits::HEADS, None)?;
    let head_dim = size(keys, "attention.key_length", limits::HEAD_DIM, Some(hidden_size / heads))?;
    for (key, expected) in [
        ("attention.value_length", "values as wide as the keys"),
        ("rope.dimension_count", "RoPE over the whole head, not partial rotary"),
    ] {
        if keys.get::<usize>(key)?.is_some_and(|width| width != head_dim) {
            return Err(keys.unsupported(key, format!("{head_dim}: {expected}")));
        }
    }
    let (experts, active_experts, intermediate_size) = feed_forward(keys, family)?;
    let context_length = size(keys, "context_length", limits::CONTEXT, None)?;
    let window = match family {
        Family::GptOss => size(keys, "attention.sliding_window", limits::CONTEXT, Some(128))?,
        Family::Phi3 => {
            let window = keys.get::<usize>("attention.sliding_window")?;
            window.filter(|&window| window < context_length).unwrap_or(0)
        }
        Family::Llama | Family::Qwen2 => 0,
    };
    let layers = size(keys, "block_count", limits::LAYERS, None)?;
    let (rope, settings) = rope(keys, tensors, family, head_dim, context_length)?;
    let spec = ModelSpec {
        family,
        vocab_size: vocab_size(metadata, tensors)?,
        hidden_size,
        intermediate_size,
        heads,
        kv_heads: size(keys, "attention.head_count_kv", limits::HEADS, Some(heads))?,
        head_dim,
        layers: family.caches(layers, (window > 0).then_some(0)),
        window,
        experts,
        active_experts,
        activation: family.activation(SWIGLU_LIMIT),
        norm_eps: keys.positive("attention.layer_norm_rms_epsilon", None)? as f32,
        rope,
        context_length,
        student: None,
    };
    limits::check(&spec, metadata.file())?;
    let needs_attention_bias = family == Family::Qwen2;
    Ok((ModelConfig { spec, needs_head: false, needs_attention_bias }, settings))
}

fn vocab_size(metadata: &Fields, tensors: &Tensors) -> Result<usize> {
    let name = names::GGUF.embedding;
    let rows = tensors.get(name)?.matrix()?.rows();
    if rows > limits::VOCAB {
        let cause =
            format!("tensor `{name}` should have at most {} rows, found {rows}", limits::VOCAB);
        return Err(Error::invalid(metadata.file(), cause));
    }
    Ok(rows)
}

/// The number of experts, the number that a token visits, and their width.
fn feed_forward(keys: &Fields, family: Family) -> Result<(usize, usize, usize)> {
    if family == Family::GptOss {
        let shared_width = keys.get::<usize>("feed_forward_length")?;
        return Ok((
            size(keys, "expert_count", limits::EXPERTS, None)?,
            size(keys, "expert_used_count", limits::EXPERTS, None)?,
            size(keys, "expert_feed_forward_length", limits::WIDTH, shared_width)?,
        ));
    }
    if keys.get::<usize>("expert_count")?.is_some_and(|experts| experts > 1) {
        return Err(
            keys.unsupported("expert_count", "a dense model, since only gpt-oss may have experts")
        );
    }
    Ok((1, 1, size(keys, "feed_forward_length", limits::WIDTH, None)?))
}

fn rope(
    keys: &Fields,
    tensors: &mut Tensors,
    family: Family,
    head_dim: usize,
    context: usize,
) -> Result<(Rope, RopeSettings)> {
    if tensors.contains("rope_factors_long.weight") {
        return Err(Error::unsupported(
            keys.file(),
            "RoPE scaling longrope (tensor `rope_factors_long.weight`)",
        ));
    }
    // llama.cpp's converter reorders the query and key rows for Llama only.
    let pairing = if family == Family::Llama { Pairing::Adjacent } else { Pairing::Halves };
    let theta = keys.positive("rope.freq_base", Some(family.default_rope_theta()))?;
    let scaling = keys.namespace("rope.scaling");
    // A factor of 0 stands for none.
    let factor = match scaling.get::<f64>("factor")?.or(keys.get::<f64>("rope.scale_linear")?) {
        Some(factor) if factor != 0.0 => scaling.positive("factor", Some(factor))?,
        _ => 1.0,
    };
    let mut rope = Rope::plain(head_dim, theta, pairing);
    let stated = match scaling.get::<&str>("type")?.unwrap_or("linear") {
        "none" => Scaling::Linear(1.0),
        "linear" => {
            rope.frequencies.iter_mut().for_each(|frequency| *frequency /= factor as f32);
            Scaling::Linear(factor)
        }
        "yarn" => {
            if scaling
                .get::<f64>("yarn_log_multiplier")?
                .is_some_and(|multiplier| multiplier != 0.0)
            {
                return Err(scaling.unsupported("yarn_log_multiplier", "none"));
            }
            let yarn = Yarn {
                factor,
                original_context: scaling
                    .positive("original_context_length", Some(context as f64))?,
                beta_fast: scaling.positive("yarn_beta_fast", Some(32.0))?,
                beta_slow: scaling.positive("yarn_beta_slow", Some(1.0))?,
                // GGUF has no key for this, so it follows the families' own configurations.
                truncate: family != Family::GptOss,
            };
            rope = Rope::yarn(head_dim, theta, pairing, yarn);
            rope.scale = scaling.positive("yarn_attn_factor", Some(f64::from(rope.scale)))? as f32;
            Scaling::Yarn(yarn)
        }
        _ => return Err(scaling.unsupported("type", "none, linear or yarn")),
    };
    rope.scale *= scaling.positive("attn_factor", Some(1.0))? as f32;
    if head_dim > 1 && tensors.contains(ROPE_DIVISORS) {
        let divisors = tensors.vector(ROPE_DIVISORS, &[head_dim / 2])?;
        for (frequency, divisor) in rope.frequencies.iter_mut().zip(divisors) {
            *frequency /= divisor;
        }
    }
    Ok((rope, RopeSettings { theta, scaling: stated }))
}
