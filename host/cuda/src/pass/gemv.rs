//! Block shapes for products of at most 8 columns.

use super::Pass;
use super::matmul::{Items, Role, Routing};
use crate::model::DeviceMatrix;
use crate::pack::{CHUNK, Codec};
use crate::source::{File, Kernel};

impl Pass<'_> {
    /// The streaming kernel, if a tuning asks for it and the product suits it. It is no default,
    /// because it has not been run.
    pub(super) fn gemv_stream(
        &self,
        role: Role,
        matrix: &DeviceMatrix,
        items: Items,
    ) -> Option<(Kernel, [usize; 3])> {
        let (stage, chip) = (role.stage(), self.planner.chip);
        let is_whole = items.routing == Routing::None && items.expected == 1;
        if !(chip.hopper && is_whole) || self.tuned(stage, "stream", 0) == 0 {
            return None;
        }
        let warps = self.tuned(stage, "stream_warps", matrix.chunks.min(16));
        let warps = self.fixed_order(role, matrix).map_or(warps, |order| order.segments);
        let per_multiprocessor = self.tuned(stage, "stream_blocks", 1);
        let rounds = matrix.tiles().div_ceil(per_multiprocessor * chip.multiprocessors);
        // Half of shared memory is left for the next product, which fills its rings meanwhile.
        let ring_bytes = self.tuned(stage, "ring_kib", 64) << 10;
        let stage_bytes = warps * matrix.codec.chunk_bytes();
        let depth = (ring_bytes / stage_bytes).max(2);
        let resident = self.tuned(stage, "stream_resident", 2);
        let defines = [("WARPS", warps), ("DEPTH", depth), ("BLOCKS_PER_SM", resident)];
        let mut kernel = Kernel::new(File::GemvStream, 32 * warps, &defines);
        kernel.shared_bytes =
            items.columns * (matrix.chunks * CHUNK * 2 + 16) + depth * stage_bytes;
        let partials = 2 * warps * items.columns.div_ceil(2) * 128;
        let fits = kernel.shared_bytes + partials <= chip.shared_bytes;
        fits.then_some((kernel, [matrix.tiles().div_ceil(rounds), 1, 1]))
    }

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
        let defines = [
            ("ROW_WARPS", row_warps),
            ("INPUT_WARPS", input_warps),
            ("DEPTH", depth),
            (
                "BLOCKS_PER_SM",
                self.tuned(stage, "resident", (warps / (row_warps * input_warps)).clamp(1, 8)),
            ),
            ("EARLY", self.tuned(stage, "early", (small || role == Role::Down).into())),
            ("OWN_PREFETCH", self.tuned(stage, "own", (small && !follows_experts).into())),
        ];
        let mut kernel = Kernel::new(File::Gemv, 32 * row_warps * input_warps, &defines);
        kernel.shared_bytes = items.columns * (chunks * CHUNK * 2 + 16);
        (kernel, [matrix.tiles().div_ceil(row_warps), items.count, splits])
    }
}
