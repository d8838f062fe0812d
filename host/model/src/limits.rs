//! Limits on a model's sizes. Every size is checked as it is read, so no later product overflows.

use ws_core::files::Fields;
use ws_core::{CacheKind, Error, ModelSpec, Result};

/// [`ws_core::VirtualPages::layers`] has one bit for each layer.
pub(crate) const LAYERS: usize = 128;
pub(crate) const VOCAB: usize = 1 << 22;
pub(crate) const WIDTH: usize = 1 << 18;
pub(crate) const HEADS: usize = 1 << 10;
pub(crate) const HEAD_DIM: usize = 1 << 10;
pub(crate) const EXPERTS: usize = 1 << 10;
pub(crate) const TAPS: usize = 1 << 6;
pub(crate) const CONTEXT: usize = 1 << 24;

/// A count from 1 to `limit`. Without a default, it is required.
pub(crate) fn size(
    fields: &Fields,
    key: &str,
    limit: usize,
    default: Option<usize>,
) -> Result<usize> {
    match fields.get::<usize>(key)?.or(default) {
        Some(size) if (1..=limit).contains(&size) => Ok(size),
        Some(size) => {
            Err(fields.invalid(key, format!("should be from 1 to {limit}, found {size}")))
        }
        None => Err(fields.invalid(key, "is missing")),
    }
}

/// Checks the sizes against each other, and the arithmetic for overflow.
pub(crate) fn check(spec: &ModelSpec, file: &str) -> Result<()> {
    let ModelSpec { heads, experts, active_experts, norm_eps, shared_kv_layers, .. } = *spec;
    let shapes = [CacheKind::Full, CacheKind::Window].map(|kind| spec.heads_of(kind));
    let rope = &spec.rope;
    let short = rope.short.iter().flat_map(|(_, frequencies)| frequencies);
    let growth = spec.query_growth.iter().map(|growth| &growth.beta);
    let frequencies = spec.window_rope.iter().chain([rope]).flat_map(|own| &own.frequencies);
    let mut numbers = frequencies.chain([&rope.scale]).chain(short).chain(growth);
    let cause = if let Some(own) = shapes.iter().find(|own| !heads.is_multiple_of(own.kv_heads)) {
        format!("{heads} attention heads do not divide among {} KV heads", own.kv_heads)
    } else if let Some(delta) = spec.delta.filter(|own| !own.heads.is_multiple_of(own.key_heads)) {
        format!("{} value heads do not divide among {} key heads", delta.heads, delta.key_heads)
    } else if let Some(own) = shapes.iter().find(|own| !own.head_dim.is_multiple_of(2)) {
        format!("RoPE needs an even head size, found {}", own.head_dim)
    } else if spec.layers.iter().any(|&kind| spec.count_layers(kind) == 0) {
        format!(
            "the last {shared_kv_layers} layers are to share keys and values, but one of them has \
             no earlier layer of its type to take them from"
        )
    } else if let Some(cap) = spec.logit_cap.filter(|cap| !cap.is_normal()) {
        format!("expected a soft cap on logits within F32's range, found {cap}")
    } else if active_experts > experts {
        format!("each token is to visit {active_experts} experts, but there are only {experts}")
    } else if spec.window == 0 && spec.layers.contains(&CacheKind::Window) {
        "there are sliding-window layers, but no size for the sliding window".to_owned()
    } else if !(norm_eps > 0.0 && norm_eps < 1.0) {
        format!("expected an RMSNorm epsilon between 0 and 1, found {norm_eps}")
    } else if !numbers.all(|number| number.is_finite()) {
        "the RoPE settings give frequencies that are not finite".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::invalid(file, cause))
}
