//! Gemma 4's layers, from `config.json`.

use serde_json::{Map, Value};
use ws_core::files::Fields;
use ws_core::{CacheKind, HeadShape, ModelSpec, Result};

use super::rope::{rope, window_rope};
use crate::heads;
use crate::limits::{self, size};

const PER_LAYER: &str = "per_layer_config";
const HEAD_DIM: &str = "head_dim";
const KV_HEADS: &str = "num_key_value_heads";

/// Completes `spec`, which was read as a dense model with the same heads in every layer.
pub(super) fn describe(config: &Fields, spec: &mut ModelSpec) -> Result<()> {
    let is_on = |key: &str| config.get::<bool>(key).map(|on| on == Some(true));
    // transformers gives the last layer full attention, whatever `layer_types` says.
    if let Some(last) = spec.layers.last_mut() {
        *last = CacheKind::Full;
    }
    if !spec.layers.contains(&CacheKind::Window) {
        spec.window = 0;
    }
    spec.value_norm = true;
    spec.layer_scalars = true;
    spec.keys_as_values = is_on("attention_k_eq_v")?;
    spec.shared_kv_layers = config.get::<usize>("num_kv_shared_layers")?.unwrap_or(0);
    spec.double_wide_mlp = is_on("use_double_wide_mlp")?;
    spec.layer_embedding_size = layer_embedding_size(config, spec)?;
    if config.value("final_logit_softcapping").is_some() {
        spec.logit_cap = Some(config.positive("final_logit_softcapping", None)? as f32);
    }
    if is_on("enable_moe_block")? {
        spec.dense_branch_size = spec.intermediate_size;
        spec.intermediate_size = size(config, "moe_intermediate_size", limits::WIDTH, None)?;
        spec.experts = size(config, "num_experts", limits::EXPERTS, None)?;
        spec.active_experts = size(config, "top_k_experts", limits::EXPERTS, None)?;
    }

    let shapes = if config.contains(PER_LAYER) {
        overridden_heads(config, spec)?
    } else {
        global_heads(config, spec)?
    };
    heads::assign(spec, &shapes, config, PER_LAYER)?;
    spec.rope = rope(config, spec.family, spec.head_dim, spec.context_length)?;
    spec.window_rope = window_rope(config, spec.family, spec.heads_of(CacheKind::Window).head_dim)?;
    Ok(())
}

fn layer_embedding_size(config: &Fields, spec: &ModelSpec) -> Result<usize> {
    const WIDTH: &str = "hidden_size_per_layer_input";
    const ROWS: &str = "vocab_size_per_layer_input";
    // A null turns the family's default off.
    let usual = spec.family.traits().size(WIDTH).filter(|_| !config.contains(WIDTH));
    if config.get::<usize>(WIDTH)?.or(usual).unwrap_or(0) == 0 {
        return Ok(0);
    }
    if config.get::<usize>(ROWS)?.is_some_and(|rows| rows != spec.vocab_size) {
        return Err(config.unsupported(ROWS, format!("{}: a row for each token", spec.vocab_size)));
    }
    size(config, WIDTH, limits::WIDTH, usual)
}

/// Each layer's heads, from the keys that the released checkpoints have for full attention.
fn global_heads(config: &Fields, spec: &ModelSpec) -> Result<Vec<HeadShape>> {
    let window = spec.heads_of(CacheKind::Window);
    let head_dim = size(config, "global_head_dim", limits::HEAD_DIM, Some(512))?;
    // transformers reads this key only under `attention_k_eq_v`.
    let kv_heads = if spec.keys_as_values {
        size(config, "num_global_key_value_heads", limits::HEADS, Some(window.kv_heads))?
    } else {
        window.kv_heads
    };
    let full = HeadShape { kv_heads, head_dim };
    Ok(spec
        .layers
        .iter()
        .map(|&kind| if kind == CacheKind::Full { full } else { window })
        .collect())
}

/// Each layer's heads, from the overrides by layer that transformers saves in place of those keys.
fn overridden_heads(config: &Fields, spec: &ModelSpec) -> Result<Vec<HeadShape>> {
    let count = spec.layers.len();
    let mut shapes = vec![spec.heads_of(CacheKind::Window); count];
    let Some(layers) = config.object(PER_LAYER)? else { return Ok(shapes) };
    for number in config.require::<&Map<String, Value>>(PER_LAYER)?.keys() {
        let Some(own) = layers.object(number)? else { continue };
        let Some(index) = number.parse::<usize>().ok().filter(|&index| index < count) else {
            return Err(
                layers.invalid(number, format!("should be a layer's number, below {count}"))
            );
        };
        let mut keys = layers.require::<&Map<String, Value>>(number)?.keys();
        if let Some(key) = keys.find(|key| !matches!(key.as_str(), HEAD_DIM | KV_HEADS)) {
            return Err(own.unsupported(key, format!("only {HEAD_DIM} and {KV_HEADS} by layer")));
        }
        shapes[index] = HeadShape {
            kv_heads: size(&own, KV_HEADS, limits::HEADS, Some(spec.kv_heads))?,
            head_dim: size(&own, HEAD_DIM, limits::HEAD_DIM, Some(spec.head_dim))?,
        };
    }
    Ok(shapes)
}
