//! Block shapes for products of more than 8 columns.

use super::Pass;
use super::matmul::{Items, MAX_INPUT_SPLITS, Role, Routing};
use crate::model::DeviceMatrix;
use crate::pack::CHUNK;
use crate::source::{File, Kernel};

impl Pass<'_> {
    pub(super) fn gemm(
        &self,
        role: Role,
        matrix: &DeviceMatrix,
        items: Items,
    ) -> (Kernel, [usize; 3]) {
        let (stage, chip) = (role.stage(), self.planner.chip);
        let fixed_shares = self.fixed_order(role, matrix).map(|order| order.groups);
        let least_shares = fixed_shares.unwrap_or(1);
        let blocks = |warps: usize| matrix.tiles().div_ceil(warps) * items.expected;
        let stage_bytes =
            |warps: usize| items.columns * CHUNK * 2 + warps * matrix.codec.chunk_bytes();
        // Tall blocks read each column less often, but need to be numerous enough to fill the chip.
        let tall = items.columns >= 64
            && least_shares == 1
            && blocks(8) >= 2 * chip.multiprocessors
            && 3 * stage_bytes(8) + 2048 <= chip.shared_bytes;
        let warps = self.tuned(stage, "warps", if tall { 8 } else { 4 });
        let splits = match (role, items.routing) {
            (Role::Output | Role::Down, Routing::None) if fixed_shares.is_none() => self.tuned(
                stage,
                "splits",
                (chip.multiprocessors / blocks(warps))
                    .clamp(1, MAX_INPUT_SPLITS)
                    .min(matrix.chunks),
            ),
            _ => 1,
        };
        let sums = items.columns * if fixed_shares.is_some() { 2 } else { 1 };
        let most_warps = if sums >= 64 { 16 } else { 24 };
        let resident = match chip.hopper {
            true => (blocks(warps) * splits)
                .div_ceil(chip.multiprocessors)
                .min(most_warps / warps / least_shares),
            false => 1,
        };
        let resident = self.tuned(
            stage,
            "resident",
            resident.min(chip.shared_bytes / least_shares / (3 * stage_bytes(warps) + 2048)).max(1),
        );
        // A block that has a multiprocessor to itself is bound by latency, so it takes several runs
        // of inputs at once.
        let alone =
            blocks(warps) * splits <= chip.multiprocessors && items.routing == Routing::None;
        let shares = match (alone, items.columns) {
            (false, _) => 1,
            (true, ..=32) => 3,
            (true, _) => 2,
        };
        let room = chip.shared_bytes / resident / (3 * stage_bytes(warps) + 2048);
        let shares = fixed_shares.unwrap_or(self.tuned(stage, "shares", shares.min(room).max(1)));
        let fit = (chip.shared_bytes / resident / shares - 2048) / stage_bytes(warps);
        let stages =
            self.tuned(stage, "stages", if resident == 1 { 16 } else { 10 }).min(fit).max(3);
        let defines =
            [("WARPS", warps), ("SHARES", shares), ("STAGES", stages), ("BLOCKS_PER_SM", resident)];
        let mut kernel = Kernel::new(File::Gemm, 32 * warps * shares, &defines);
        kernel.shared_bytes = shares * (stages * stage_bytes(warps)).next_multiple_of(1024) + 1024;
        let row_blocks = matrix.tiles().div_ceil(warps);
        match items.routing {
            Routing::None => (kernel, [items.count, row_blocks, splits]),
            _ => (kernel, [row_blocks, items.count, splits]),
        }
    }
}
