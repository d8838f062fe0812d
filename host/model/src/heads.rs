//! From each layer's heads, as a checkpoint lists them, to those of each kind of layer.

use ws_core::files::Fields;
use ws_core::{CacheKind, HeadShape, ModelSpec, Result};

/// Gives `spec` the heads in `shapes`, which has an entry for each layer and was read from `key`.
pub(crate) fn assign(
    spec: &mut ModelSpec,
    shapes: &[HeadShape],
    fields: &Fields,
    key: &str,
) -> Result<()> {
    let first = |kind: CacheKind| spec.layers.iter().position(|&own| own == kind);
    let [full, window] =
        [CacheKind::Full, CacheKind::Window].map(|kind| first(kind).map(|layer| shapes[layer]));
    if let Some(full) = full {
        (spec.kv_heads, spec.head_dim) = (full.kv_heads, full.head_dim);
    }
    spec.window_heads = window;
    // The layers of one kind lie in the same pages.
    if spec.layers.iter().zip(shapes).any(|(&kind, &shape)| spec.heads_of(kind) != shape) {
        return Err(fields.unsupported(key, "the same heads in all layers of one type"));
    }
    Ok(())
}
