//! Gated delta layers, from `config.json`.

use ws_core::files::Fields;
use ws_core::{CacheKind, DeltaSpec, ModelSpec, Result};

use crate::limits::{self, size};

/// Gives `spec`, whose layers all have full attention, its gated delta layers.
pub(super) fn describe(config: &Fields, spec: &mut ModelSpec) -> Result<()> {
    let head_dim = size(config, "linear_key_head_dim", limits::HEAD_DIM, Some(128))?;
    if size(config, "linear_value_head_dim", limits::HEAD_DIM, Some(128))? != head_dim {
        let expected = format!("{head_dim}: values as wide as the keys");
        return Err(config.unsupported("linear_value_head_dim", expected));
    }
    spec.delta = Some(DeltaSpec {
        key_heads: size(config, "linear_num_key_heads", limits::HEADS, Some(16))?,
        heads: size(config, "linear_num_value_heads", limits::HEADS, Some(32))?,
        head_dim,
        taps: size(config, "linear_conv_kernel_dim", limits::TAPS, Some(4))?,
        is_tiled: false,
    });

    let interval = size(config, "full_attention_interval", limits::LAYERS, Some(4))?;
    let (types, count) = (config.list::<&str>("layer_types")?, spec.layers.len());
    if types.as_ref().is_some_and(|types| types.len() != count) {
        let complaint = format!("should have {count} entries, one for each layer");
        return Err(config.invalid("layer_types", complaint));
    }
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        *layer = match types.as_ref().map(|types| types[index]) {
            None if (index + 1).is_multiple_of(interval) => CacheKind::Full,
            Some("full_attention") => CacheKind::Full,
            None | Some("linear_attention") => CacheKind::State,
            Some(name) => {
                let expected = format!("full_attention or linear_attention, not {name:.60}");
                return Err(config.unsupported("layer_types", expected));
            }
        };
    }
    Ok(())
}
