//! Launches of a student's KDA layers, and of gated delta layers.

use ws_core::DeltaSpec;

use super::{Pass, Planner, pair};
use crate::driver::Address;
use crate::sizes::step_floats;
use crate::source::{File, Kernel};

/// As in `recurrent.cuh`.
const CHUNK_TOKENS: usize = 16;

impl Pass<'_> {
    /// From the input projections to the input of the output projection.
    pub(super) fn recur(&mut self, layer: usize, sizes: DeltaSpec, tensors: &[Address]) {
        let Planner { info, chip, buffers, clamps, .. } = self.planner;
        let (DeltaSpec { heads, head_dim, .. }, tokens) = (sizes, self.shape.tokens);
        // A deterministic step has no prefill spans. Chunks would round by where a step begins.
        let least = self.tuned("recurrent", "least_chunked", 2 * CHUNK_TOKENS);
        let is_chunked = self.shape.prefill_spans > 0 && tokens >= least;
        let (layout, states) = (&self.layout, self.planner.cache(layer).pages);
        let own =
            [layout.tokens, layout.seqs, buffers.mixed, states, buffers.steps, buffers.attended];
        let counts = pair(tokens, if is_chunked { least } else { usize::MAX });
        let args = [&own[..], tensors, &[*clamps, counts]].concat();
        let kernel = |file, threads, own: &[(&'static str, usize)]| {
            let shared = [("STATE_HEADS", heads), ("DIM", head_dim), ("TAPS", sizes.taps)];
            Kernel::new(file, threads, &[&shared, own].concat())
        };

        let each = self.tuned("prepare", "block_tokens", if tokens > 64 { 8 } else { 1 });
        let defines = [
            ("TOKENS", each),
            ("KEY_HEADS", sizes.key_heads),
            ("TILED", sizes.is_tiled.into()),
            ("LOW_RANK", info.spec.student.is_some().into()),
        ];
        let prepare = kernel(File::RecurrentPrepare, head_dim, &defines);
        self.push("prepare", prepare, [tokens.div_ceil(each), heads, 1], args.clone());
        let grid = [self.shape.seqs, heads, 1];
        if is_chunked {
            let chunk = kernel(File::RecurrentChunk, 8 * CHUNK_TOKENS, &[]);
            self.push("chunk", chunk, [tokens / CHUNK_TOKENS, heads, 1], args.clone());
            let stage_bytes = CHUNK_TOKENS * step_floats(sizes) * 4;
            let stages = ((chip.shared_bytes - 1024) / stage_bytes).min(4);
            let mut carry = kernel(File::RecurrentCarry, 2 * head_dim, &[("STAGES", stages)]);
            carry.shared_bytes = stages * stage_bytes;
            self.push("carry", carry, grid, args.clone());
        }
        self.push("scan", kernel(File::RecurrentScan, 4 * head_dim, &[]), grid, args);
    }
}
