//! A random LoRA.

use ws_core::{Lora, LoraTarget, LowRank, SplitMix64};

use crate::{Layer, Linear, Weights};

/// The matrices of a layer that a LoRA can update.
fn updatable<'a>(weights: &Weights, layer: &'a Layer) -> Vec<(LoraTarget, &'a Linear)> {
    use LoraTarget::{Down, Gate, Key, Output, Query, Up, Value};
    let mut matrices = vec![(Output, &layer.output)];
    if weights.spec.student.is_none() && !matches!(layer.mixer, crate::Mixer::Delta(_)) {
        matrices.extend([Query, Key, Value].into_iter().zip(layer.mixer.inputs()));
    }
    let lone = layer.experts.first().filter(|_| layer.router.is_none());
    if let Some(dense) = lone.or(layer.dense_branch.as_ref().map(|branch| &branch.expert)) {
        matrices.extend([(Gate, &dense.gate), (Up, &dense.up), (Down, &dense.down)]);
    }
    matrices
}

/// A LoRA for a model from [`super::weights`], whose updates are about a tenth of their products.
/// `rank` gives each matrix's, or 0 to leave it alone.
pub fn lora(weights: &Weights, rank: impl Fn(LoraTarget) -> usize, seed: u64) -> Lora {
    let mut stream = SplitMix64::new(seed, u64::MAX);
    let layers = weights.layers.iter().map(|layer| {
        let matrices = updatable(weights, layer).into_iter().filter(|own| rank(own.0) > 0);
        let updates = matrices.map(|(target, Linear { weight, .. })| {
            let rank = rank(target);
            let b = stream.vector(rank * weight.rows(), 0.0, 0.15 / (rank as f32).sqrt());
            LowRank { target, a: stream.matrix(rank, weight.cols()), b }
        });
        updates.collect()
    });
    Lora::new(layers.collect())
}
