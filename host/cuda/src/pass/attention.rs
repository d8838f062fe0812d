//! Launches of the attention kernels.

use super::{Pass, Planner, pair};
use crate::batch::{PREFILL_QUERY_TILES, PREFILL_SPAN_QUERIES, decode_spans};
use crate::sizes::{Heads, span_group};
use crate::source::{File, Kernel};

/// Up to this many (span, KV head) units, a step is too small to fill the chip unless each warp
/// takes only one page.
const THIN_UNITS: usize = 64;
/// Up to this many units, a step also needs more splits.
const FEW_UNITS: usize = 16;
/// Past this many units, not all blocks are resident at once, so they are small and prefetch
/// little.
const CROWDED_UNITS: usize = 256;
/// Past this many, they are smaller still.
const PACKED_UNITS: usize = 512;
/// The most spans that one block takes.
const MAX_TEAMS: usize = 4;
const SPLITS_FOR_FEW_UNITS: usize = 16;
const SPLITS_FOR_MANY_UNITS: usize = 4;

/// The most partial results that a step of up to `units` units leaves.
pub fn attention_partials(units: usize) -> usize {
    (units * SPLITS_FOR_MANY_UNITS).max(THIN_UNITS * SPLITS_FOR_FEW_UNITS)
}

impl Pass<'_> {
    pub(super) fn attention(&mut self, layer: usize) {
        let Planner { info, chip, model, buffers, .. } = self.planner;
        let (cache, sinks) = (self.planner.cache(layer), model.layers[self.layer].sinks);
        let spec = &info.spec;
        let heads = Heads::of(spec, spec.layers[layer]);
        let (group, slice_dim) = (spec.heads / heads.kv_heads, heads.slice_dim());
        let (windowed, window) = self.planner.window(layer);
        let lists = self.layout.lists;
        let args = |spans, pages_per_split| {
            let inputs =
                [spans, lists, buffers.queries, cache.pages, cache.biases, sinks, buffers.mixed];
            let outputs = [buffers.attended, buffers.attention_partials, buffers.finished];
            [&inputs[..], &outputs, &[pair(layer, windowed.into()), pair(window, pages_per_split)]]
                .concat()
        };

        if self.shape.decode_spans > 0 {
            let stage = if windowed { "decode_window" } else { "decode_attention" };
            let (spans, pages) = (self.shape.decode_spans, window / 32 + 1);
            let units = spans.next_power_of_two() * heads.blocks();
            let (thin, crowded) = (units <= THIN_UNITS, units > CROWDED_UNITS);
            // A deterministic step divides a sequence's pages as if it were alone.
            let alone = self.is_deterministic();
            let has_long_tpa = spec.student.is_some() && !windowed;
            let streams = has_long_tpa && chip.sm >= 90;
            // Teams have been timed only with such narrow heads.
            let shares = has_long_tpa && heads.head_dim <= 64 && !alone && units > FEW_UNITS;
            let teams = match decode_spans(spec) {
                teams @ ..=MAX_TEAMS if shares => teams,
                _ => 1,
            };
            let warps = match units {
                // More pages at a time would spill registers, and crowd L2.
                _ if teams > 1 => 2,
                _ if alone || !crowded => 8,
                ..=PACKED_UNITS => 4,
                _ => 2,
            };
            let warps = pages.min(warps);
            let warps = self.tuned(stage, "attention_warps", warps);
            let warp_pages = if thin || alone { 1 } else { 24 / warps };
            let pages_per_split = match units <= FEW_UNITS && !alone && !windowed {
                true => 4,
                false => warps * warp_pages,
            };
            let pages_per_split = self.tuned(stage, "split_pages", pages_per_split);
            let splits = match units <= FEW_UNITS || alone {
                true => SPLITS_FOR_FEW_UNITS,
                // One block for each multiprocessor.
                false if thin && teams > 1 => (chip.multiprocessors * teams / units)
                    .clamp(SPLITS_FOR_MANY_UNITS, SPLITS_FOR_FEW_UNITS),
                false => SPLITS_FOR_MANY_UNITS,
            };
            let (splits, in_turn) = (splits.min(pages.div_ceil(pages_per_split)), alone && !thin);
            let merged_later =
                self.tuned(stage, "merged_later", (chip.hopper && thin && splits > 1).into());
            let halves = if group > 8 { 2 } else { 1 };

            let shared = [("SPLITS", splits), ("QUERY_TILES", 1), ("USED_HALVES", halves)];
            let shared = [&shared[..], &heads.defines()].concat();
            let own = [
                ("WARPS", warps),
                ("TEAMS", teams),
                ("STREAMS", streams.into()),
                ("MERGED_LATER", merged_later),
                ("SECOND_EARLY", (!crowded && !streams).into()),
                ("IN_TURN", in_turn.into()),
            ];
            let defines = [&shared[..], &own].concat();
            let mut kernel = Kernel::new(File::AttentionDecode, 32 * warps * teams, &defines);
            let folded = if in_turn { 2 * slice_dim } else { 0 };
            kernel.shared_bytes = 8 * halves * (teams * warps * (slice_dim + 2) + folded) * 4;
            let args = args(self.layout.decode_spans, pages_per_split);
            let grid = [heads.blocks(), spans / teams, if in_turn { 1 } else { splits }];
            self.push(stage, kernel, grid, args.clone());
            if merged_later > 0 {
                let kernel = Kernel::new(File::AttentionMerge, slice_dim / 2, &shared);
                self.push("merge", kernel, [heads.blocks(), spans, 8 * halves], args);
            }
        }
        if self.shape.prefill_spans > 0 {
            let stage = if windowed { "prefill_window" } else { "prefill_attention" };
            // Wider heads and factors leave registers for only one tile of queries.
            let tiles = self.tuned(
                stage,
                "query_tiles",
                if heads.head_dim > 64 || spec.student.is_some() { 1 } else { PREFILL_QUERY_TILES },
            );
            let queries = (PREFILL_SPAN_QUERIES * group).div_ceil(span_group(spec));
            let warps = queries.div_ceil(16 * tiles);
            let defines = [("WARPS", warps), ("QUERY_TILES", tiles), ("USED_HALVES", 2)];
            let defines = [&defines[..], &heads.defines()].concat();
            let grid = [heads.blocks(), self.shape.prefill_spans, 1];
            let kernel = Kernel::new(File::AttentionPrefill, 32 * warps, &defines);
            self.push(stage, kernel, grid, args(self.layout.prefill_spans, 0));
        }
    }
}
