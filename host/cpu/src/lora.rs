//! Adds each token's own LoRA to the products that the whole batch shares.

use ws_core::{LoraTarget, LowRank};

use crate::batch::BatchToken;
use crate::device::Device;
use crate::ops::{add_scaled, dot};

/// The LoRAs of a step's tokens, at one layer.
pub(crate) struct LayerLoras<'a> {
    pub device: &'a Device,
    pub tokens: &'a [BatchToken<'a>],
    pub layer: usize,
}

impl LayerLoras<'_> {
    fn updates(&self, target: LoraTarget) -> impl Iterator<Item = Option<&LowRank>> {
        self.tokens.iter().map(move |token| token.seq.lora?.update(self.layer, target))
    }

    /// Whether any token updates this matrix.
    pub fn touch(&self, target: LoraTarget) -> bool {
        self.updates(target).any(|update| update.is_some())
    }

    /// Adds to `[tokens, outputs]`, which is the target's product with `[tokens, inputs]`.
    pub fn add(&self, target: LoraTarget, input: &[f32], output: &mut [f32]) {
        if !self.touch(target) {
            return;
        }
        let count = self.tokens.len();
        let (inputs, outputs) = (input.len() / count, output.len() / count);
        let rows = input.chunks_exact(inputs).zip(output.chunks_exact_mut(outputs));
        let tasks: Vec<_> = self
            .updates(target)
            .zip(rows)
            .filter_map(|(update, row)| update.map(|update| (update, row)))
            .collect();
        self.device.thread_pool.for_each(tasks.into_iter(), |(update, (input, output))| {
            for (a, b) in update.a.chunks_exact(inputs).zip(update.b.chunks_exact(outputs)) {
                add_scaled(output, b, dot(a, input));
            }
        });
    }
}
