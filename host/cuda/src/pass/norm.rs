//! Launches of the norms, which also run the hooks, and in a small step the router.

use ws_core::BackendOptions;

use super::matmul::Role;
use super::{Pass, Planner};
use crate::driver::Address;
use crate::model::{DeviceLayer, DeviceMatrix, Side};
use crate::pack::Codec;
use crate::source::{File, Kernel, with_float};

/// The one norm that runs for each output instead of each token.
pub const OUTPUT_NORM: &str = "output_norm";

/// Threads in a block that takes one row of the residual.
pub const ROW_THREADS: usize = 256;

/// The most tokens for which the router is fused into the norm.
pub fn routing_norm_tokens(options: &BackendOptions) -> usize {
    if options.deterministic { usize::MAX } else { 32 }
}

/// A router that a norm applies, and the pairs of its rows that each block takes.
#[derive(Clone, Copy)]
struct Router<'a> {
    matrix: &'a DeviceMatrix,
    pairs: usize,
    /// In a forecast, the gain of the norm that the router really follows; otherwise null.
    gain: Address,
}

impl Pass<'_> {
    pub(super) fn norm(&mut self, stage: &'static str, gain: Address, parts: usize) {
        self.push_norm(stage, gain, parts, None, None);
    }

    /// The norm before a layer's mixer. For one token it also forecasts the layer's experts.
    pub(super) fn attention_norm(&mut self, layer: &DeviceLayer, parts: usize) {
        let router = self.forecaster(layer);
        self.push_norm("attention_norm", layer.attention_norm, parts, None, router);
    }

    /// Whether the fused MoE kernel will find a forecast in the router's logits.
    pub(super) fn forecasts(&self, layer: &DeviceLayer) -> bool {
        self.forecaster(layer).is_some()
    }

    fn forecaster<'a>(&self, layer: &'a DeviceLayer) -> Option<Router<'a>> {
        let suits = self.shape.tokens == 1 && !layer.is_offloaded && self.forecast_bytes() > 0;
        let block = layer.experts.as_ref().filter(|_| suits)?;
        let router = self.fused_experts(block).and(self.router_in_norm(layer.router.as_ref()?))?;
        let own =
            layer.side.as_ref().and_then(|side| side.norms).map(|[_, of_router, ..]| of_router);
        Some(Router { gain: own.unwrap_or(layer.expert_norm), ..router })
    }

    /// A norm before the feed-forward block, and the router's product if it reads that.
    pub(super) fn expert_norm(
        &mut self,
        gain: Address,
        parts: usize,
        hook: Option<usize>,
        router: Option<&DeviceMatrix>,
    ) {
        let fused = router.and_then(|matrix| self.router_in_norm(matrix));
        self.push_norm("expert_norm", gain, parts, hook, fused);
        if let (Some(matrix), None) = (router, fused) {
            self.matmul(Role::Router, matrix);
        }
    }

    /// Adds a dense block's result to the `parts`, and gives them a norm, where a layer has either.
    pub(super) fn join(&mut self, parts: usize, side: Option<&Side>, gain: Address) {
        if side.is_none() && gain == 0 {
            return;
        }
        let buffers = &self.planner.buffers;
        let [input, share] = side.map_or([0; 2], |side| [buffers.side, side.share]);
        let [.., side_gain, parts_gain] = side.and_then(|side| side.norms).unwrap_or_default();
        let args = vec![buffers.parts, input, share, buffers.normed, side_gain, parts_gain, gain];
        let threads = self.norm_threads("join");
        let kernel = Kernel::new(File::Join, threads, &[("THREADS", threads), ("PARTS", parts)]);
        self.push("join", kernel, [self.shape.tokens, 1, 1], args);
    }

    fn norm_threads(&self, stage: &str) -> usize {
        let most = if self.shape.tokens <= 64 || self.is_deterministic() { 768 } else { 256 };
        let quads = self.planner.info.spec.hidden_size / 4;
        self.tuned(stage, "threads", quads.next_multiple_of(32).min(most))
    }

    /// Fuses the router into the norm if it fits. Every block then repeats its token's norm, which
    /// costs nothing while each has a multiprocessor to itself.
    fn router_in_norm<'a>(&self, matrix: &'a DeviceMatrix) -> Option<Router<'a>> {
        let class = self.shape.tokens.next_power_of_two();
        let pairs = (class * matrix.rows / 2).div_ceil(self.planner.chip.multiprocessors);
        let pairs = self.tuned("expert_norm", "router_pairs", pairs.next_power_of_two());
        let threads = self.norm_threads("expert_norm");
        let quads = (self.planner.info.spec.hidden_size / 4).div_ceil(threads);
        let fits = |&pairs: &usize| {
            class <= routing_norm_tokens(&self.planner.info.options)
                && matrix.codec == Codec::F16
                && pairs <= (8 / quads).min(threads / 32)
                && matrix.rows.is_multiple_of(2 * pairs)
        };
        // Fewer pairs give the same sums, in more blocks.
        let least = if self.is_deterministic() { 0 } else { pairs.ilog2() };
        let pairs = (least..=pairs.ilog2()).rev().map(|power| 1 << power).find(fits)?;
        Some(Router { matrix, pairs, gain: 0 })
    }

    fn push_norm(
        &mut self,
        stage: &'static str,
        gain: Address,
        parts: usize,
        hook: Option<usize>,
        router: Option<Router<'_>>,
    ) {
        let Planner { info, buffers, .. } = self.planner;
        let (hidden, options) = (info.spec.hidden_size, &info.options);
        let (blocks, output_tokens) = match stage {
            OUTPUT_NORM => (self.shape.outputs, self.layout.output_tokens),
            _ => (self.shape.tokens, 0),
        };
        let captured = hook.map_or(0, |hook| {
            buffers.captured + (hook * options.max_outputs() * hidden * 4) as u64
        });
        let (new_residual, groups, pairs, routing) = match router {
            Some(Router { matrix, pairs, gain }) => (
                if self.residual == buffers.residual {
                    buffers.spare_residual
                } else {
                    buffers.residual
                },
                matrix.rows / (2 * pairs),
                pairs,
                [matrix.weights, matrix.row_info, buffers.router_logits, gain],
            ),
            None => (buffers.residual, 1, 0, [0; 4]),
        };
        let scale = self.scale.take();
        let args = [
            std::mem::replace(&mut self.residual, new_residual),
            new_residual,
            buffers.parts,
            gain,
            buffers.normed,
            self.layout.tokens,
            output_tokens,
            captured,
            with_float(hook.unwrap_or(0), options.max_write_ratio),
            scale.unwrap_or(1.0).to_bits().into(),
        ];
        let (mode, workspace) = self.hook_arguments(hook);
        let threads = self.norm_threads(stage);
        let defines = [
            ("THREADS", threads),
            ("PARTS", parts),
            ("HOOK", mode),
            ("ROUTER_PAIRS", pairs),
            ("FORECASTS", router.is_some_and(|router| router.gain != 0).into()),
            ("SCALES", scale.is_some().into()),
        ];
        let kernel = Kernel::new(File::Norm, threads, &defines);
        let args = [&args[..], &workspace, &routing, &[self.planner.clamps]].concat();
        self.push(stage, kernel, [blocks, groups, 1], args);
    }
}
