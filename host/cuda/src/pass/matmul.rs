//! Launches of the matrix products.

use super::experts::expert_segments;
use super::{Pass, Planner, pair};
use crate::driver::Address;
use crate::model::DeviceMatrix;
use crate::pack::CHUNK;
use crate::sizes::{attended_width, expert_width, mixed_floats, side_width};
use crate::source::{File, Kernel, output_stride};

/// The most blocks that share one tile's inputs.
pub const MAX_INPUT_SPLITS: usize = 4;

/// What a product is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Some of a mixer's input projections.
    Inputs {
        layer: usize,
        first_row: usize,
    },
    Output,
    Router,
    GateUp,
    Down,
    /// The gate and up projections of a dense block beside the experts.
    SideGateUp,
    /// Any other product with a column for each token, stored as F32 rows.
    Stored {
        stage: &'static str,
        input: Address,
        output: Address,
        stride: usize,
    },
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
    pub(super) fn stage(self) -> &'static str {
        match self {
            Self::Inputs { .. } => "qkv",
            Self::SideGateUp => "side_gate_up",
            Self::Stored { stage, .. } => stage,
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
pub(super) enum Routing {
    None = 0,
    Listed = 1,
    Single = 2,
    Groups = 3,
}

#[derive(Clone, Copy)]
enum Epilogue {
    Store = 0,
    Qkv = 1,
    Glu = 2,
    Capped = 3,
}

/// What a product reads, and how it writes.
pub(super) struct Operands {
    pub input: Address,
    output: Address,
    epilogue: Epilogue,
    stride: usize,
}

/// How a product's columns are shared out among blocks.
#[derive(Clone, Copy)]
pub(super) struct Items {
    pub routing: Routing,
    /// The most in one item.
    pub columns: usize,
    /// A bound on the items.
    pub count: usize,
    /// About how many items there are at most in this class of sizes. Block shapes follow this
    /// instead of `count`, so that a class needs one kernel.
    pub expected: usize,
}

/// A row's chunks are summed in `segments`, those in `groups` of as many each, and then the groups.
#[derive(Clone, Copy)]
pub(super) struct Order {
    pub segments: usize,
    pub groups: usize,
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
        let Planner { info, chip, .. } = self.planner;
        let (spec, (tokens, class)) = (&info.spec, self.columns(role));
        // The GEMV kernel keeps whole columns in shared memory.
        let widths = [attended_width(spec), expert_width(spec), side_width(spec), 1024];
        let widest = widths.into_iter().fold(spec.hidden_size, usize::max);
        let gemv_max = (chip.shared_bytes * 3 / 4 / (2 * widest + 256)).clamp(1, 8);
        // A deterministic GEMM holds two sets of sums.
        let gemm_max = if self.is_deterministic() { 64 } else { 128 };

        if !self.is_routed(role) {
            let limit = match role {
                // A small matrix costs little to read again for each few columns.
                Role::Router | Role::Workspace(Product { stage: "slots_product", .. }) => {
                    32 * gemv_max
                }
                // The GEMV's blocks would each copy the columns for too few of a wide matrix's rows.
                Role::GateUp if chip.hopper && spec.intermediate_size >= 8192 => 1,
                _ => gemv_max,
            };
            let columns =
                if class <= limit { class.min(gemv_max) } else { class.clamp(16, gemm_max) };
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
            room.clamp(16, gemm_max)
        };
        let columns = self.tuned("experts", "expert_columns", columns);
        let bound = |tokens: usize| {
            let assignments = tokens * spec.active_experts;
            assignments.min((assignments + spec.experts * (columns - 1)) / columns)
        };
        Items { routing: Routing::Listed, columns, count: bound(tokens), expected: bound(class) }
    }

    pub(super) fn operands(&self, role: Role, matrix: &DeviceMatrix) -> Operands {
        let Planner { info, buffers, .. } = self.planner;
        let (spec, normed) = (&info.spec, buffers.normed);
        let stored =
            |input, output, stride| Operands { input, output, epilogue: Epilogue::Store, stride };
        let gated = |output| Operands {
            epilogue: Epilogue::Glu,
            ..stored(normed, output, (matrix.rows / 2).next_multiple_of(CHUNK))
        };
        match role {
            Role::Inputs { first_row, .. } if mixed_floats(spec) > 0 => {
                stored(normed, buffers.mixed + (first_row * 4) as u64, mixed_floats(spec))
            }
            Role::Inputs { .. } => {
                Operands { epilogue: Epilogue::Qkv, ..stored(normed, buffers.queries, 0) }
            }
            Role::Output => stored(buffers.attended, buffers.parts, spec.hidden_size),
            Role::Router => stored(normed, buffers.router_logits, output_stride(spec.experts)),
            Role::GateUp => gated(buffers.activations),
            Role::SideGateUp => gated(buffers.side_activations),
            Role::Down => stored(buffers.activations, buffers.parts, spec.hidden_size),
            Role::Head => Operands {
                epilogue: spec.logit_cap.map_or(Epilogue::Store, |_| Epilogue::Capped),
                ..stored(normed, self.logits, output_stride(spec.vocab_size))
            },
            Role::Stored { input, output, stride, .. }
            | Role::Workspace(Product { input, output, stride, .. }) => {
                stored(input, output, stride)
            }
        }
    }

    /// Plans a product, and returns how many partial outputs it leaves for each token.
    pub(super) fn matmul(&mut self, role: Role, matrix: &DeviceMatrix) -> usize {
        self.matmul_adding(role, matrix, None)
    }

    /// The same, with the address and stride of what LoRAs add.
    pub(super) fn matmul_adding(
        &mut self,
        role: Role,
        matrix: &DeviceMatrix,
        addend: Option<[u64; 2]>,
    ) -> usize {
        let Planner { info, buffers, .. } = self.planner;
        let (spec, Operands { input, output, epilogue, stride }) =
            (&info.spec, self.operands(role, matrix));
        let (cache, windowed, first_row) = match role {
            Role::Inputs { layer, first_row } => {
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
        let order = self.fixed_order(role, matrix);
        kernel.defines.extend([
            ("CODEC", matrix.codec as usize),
            ("TILES", matrix.tiles()),
            ("CHUNKS", matrix.chunks),
            ("PAIRS", matrix.rows.div_ceil(2)),
            ("FIRST_PAIR", first_row / 2),
            ("ROUTING", items.routing as usize),
            ("EPILOGUE", epilogue as usize),
            ("OUTPUT_STRIDE", stride),
            ("COLUMNS", items.columns),
            ("SPLITS", grid[2]),
            ("SEGMENTS", order.map_or(1, |order| order.segments)),
            ("GROUPS", order.map_or(1, |order| order.groups)),
            ("ADDS", addend.is_some().into()),
        ]);
        let tokens = self.columns(role).0;
        let operands = [matrix.weights, matrix.row_info, input, output];
        let routes = [buffers.items, buffers.assignments, buffers.router_logits];
        let rotations = buffers.rotations[usize::from(windowed)];
        let attention = [self.layout.tokens, rotations, cache, pair(tokens, windowed.into())];
        let clamps = [self.planner.clamps];
        let args =
            [&operands[..], &routes, &attention, &clamps, &addend.unwrap_or_default()].concat();
        self.push(role.stage(), kernel, grid, args);
        if items.routing == Routing::None { grid[2] } else { spec.active_experts }
    }

    /// How a deterministic step sums a product's rows, whichever kernel it runs.
    pub(super) fn fixed_order(&self, role: Role, matrix: &DeviceMatrix) -> Option<Order> {
        let (spec, is_routed) = (&self.planner.info.spec, self.is_routed(role));
        // These have too few tiles to fill the chip, unless two sets of warps share each.
        let is_short = matches!(role, Role::Inputs { .. } | Role::Output | Role::Down);
        let groups = if is_short && !is_routed && matrix.chunks > 1 { 2 } else { 1 };
        let segments = match is_routed {
            true => expert_segments(spec),
            false => matrix.chunks.min(8) / groups * groups,
        };
        self.is_deterministic().then_some(Order { segments, groups })
    }

    pub(super) fn is_routed(&self, role: Role) -> bool {
        matches!(role, Role::GateUp | Role::Down) && self.planner.model.layers[0].router.is_some()
    }
}
