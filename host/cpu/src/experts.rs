//! Routed experts, for the CPU's own pass and for a GPU that has no room for them.

use std::collections::HashMap;

use ws_core::{BackendError, ModelSpec};
use ws_model::{Expert, Layer, Weights};

use crate::device::{CpuOptions, Device};
use crate::ops::{add_scaled, gather};
use crate::simd::Isa;

/// Runs a model's routed experts alone, reading their weights in place.
pub struct CpuExperts {
    device: Device,
    spec: ModelSpec,
    layers: HashMap<usize, Layer>,
}

impl CpuExperts {
    /// Starts the threads, and holds on to these layers.
    pub fn new(weights: &Weights, layers: &[usize], cpu: CpuOptions) -> Result<Self, BackendError> {
        let layers = layers.iter().map(|&index| (index, weights.layers[index].clone())).collect();
        Ok(Self { device: Device::new(cpu, Isa::best())?, spec: weights.spec.clone(), layers })
    }

    /// A layer's result for `[tokens, hidden]`, given its router's `[tokens, experts]`.
    pub fn run(&self, layer: usize, logits: &[f32], input: &[f32]) -> Vec<f32> {
        let mut output = vec![0.0; input.len()];
        add_routed(&self.device, &self.spec, &self.layers[&layer], logits, input, &mut output);
        output
    }
}

/// Adds the experts that `logits` pick. Each runs once, on the tokens that chose it.
pub(crate) fn add_routed(
    device: &Device,
    spec: &ModelSpec,
    layer: &Layer,
    logits: &[f32],
    input: &[f32],
    hidden: &mut [f32],
) {
    let width = spec.hidden_size;
    let mut routed: Vec<Vec<(usize, f32)>> = vec![Vec::new(); spec.experts];
    for (token, logits) in logits.chunks_exact(spec.experts).enumerate() {
        for (expert, share) in route(logits, spec.active_experts) {
            let factor = layer.dense_branch.as_ref().map_or(1.0, |own| own.expert_scales[expert]);
            routed[expert].push((token, share * factor));
        }
    }
    for (own, routed) in layer.experts.iter().zip(&routed).filter(|(_, routed)| !routed.is_empty())
    {
        let tokens = routed.iter().map(|&(token, _)| token);
        let updates = expert(device, spec, own, gather(input, width, tokens));
        for (&(token, share), update) in routed.iter().zip(updates.chunks_exact(width)) {
            add_scaled(&mut hidden[token * width..][..width], update, share);
        }
    }
}

pub(crate) fn expert(device: &Device, spec: &ModelSpec, own: &Expert, input: Vec<f32>) -> Vec<f32> {
    let gated = device.project_gated(&input, [&own.gate, &own.up], spec.activation);
    drop(input);
    let [output] = device.project(&gated, [&own.down]);
    output
}

/// The `count` best experts, the lowest first among equals, with their softmax.
fn route(logits: &[f32], count: usize) -> Vec<(usize, f32)> {
    let mut chosen: Vec<(usize, f32)> = logits.iter().copied().enumerate().collect();
    chosen.sort_by(|a, b| b.1.total_cmp(&a.1));
    chosen.truncate(count);
    let peak = chosen.first().map_or(0.0, |best| best.1);
    let total: f32 = chosen.iter().map(|&(_, logit)| (logit - peak).exp()).sum();
    chosen.into_iter().map(|(expert, logit)| (expert, (logit - peak).exp() / total)).collect()
}
