//! What more rows cost a step, and so how many guesses are worth verifying.
//!
//! The model is fixed, not timed, so the same requests always make the same steps.

use ws_core::{BackendInfo, CacheKind};

/// The share of a lone token's time that goes on its experts' weights.
const EXPERT_SHARE: f32 = 0.4;
/// A row's own arithmetic, as a share of that time.
const GPU_ROW: f32 = 0.02;
const CPU_ROW: f32 = 0.25;
/// A GPU's step is bound by latency, not by weights, below this many parameters.
const GPU_MIN_PARAMETERS: f32 = 2e9;

/// A step as it is planned so far.
#[derive(Clone, Copy)]
pub(crate) struct StepLoad {
    pub rows: usize,
    /// How many of them are expected to be used.
    pub useful: f32,
    /// How many more it has room for.
    pub room: usize,
}

/// Times, in steps of one shallow token.
pub(crate) struct StepCost {
    is_gpu: bool,
    /// The chance that a token picks a given expert.
    density: f32,
    /// What a row pays for each token that it attends to.
    attention: f32,
}

impl StepCost {
    pub fn new(info: &BackendInfo) -> Self {
        let (spec, is_gpu) = (&info.spec, info.gpu.is_some());
        let attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim;
        let layer = attention + 3 * spec.active_experts * spec.intermediate_size;
        let parameters = ((spec.layers.len() * layer + spec.vocab_size) * spec.hidden_size) as f32;
        let kv_bytes = 4 * spec.count_layers(CacheKind::Full) * spec.kv_heads * spec.head_dim;
        Self {
            is_gpu,
            density: spec.active_experts as f32 / spec.experts as f32,
            attention: kv_bytes as f32
                / if is_gpu { parameters.max(GPU_MIN_PARAMETERS) } else { parameters },
        }
    }

    fn of(&self, rows: usize, depth: usize) -> f32 {
        let experts = (1.0 - (1.0 - self.density).powi(rows as i32)) / self.density;
        // A GPU's graphs come in a few sizes.
        let own = match self.is_gpu {
            true => GPU_ROW * rows.next_power_of_two().min(rows.next_multiple_of(16)) as f32,
            false => CPU_ROW * rows as f32,
        };
        1.0 + EXPERT_SHARE * (experts - 1.0) + own + (rows * depth) as f32 * self.attention
    }

    /// Adds the guesses that give the step the most useful rows for its time, and returns how many.
    /// Each comes with its chance of being used if the one before it is.
    pub fn admit(
        &self,
        load: &mut StepLoad,
        depth: usize,
        chances: impl Iterator<Item = f32>,
    ) -> usize {
        let rate = |load: &StepLoad| load.useful / self.of(load.rows, depth);
        let (before, mut longer, mut reached) = (load.rows, *load, 1.0);
        for chance in chances.take(load.room) {
            reached *= chance;
            let StepLoad { rows, useful, room } = longer;
            longer = StepLoad { rows: rows + 1, useful: useful + reached, room: room - 1 };
            if rate(&longer) > rate(load) {
                *load = longer;
            }
        }
        load.rows - before
    }
}
