//! Per-layer embeddings: what each layer is told of a token besides the residual.

use std::f32::consts::FRAC_1_SQRT_2;

use ws_core::ModelSpec;
use ws_model::{EmbeddingBlock, LayerEmbeddings};

use crate::batch::{BatchToken, outputs_of};
use crate::device::Device;
use crate::ops::{add_scaled, gather, scale};

/// Every layer's embedding of each token of a step.
pub(crate) struct StepEmbeddings<'a> {
    device: &'a Device,
    spec: &'a ModelSpec,
    /// `[tokens, layers, layer_embedding_size]`.
    values: Vec<f32>,
}

impl<'a> StepEmbeddings<'a> {
    /// `embedded` is the first layer's input, `[tokens, hidden]`.
    pub fn new(
        device: &'a Device,
        spec: &'a ModelSpec,
        weights: &LayerEmbeddings,
        tokens: &[BatchToken<'_>],
        embedded: &[f32],
    ) -> Self {
        let [mut projected] = device.project(embedded, [&weights.projection]);
        scale(&mut projected, (spec.hidden_size as f32).sqrt().recip());
        let mut values = device.rms_norm(&projected, &weights.norm, spec.norm_eps);
        let mut row = vec![0.0; weights.table.cols()];
        for (token, own) in tokens.iter().zip(values.chunks_exact_mut(weights.table.cols())) {
            weights.table.dequantize_row(token.seq.tokens[token.index] as usize, &mut row);
            add_scaled(own, &row, (spec.layer_embedding_size as f32).sqrt());
        }
        scale(&mut values, FRAC_1_SQRT_2);
        Self { device, spec, values }
    }

    /// Drops the tokens that have no output.
    pub fn keep_outputs(&mut self, tokens: &[BatchToken<'_>]) {
        let width = self.spec.layers.len() * self.spec.layer_embedding_size;
        self.values = outputs_of(tokens, &self.values, width);
    }

    /// Runs a layer's block on the residual, `[tokens, hidden]`.
    pub fn add(&self, layer: usize, block: &EmbeddingBlock, hidden: &mut [f32]) {
        let (device, spec, width) = (self.device, self.spec, self.spec.layer_embedding_size);
        let rows = (layer..self.values.len() / width).step_by(spec.layers.len());
        let [mut gate] = device.project(hidden, [&block.gate]);
        device.activate(spec.activation, &mut gate, &gather(&self.values, width, rows));
        let [update] = device.project(&gate, [&block.down]);
        add_scaled(hidden, &device.rms_norm(&update, &block.norm, spec.norm_eps), 1.0);
    }
}
