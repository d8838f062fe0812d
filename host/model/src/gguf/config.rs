//! A model's configuration, from GGUF metadata.

use std::collections::BTreeSet;

use ws_core::files::Fields;
use ws_core::{Error, Family, FeedForward, ModelSpec, Result, SWIGLU_LIMIT, Windows};

use super::rope::{query_growth, rope, window_rope};
use super::{delta, gemma4};
use crate::assemble::ModelConfig;
use crate::limits::{self, size};
use crate::loaded::RopeSettings;
use crate::names;
use crate::tensors::Tensors;

/// Reads the configuration. It removes the RoPE divisors from `tensors`, since the spec holds them.
pub(super) fn model_config(
    metadata: &Fields,
    tensors: &mut Tensors,
) -> Result<(ModelConfig, RopeSettings)> {
    let architecture: &str = metadata.require("general.architecture")?;
    let Some(family) = Family::find(|traits| traits.architecture == architecture) else {
        let known: BTreeSet<&str> =
            Family::ALL.iter().map(|family| family.traits().architecture).collect();
        let expected = format!("one of {}", Vec::from_iter(known).join(", "));
        return Err(metadata.unsupported("general.architecture", expected));
    };
    let traits = family.traits();
    let keys = &metadata.namespace(architecture);
    let hidden_size = size(keys, "embedding_length", limits::WIDTH, None)?;
    let heads = size(keys, "attention.head_count", limits::HEADS, None)?;
    let head_dim = size(keys, "attention.key_length", limits::HEAD_DIM, Some(hidden_size / heads))?;
    if keys.get::<usize>("attention.value_length")?.is_some_and(|width| width != head_dim) {
        let expected = format!("{head_dim}: values as wide as the keys");
        return Err(keys.unsupported("attention.value_length", expected));
    }
    for key in ["final_logit_softcapping", "attention.sliding_window_pattern"] {
        if family == Family::Gemma3 && keys.value(key).is_some() {
            return Err(keys.unsupported(key, "none"));
        }
    }
    let (experts, active_experts, intermediate_size) = feed_forward(keys, family)?;
    let context_length = size(keys, "context_length", limits::CONTEXT, None)?;
    let window = match traits.windows {
        Windows::Periodic(_) => {
            size(keys, "attention.sliding_window", limits::CONTEXT, traits.window)?
        }
        Windows::Stated => {
            let window = keys.get::<usize>("attention.sliding_window")?;
            window.filter(|&window| window < context_length).unwrap_or(0)
        }
        Windows::Never | Windows::Switched | Windows::SwitchedLate => 0,
    };
    let layers = size(keys, "block_count", limits::LAYERS, None)?;
    let (rope, settings) = rope(keys, tensors, family, head_dim, context_length)?;
    let mut spec = ModelSpec {
        family,
        vocab_size: vocab_size(metadata, tensors)?,
        hidden_size,
        intermediate_size,
        heads,
        kv_heads: first_size(keys, family, "attention.head_count_kv", limits::HEADS, Some(heads))?,
        head_dim,
        window_heads: None,
        layers: family.caches(layers, (window > 0).then_some(0)),
        shared_kv_layers: 0,
        window,
        experts,
        active_experts,
        activation: family.activation(SWIGLU_LIMIT),
        norm_eps: keys.positive("attention.layer_norm_rms_epsilon", None)? as f32,
        rope,
        window_rope: window_rope(keys, family, head_dim)?,
        embedding_scale: traits.embedding_scale(hidden_size),
        post_norms: traits.post_norms,
        head_norms: traits.head_norms,
        value_norm: false,
        keys_as_values: false,
        query_growth: query_growth(keys)?,
        attention_gate: traits.attention_gate,
        shared_expert_size: if traits.shared_expert {
            size(keys, "expert_shared_feed_forward_length", limits::WIDTH, None)?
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
    if traits.delta_layers {
        delta::describe(keys, &mut spec, tensors)?;
    } else if traits.gemma4_layers {
        gemma4::describe(keys, &mut spec, tensors)?;
    }
    limits::check(&spec, metadata.file())?;
    let needs_attention_bias = traits.attention_bias == Some(true);
    // GGUF has no key for this, so Gemma 3 27B is known by its depth.
    let score_width = if family == Family::Gemma3 && layers == 62 {
        (hidden_size / heads).max(1)
    } else if traits.gemma4_layers {
        1
    } else {
        head_dim
    };
    let config = ModelConfig {
        spec,
        needs_head: false,
        needs_attention_bias,
        gain_offset: 0.0,
        score_width,
    };
    Ok((config, settings))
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

/// A size of the first layer. Only Gemma 4 may list one for each layer.
fn first_size(
    keys: &Fields,
    family: Family,
    key: &str,
    limit: usize,
    default: Option<usize>,
) -> Result<usize> {
    if family.traits().gemma4_layers {
        return Ok(gemma4::layer_sizes(keys, key, limit, default)?[0]);
    }
    size(keys, key, limit, default)
}

/// The number of experts, the number that a token visits, and their width.
fn feed_forward(keys: &Fields, family: Family) -> Result<(usize, usize, usize)> {
    if matches!(family.traits().feed_forward, FeedForward::Experts | FeedForward::BiasedExperts) {
        let shared_width = keys.get::<usize>("feed_forward_length")?;
        return Ok((
            size(keys, "expert_count", limits::EXPERTS, None)?,
            size(keys, "expert_used_count", limits::EXPERTS, None)?,
            size(keys, "expert_feed_forward_length", limits::WIDTH, shared_width)?,
        ));
    }
    let has_experts = keys.get::<usize>("expert_count")?.is_some_and(|experts| experts > 1);
    if has_experts && !family.traits().gemma4_layers {
        return Err(keys.unsupported("expert_count", "a dense model in this architecture"));
    }
    Ok((1, 1, first_size(keys, family, "feed_forward_length", limits::WIDTH, None)?))
}
