//! Launches of the feed-forward block.

use ws_core::ModelSpec;

use super::matmul::Role;
use super::{Pass, Planner, pair};
use crate::loras::Site;
use crate::model::{DeviceLayer, FeedForward, Side};
use crate::pack::CHUNK;
use crate::source::{File, Kernel};

/// A tile's scales and biases.
const ROW_INFO_BYTES: usize = 128;
/// The most experts that a step's tokens choose in all: one for each lane of a warp.
const MAX_CHOICES: usize = 32;

/// Past this many tokens, reading offloaded experts over the bus beats running them on the CPU.
const STREAMED_TOKENS: usize = 128;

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
    /// Adds the mixer's `parts`, runs any hook and the block, and returns the parts that it leaves.
    pub(super) fn feed_forward(
        &mut self,
        index: usize,
        layer: &DeviceLayer,
        parts: usize,
    ) -> usize {
        let hooked = &self.planner.info.options.hooked_layers;
        let hook = hooked.iter().position(|&hooked| hooked == index);
        let router = layer.router.as_ref();
        match &layer.side {
            Some(Side { block, norms: Some([own, of_router, ..]), .. }) => {
                self.expert_norm(*own, parts, hook, None);
                self.side(block, true);
                self.expert_norm(*of_router, 0, None, router);
                self.expert_norm(layer.expert_norm, 0, None, None);
            }
            _ => self.expert_norm(layer.expert_norm, parts, hook, router),
        }
        let parts = self.experts(index, layer);
        if let Some(Side { block, norms: None, .. }) = &layer.side {
            self.side(block, false);
        }
        self.join(parts, layer.side.as_ref(), layer.post_norms[1]);
        parts
    }

    fn side(&mut self, block: &FeedForward, takes_loras: bool) {
        let Planner { info, buffers, .. } = self.planner;
        let (input, output, stride) =
            (buffers.side_activations, buffers.side, info.spec.hidden_size);
        self.adapted(takes_loras.then_some(Site::GateUp), &[block.gate_up], |_| Role::SideGateUp);
        let down = Role::Stored { stage: "side_down", input, output, stride };
        self.adapted(takes_loras.then_some(Site::Down), &[block.down], |_| down);
    }

    fn experts(&mut self, index: usize, layer: &DeviceLayer) -> usize {
        let Planner { info, chip, model, buffers, .. } = self.planner;
        let is_for_gpu = !layer.is_offloaded || self.shape.tokens > STREAMED_TOKENS;
        let Some(block) = layer.experts.as_ref().filter(|_| is_for_gpu) else {
            self.plan.host_layers.push((index, self.plan.launches.len()));
            return 1;
        };
        let is_dense = layer.router.is_none();
        let Some(mut kernel) = self.fused_experts(block).filter(|_| !is_dense) else {
            self.route();
            self.adapted(is_dense.then_some(Site::GateUp), &[block.gate_up], |_| Role::GateUp);
            return self.adapted(is_dense.then_some(Site::Down), &[block.down], |_| Role::Down);
        };
        let next = model.layers.get(self.layer + 1).map(|next| &next.inputs[0]);
        let upcoming = next.or(model.head.as_ref()).filter(|_| self.shape.tokens == 1);
        let upcoming_bytes = self.tuned("experts", "upcoming_mib", 3) << 20;
        kernel.defines.extend([
            ("FORECAST_BYTES", if self.forecasts(layer) { self.forecast_bytes() } else { 0 }),
            ("UPCOMING_BYTES", upcoming.map_or(0, |it| it.bytes().min(upcoming_bytes))),
        ]);
        let args = vec![
            block.gate_up.weights,
            block.gate_up.row_info,
            block.down.weights,
            block.down.row_info,
            self.layout.tokens,
            buffers.router_logits,
            buffers.normed,
            buffers.parts,
            buffers.exchange,
            pair(self.shape.tokens, 0),
            self.planner.clamps,
            upcoming.map_or(0, |it| it.weights),
        ];
        self.push("experts", kernel, [chip.multiprocessors, 1, 1], args);
        info.spec.active_experts
    }

    /// How much of a layer's likeliest experts the fused kernel fetches before they are chosen.
    pub(super) fn forecast_bytes(&self) -> usize {
        self.tuned("experts", "forecast_mib", 9) << 20
    }

    /// The fused MoE kernel, if this step and layer suit it.
    pub(super) fn fused_experts(&self, block: &FeedForward) -> Option<Kernel> {
        let Planner { info, chip, .. } = self.planner;
        let (spec, FeedForward { gate_up, down }) = (&info.spec, block);
        let columns = self.shape.tokens.next_power_of_two();
        let (most, warps) = (gate_up.chunks.max(down.chunks), expert_segments(spec));
        let stage_bytes = ROW_INFO_BYTES + (most * down.codec.chunk_bytes()).next_multiple_of(128);
        let stages =
            ((chip.shared_bytes - 2048) / stage_bytes).min(self.tuned("experts", "stages", 7));
        let suits = chip.hopper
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
