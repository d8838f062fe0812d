//! Gemma 4's layers, from GGUF metadata.

use serde_json::Value;
use ws_core::files::Fields;
use ws_core::{CacheKind, HeadShape, ModelSpec, Result};

use super::rope::window_rope;
use crate::heads;
use crate::limits::{self, size};
use crate::names::GGUF;
use crate::tensors::Tensors;

/// Completes `spec`, which was read as a dense model with the same sizes in every layer.
pub(super) fn describe(keys: &Fields, spec: &mut ModelSpec, tensors: &Tensors) -> Result<()> {
    const EMBEDDING: &str = "embedding_length_per_layer_input";
    const CAP: &str = "final_logit_softcapping";
    attention(keys, spec)?;
    feed_forward(keys, spec)?;
    spec.value_norm = true;
    spec.layer_scalars = true;
    // GGUF has no key for this, and only leaves the value projection out.
    if let Some(full) = spec.layers.iter().position(|&kind| kind == CacheKind::Full) {
        let has = |stem: &str| tensors.contains(&format!("{}.{full}.{stem}.weight", GGUF.layer));
        spec.keys_as_values = !has(GGUF.query_key_value[2]) && !has(GGUF.fused_query_key_value);
    }
    if keys.get::<usize>(EMBEDDING)?.is_some_and(|width| width > 0) {
        spec.layer_embedding_size = size(keys, EMBEDDING, limits::WIDTH, None)?;
    }
    if keys.get::<f64>(CAP)?.is_some_and(|cap| cap != 0.0) {
        spec.logit_cap = Some(keys.positive(CAP, None)? as f32);
    }
    Ok(())
}

/// Each layer's size, from a key that holds a list of them or one for all.
pub(super) fn layer_sizes(
    keys: &Fields,
    key: &str,
    limit: usize,
    default: Option<usize>,
) -> Result<Vec<usize>> {
    let count = size(keys, "block_count", limits::LAYERS, None)?;
    if !keys.value(key).is_some_and(Value::is_array) {
        return Ok(vec![size(keys, key, limit, default)?; count]);
    }
    let sizes = keys.list::<usize>(key)?.unwrap_or_default();
    if sizes.len() != count || !sizes.iter().all(|own| (1..=limit).contains(own)) {
        let complaint = format!("should list {count} sizes from 1 to {limit}, one for each block");
        return Err(keys.invalid(key, complaint));
    }
    Ok(sizes)
}

fn attention(keys: &Fields, spec: &mut ModelSpec) -> Result<()> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    const KV_HEADS: &str = "attention.head_count_kv";
    let (count, pattern) = (spec.layers.len(), keys.list::<bool>(PATTERN)?.unwrap_or_default());
    if pattern.len() != count {
        let complaint = format!("should have {count} entries, one for each block");
        return Err(keys.invalid(PATTERN, complaint));
    }
    for (layer, &slides) in spec.layers.iter_mut().zip(&pattern) {
        *layer = if slides { CacheKind::Window } else { CacheKind::Full };
    }
    if !pattern.contains(&true) {
        spec.window = 0;
    }
    spec.shared_kv_layers = keys.get::<usize>("attention.shared_kv_layers")?.unwrap_or(0);

    let window_dim = size(keys, "attention.key_length_swa", limits::HEAD_DIM, None)?;
    for key in ["attention.value_length_swa", "rope.dimension_count_swa"] {
        if keys.get::<usize>(key)?.is_some_and(|width| width != window_dim) {
            return Err(keys.unsupported(key, format!("{window_dim}: the width of the keys")));
        }
    }
    spec.window_rope = window_rope(keys, spec.family, window_dim)?;
    let mut shapes = Vec::new();
    let kv_heads = layer_sizes(keys, KV_HEADS, limits::HEADS, Some(spec.heads))?;
    for (kv_heads, slides) in kv_heads.into_iter().zip(pattern) {
        let head_dim = if slides { window_dim } else { spec.head_dim };
        shapes.push(HeadShape { kv_heads, head_dim });
    }
    heads::assign(spec, &shapes, keys, KV_HEADS)
}

fn feed_forward(keys: &Fields, spec: &mut ModelSpec) -> Result<()> {
    const WIDTHS: &str = "feed_forward_length";
    let widths = layer_sizes(keys, WIDTHS, limits::WIDTH, None)?;
    spec.double_wide_mlp = widths.first() != widths.last();
    if keys.get::<usize>("expert_count")?.is_some_and(|experts| experts > 0) {
        spec.dense_branch_size = spec.intermediate_size;
        spec.intermediate_size = size(keys, "expert_feed_forward_length", limits::WIDTH, None)?;
        spec.experts = size(keys, "expert_count", limits::EXPERTS, None)?;
        spec.active_experts = size(keys, "expert_used_count", limits::EXPERTS, None)?;
    }
    if widths.iter().enumerate().any(|(layer, &width)| width != spec.dense_size(layer)) {
        let expected = "one width, or twice that in the layers that share keys and values";
        return Err(keys.unsupported(WIDTHS, expected));
    }
    Ok(())
}
