//! Gated delta layers, from GGUF metadata.

use ws_core::files::Fields;
use ws_core::{CacheKind, DeltaSpec, ModelSpec, Result};

use crate::limits::{self, size};
use crate::tensors::Tensors;

/// Gives `spec`, whose layers all have full attention, its gated delta layers. The blocks that
/// predict further tokens are dropped from it and from `tensors`.
pub(super) fn describe(keys: &Fields, spec: &mut ModelSpec, tensors: &mut Tensors) -> Result<()> {
    let heads = size(keys, "ssm.time_step_rank", limits::HEADS, None)?;
    let head_dim = size(keys, "ssm.state_size", limits::HEAD_DIM, None)?;
    if keys.require::<usize>("ssm.inner_size")? != heads * head_dim {
        let expected = format!("{}: values as wide as the keys", heads * head_dim);
        return Err(keys.unsupported("ssm.inner_size", expected));
    }
    spec.delta = Some(DeltaSpec {
        key_heads: size(keys, "ssm.group_count", limits::HEADS, None)?,
        heads,
        head_dim,
        taps: size(keys, "ssm.conv_kernel", limits::TAPS, None)?,
        is_tiled: true,
    });

    let (blocks, spare) =
        (spec.layers.len(), keys.get::<usize>("nextn_predict_layers")?.unwrap_or(0));
    if spare >= blocks {
        let complaint = format!("should be below {blocks}, found {spare}");
        return Err(keys.invalid("nextn_predict_layers", complaint));
    }
    spec.layers.truncate(blocks - spare);
    let unused: Vec<String> =
        (blocks - spare..blocks).map(|block| format!("blk.{block}.")).collect();
    tensors.rename(|name| {
        let is_unused = unused.iter().any(|prefix| name.starts_with(prefix.as_str()));
        (!is_unused).then(|| name.to_owned())
    })?;

    let interval = size(keys, "full_attention_interval", limits::LAYERS, Some(4))?;
    let recurrent = keys
        .list::<bool>("attention.recurrent_layers")?
        .unwrap_or_else(|| (1..=blocks).map(|number| !number.is_multiple_of(interval)).collect());
    if recurrent.len() != blocks {
        let complaint = format!("should have {blocks} entries, one for each block");
        return Err(keys.invalid("attention.recurrent_layers", complaint));
    }
    for (layer, is_recurrent) in spec.layers.iter_mut().zip(recurrent) {
        if is_recurrent {
            *layer = CacheKind::State;
        }
    }
    Ok(())
}
