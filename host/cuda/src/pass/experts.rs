//! Launches of the feed-forward block.

use ws_core::ModelSpec;

use super::matmul::Role;
use super::{Pass, Planner, pair};
use crate::model::DeviceLayer;
use crate::pack::CHUNK;
use crate::source::{File, Kernel};

/// A tile's scales and biases.
const ROW_INFO_BYTES: usize = 128;
/// The most experts that a step's tokens choose in all: one for each lane of a warp.
const MAX_CHOICES: usize = 32;

/// The size of `Exchange` in `experts.cu`.
pub fn exchange_bytes(spec: &ModelSpec) -> usize {
    16 + 2 * MAX_CHOICES * spec.intermediate_size.next_multiple_of(CHUNK) * 2
}

/// How many warps of the fused kernel share a tile.
pub fn expert_segments(spec: &ModelSpec) -> usize {
    let [first, second] = [spec.hidden_size, spec.intermediate_size].map(|it| it.div_ceil(CHUNK));
    let most = first.max(second);
    most.div_ceil(most.div_ceil(16)).min(first.min(second))
}

impl Pass<'_> {
    /// Plans the block, and returns how many partial outputs it leaves for each token.
    pub(super) fn experts(&mut self, layer: &DeviceLayer) -> usize {
        let Planner { info, chip, buffers, .. } = self.planner;
        let Some(kernel) = self.fused_experts(layer) else {
            self.route();
            self.matmul(Role::GateUp, &layer.gate_up);
            return self.matmul(Role::Down, &layer.down);
        };
        let args = vec![
            layer.gate_up.weights,
            layer.gate_up.row_info,
            layer.down.weights,
            layer.down.row_info,
            self.layout.tokens,
            buffers.router_logits,
            buffers.normed,
            buffers.parts,
            buffers.exchange,
            pair(self.shape.tokens, 0),
            self.planner.clamps,
        ];
        self.push("experts", kernel, [chip.multiprocessors, 1, 1], args);
        info.spec.active_experts
    }

    /// The fused MoE kernel, if this step and layer suit it.
    fn fused_experts(&self, layer: &DeviceLayer) -> Option<Kernel> {
        let Planner { info, chip, .. } = self.planner;
        let (spec, DeviceLayer { gate_up, down, .. }) = (&info.spec, layer);
        let columns = self.shape.tokens.next_power_of_two();
        let (most, warps) = (gate_up.chunks.max(down.chunks), expert_segments(spec));
        let stage_bytes = ROW_INFO_BYTES + (most * down.codec.chunk_bytes()).next_multiple_of(128);
        let stages =
            ((chip.shared_bytes - 2048) / stage_bytes).min(self.tuned("experts", "stages", 7));
        let suits = chip.hopper
            && layer.router.is_some()
            && gate_up.codec == down.codec
            && columns <= 8
            && columns * spec.active_experts <= MAX_CHOICES
            // Activations are awaited in pairs.
            && spec.intermediate_size.is_multiple_of(2)
            // A warp holds its chunks of the columns in registers.
            && most <= 3 * warps
            && stages >= 4;
        if !suits || self.tuned("experts", "whole", 1) == 0 {
            return None;
        }
        let defines = [
            ("CODEC", down.codec as usize),
            ("INTERMEDIATE", spec.intermediate_size),
            ("COLUMNS", columns),
            ("BLOCKS", chip.multiprocessors),
            ("WARPS", warps),
            ("STAGES", stages),
            ("STAGE_BYTES", stage_bytes),
            ("MAX_CHOICES", MAX_CHOICES),
            ("FLIGHT", self.tuned("experts", "flight", 2).clamp(1, stages)),
        ];
        let mut kernel = Kernel::new(File::Experts, 32 * (warps + 2), &defines);
        kernel.shared_bytes = stages * stage_bytes;
        Some(kernel)
    }
}
