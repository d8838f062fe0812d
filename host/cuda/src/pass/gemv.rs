//! Block shapes for products of at most 8 columns.

use super::Pass;
use super::matmul::{Items, Role};
use crate::model::DeviceMatrix;
use crate::pack::{CHUNK, Codec};
use crate::source::{File, Kernel};

/// Prefetching a larger matrix slows the product before it by more than it gains.
const PREFETCHED_BYTES: usize = 28 << 20;

impl Pass<'_> {
    pub(super) fn gemv(
        &self,
        role: Role,
        matrix: &DeviceMatrix,
        items: Items,
    ) -> (Kernel, [usize; 3]) {
        let stage = role.stage();
        let (tiles, held_bytes, multiprocessors) =
            (matrix.tiles(), matrix.codec.held_bytes(), self.planner.chip.multiprocessors);
        let order = self.fixed_order(role, matrix);
        // A small matrix is loaded whole before its input is ready; a large one is streamed.
        let small = tiles * items.expected <= 3 * multiprocessors;
        // Shorter pieces fill the multiprocessors more evenly, and copy less of each column.
        let halved = role == Role::Output
            && order.is_none()
            && 2 * tiles * items.expected <= 3 * multiprocessors
            && matrix.chunks.is_multiple_of(2)
            && (items.columns > 1 || matrix.codec != Codec::F16);
        let splits = if halved { 2 } else { 1 };
        let chunks = matrix.chunks / splits;
        // Small blocks would start while the fused MoE kernel is still running, and their early
        // loads or prefetches would slow it down.
        let follows_experts = self.planner.chip.hopper
            && matches!(role, Role::Inputs { .. })
            && items.columns == 1
            && tiles > multiprocessors;
        let (row_warps, input_warps, in_flight_bytes) = match (small, items.columns) {
            _ if tiles * items.expected <= 16 => (1, 15, 9000),
            (true, 1) if follows_experts => {
                let row_warps = tiles.div_ceil(multiprocessors);
                (row_warps, 16 / row_warps, 9900)
            }
            (true, 1) => (1, 8, 9000),
            // Each block copies the columns, so one to a multiprocessor is enough.
            (true, _) => {
                let row_warps = (tiles * items.expected * splits).div_ceil(multiprocessors);
                (row_warps, 16 / row_warps, 6600)
            }
            (false, 1) if role == Role::Down => (2, 4, 4400),
            (false, 1) => (1, 8, 4400),
            (false, _) if role == Role::Down => (2, 4, 4400),
            (false, _) => (4, 2, 4400),
        };
        let input_warps = self.tuned(stage, "input_warps", input_warps.min(chunks));
        let input_warps = order.map_or(input_warps, |order| order.segments);
        let row_warps = self.tuned(stage, "row_warps", row_warps.min(24 / input_warps).max(1));
        let rounds = chunks.div_ceil(input_warps);
        let depth = self
            .tuned(
                stage,
                "depth",
                (in_flight_bytes / held_bytes).clamp(2, if small { 9 } else { 6 }),
            )
            .min(rounds);
        // What is in flight is held in registers, which bounds the warps that fit.
        let warps = match depth * held_bytes {
            _ if role == Role::Head => 16,
            ..=4400 if items.columns == 1 && !small => 32,
            ..=7000 => 24,
            _ => 16,
        };
        // Memory is idle before this product, unless it has to wait for a router.
        let is_dense_gate_up = role == Role::GateUp && !self.is_routed(role);
        let defines = [
            ("ROW_WARPS", row_warps),
            ("INPUT_WARPS", input_warps),
            ("DEPTH", depth),
            (
                "BLOCKS_PER_SM",
                self.tuned(stage, "resident", (warps / (row_warps * input_warps)).clamp(1, 8)),
            ),
            (
                "EARLY",
                self.tuned(
                    stage,
                    "early",
                    (small || role == Role::Down || is_dense_gate_up).into(),
                ),
            ),
            (
                "OWN_PREFETCH",
                self.tuned(
                    stage,
                    "own",
                    (small && !follows_experts && matrix.bytes() <= PREFETCHED_BYTES).into(),
                ),
            ),
        ];
        let mut kernel = Kernel::new(File::Gemv, 32 * row_warps * input_warps, &defines);
        kernel.shared_bytes = items.columns * (chunks * CHUNK * 2 + 16);
        (kernel, [matrix.tiles().div_ceil(row_warps), items.count, splits])
    }
}
