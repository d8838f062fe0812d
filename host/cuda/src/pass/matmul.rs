//! Launches of the matrix products, and the choice of their block shapes.

use super::{Pass, Planner, pair};
use crate::driver::Address;
use crate::model::DeviceMatrix;
use crate::pack::{CHUNK, Codec};
use crate::source::{File, Kernel, output_stride};

/// The most blocks that share one tile's inputs.
pub const MAX_INPUT_SPLITS: usize = 4;

/// What a product is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Qkv {
        layer: usize,
        first_row: usize,
    },
    /// A student's input projections, stored as F32 rows.
    Mixer,
    Output,
    Router,
    GateUp,
    Down,
    Head,
    Workspace(Product),
}

/// A product with some columns for each of a step's outputs, stored as F32 rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Product {
    pub stage: &'static str,
    pub input: Address,
    pub output: Address,
    pub stride: usize,
    pub per_output: usize,
    /// Matrices, each with its own columns.
    pub groups: usize,
}

impl Role {
    fn stage(self) -> &'static str {
        match self {
            Self::Qkv { .. } => "qkv",
            Self::Mixer => "mixer",
            Self::Output => "output",
            Self::Router => "router",
            Self::GateUp => "gate_up",
            Self::Down => "down",
            Self::Head => "head",
            Self::Workspace(product) => product.stage,
        }
    }
}

/// The numbers are those of `matmul.cuh`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Routing {
    None = 0,
    Listed = 1,
    Single = 2,
    Groups = 3,
}

/// How a product's columns are shared out among blocks.
#[derive(Clone, Copy)]
struct Items {
    routing: Routing,
    /// The most in one item.
    columns: usize,
    /// A bound on the items.
    count: usize,
    /// About how many items there are at most in this class of sizes. Block shapes follow this
    /// instead of `count`, so that a class needs one kernel.
    expected: usize,
}

impl Pass<'_> {
    /// Sorts the tokens by expert, if the experts' products will need that.
    pub(super) fn route(&mut self) {
        let items = self.items(Role::GateUp);
        if items.routing != Routing::Listed {
            return;
        }
        let (buffers, tokens) = (&self.planner.buffers, self.shape.tokens);
        let lists = [buffers.choices, buffers.assignments, buffers.items, buffers.finished];
        let args = [
            &[self.layout.tokens, buffers.router_logits],
            &lists[..],
            &[pair(tokens, items.count)],
        ];
        let kernel = Kernel::new(File::Route, 1024, &[("ITEM_COLUMNS", items.columns)]);
        self.push("route", kernel, [tokens.div_ceil(32), 1, 1], args.concat());
    }

    /// A product's columns, and the most that it has in this power-of-two size class.
    fn columns(&self, role: Role) -> (usize, usize) {
        let (count, each) = match role {
            Role::Head => (self.shape.outputs, 1),
            Role::Workspace(product) => (self.shape.outputs, product.per_output),
            _ => (self.shape.tokens, 1),
        };
        (count * each, (count.next_power_of_two() * each).next_power_of_two())
    }

    fn items(&self, role: Role) -> Items {
        let Planner { info, chip, model, .. } = self.planner;
        let (spec, (tokens, class)) = (&info.spec, self.columns(role));
        // The GEMV kernel keeps whole columns in shared memory.
        let widest =
            spec.hidden_size.max(spec.intermediate_size).max(spec.heads * spec.head_dim).max(1024);
        let gemv_max = (chip.shared_bytes * 3 / 4 / (2 * widest + 256)).clamp(1, 8);

        if !matches!(role, Role::GateUp | Role::Down) || model.layers[0].router.is_none() {
            // A small matrix costs little to read again for each few columns.
            let small = matches!(role, Role::Router | Role::Workspace(_));
            let limit = if small && role.stage() != "project" { 32 * gemv_max } else { gemv_max };
            let columns = if class <= limit { class.min(gemv_max) } else { class.clamp(16, 128) };
            let columns = self.tuned(role.stage(), "columns", columns);
            let (routing, groups) = match role {
                Role::Workspace(Product { groups: groups @ 2.., .. }) => (Routing::Groups, groups),
                _ => (Routing::None, 1),
            };
            return Items {
                routing,
                columns,
                count: groups * tokens.div_ceil(columns),
                expected: groups * class.div_ceil(columns),
            };
        }
        if tokens == 1 {
            return Items {
                routing: Routing::Single,
                columns: 1,
                count: spec.active_experts,
                expected: spec.active_experts,
            };
        }
        // With room for twice an expert's mean load, most experts' weights are read only once.
        let room = (2 * class * spec.active_experts).div_ceil(spec.experts).next_power_of_two();
        let columns = if room <= 2 && gemv_max >= 2 {
            4.min(gemv_max).min(class)
        } else {
            room.clamp(16, 128)
        };
        let columns = self.tuned("experts", "expert_columns", columns);
        let bound = |tokens: usize| {
            let assignments = tokens * spec.active_experts;
            assignments.min((assignments + spec.experts * (columns - 1)) / columns)
        };
        Items { routing: Routing::Listed, columns, count: bound(tokens), expected: bound(class) }
    }

    /// Plans a product, and returns how many partial outputs it leaves for each token.
    pub(super) fn matmul(&mut self, role: Role, matrix: &DeviceMatrix) -> usize {
        let Planner { info, buffers, .. } = self.planner;
        let spec = &info.spec;
        let (input, output, epilogue, stride) = match role {
            Role::Qkv { .. } => (buffers.normed, buffers.queries, 1, 0),
            Role::Mixer => (buffers.normed, buffers.mixed, 0, output_stride(matrix.rows)),
            Role::Output => (buffers.attended, buffers.parts, 0, spec.hidden_size),
            Role::Router => (buffers.normed, buffers.router_logits, 0, output_stride(spec.experts)),
            Role::GateUp => (
                buffers.normed,
                buffers.activations,
                2,
                spec.intermediate_size.next_multiple_of(CHUNK),
            ),
            Role::Down => (buffers.activations, buffers.parts, 0, spec.hidden_size),
            Role::Head => (buffers.normed, self.logits, 0, output_stride(spec.vocab_size)),
            Role::Workspace(product) => (product.input, product.output, 0, product.stride),
        };
        let (cache, windowed, first_row) = match role {
            Role::Qkv { layer, first_row } => {
                (self.planner.cache(layer).pages, self.planner.window(layer).0, first_row)
            }
            _ => (0, false, 0),
        };
        let items = self.items(role);
        let (mut kernel, grid) = if items.columns <= 8 {
            self.gemv(role, matrix, items)
        } else {
            self.gemm(role, matrix, items)
        };
        kernel.defines.extend([
            ("CODEC", matrix.codec as usize),
            ("TILES", matrix.tiles()),
            ("CHUNKS", matrix.chunks),
            ("PAIRS", matrix.rows.div_ceil(2)),
            ("FIRST_PAIR", first_row / 2),
            ("ROUTING", items.routing as usize),
            ("EPILOGUE", epilogue),
            ("OUTPUT_STRIDE", stride),
            ("COLUMNS", items.columns),
            ("SPLITS", grid[2]),
        ]);
        let tokens = self.columns(role).0;
        let operands = [matrix.weights, matrix.row_info, input, output];
        let routes = [buffers.items, buffers.assignments, buffers.router_logits];
        let attention =
            [self.layout.tokens, buffers.rotations, cache, pair(tokens, windowed.into())];
        let args = [&operands[..], &routes, &attention, &[self.planner.clamps]].concat();
        self.push(role.stage(), kernel, grid, args);
        if items.routing == Routing::None { grid[2] } else { spec.active_experts }
    }

    fn gemv(&self, role: Role, matrix: &DeviceMatrix, items: Items) -> (Kernel, [usize; 3]) {
        let stage = role.stage();
        let (tiles, chunk_bytes, multiprocessors) =
            (matrix.tiles(), matrix.codec.chunk_bytes(), self.planner.chip.multiprocessors);
        // A small matrix is loaded whole before its input is ready; a large one is streamed.
        let small = tiles * items.expected <= 3 * multiprocessors;
        // Shorter pieces fill the multiprocessors more evenly, and copy less of each column.
        let halved = role == Role::Output
            && 2 * tiles * items.expected <= 3 * multiprocessors
            && matrix.chunks.is_multiple_of(2)
            && (items.columns > 1 || matrix.codec != Codec::F16);
        let splits = if halved { 2 } else { 1 };
        let chunks = matrix.chunks / splits;
        // Small blocks would start while the fused MoE kernel is still running, and their early
        // loads or prefetches would slow it down.
        let follows_experts = self.planner.chip.hopper
            && matches!(role, Role::Qkv { .. })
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
        let row_warps = self.tuned(stage, "row_warps", row_warps);
        let rounds = chunks.div_ceil(input_warps);
        let depth = self
            .tuned(
                stage,
                "depth",
                (in_flight_bytes / chunk_bytes).clamp(2, if small { 9 } else { 6 }),
            )
            .min(rounds);
        // What is in flight is held in registers, which bounds the warps that fit.
        let warps = match depth * chunk_bytes {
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

    fn gemm(&self, role: Role, matrix: &DeviceMatrix, items: Items) -> (Kernel, [usize; 3]) {
        let (stage, chip) = (role.stage(), self.planner.chip);
        let blocks = |warps: usize| matrix.tiles().div_ceil(warps) * items.expected;
        let stage_bytes =
            |warps: usize| items.columns * CHUNK * 2 + warps * matrix.codec.chunk_bytes();
        // Tall blocks read each column less often, but need to be numerous enough to fill the chip.
        let tall = items.columns >= 64
            && blocks(8) >= 2 * chip.multiprocessors
            && 3 * stage_bytes(8) + 2048 <= chip.shared_bytes;
        let warps = self.tuned(stage, "warps", if tall { 8 } else { 4 });
        let splits = match (role, items.routing) {
            (Role::Output | Role::Down, Routing::None) => self.tuned(
                stage,
                "splits",
                (chip.multiprocessors / blocks(warps))
                    .clamp(1, MAX_INPUT_SPLITS)
                    .min(matrix.chunks),
            ),
            _ => 1,
        };
        let resident = match chip.hopper {
            true => (blocks(warps) * splits)
                .div_ceil(chip.multiprocessors)
                .min(if items.columns >= 64 { 16 } else { 24 } / warps),
            false => 1,
        };
        let resident = self.tuned(
            stage,
            "resident",
            resident.min(chip.shared_bytes / (3 * stage_bytes(warps) + 2048)).max(1),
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
        let shares = self.tuned(stage, "shares", shares.min(room).max(1));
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
