//! How many pages each pool gets, and how large they are.

use crate::{BackendOptions, CacheKind, HeadShape, ModelSpec, PAGE_TOKENS};

/// The sizes of the page pools. A pool that no layer uses has no pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolSizes {
    /// Pages for full-attention layers.
    pub full: usize,
    /// Pages for window layers.
    pub window: usize,
    /// Pages for recurrent layers.
    pub state: usize,
    /// Bytes in a number of a key or value. Recurrent states are always F32.
    pub value_bytes: usize,
}

/// Window pages for encoding recalled text, which holds them until all of it is done.
const TEXT_PAGES: usize = 1024 / PAGE_TOKENS;
/// A sequence holds two states, and one more for each token that it withholds. This many for each
/// sequence, plus the spare ones, let one sequence withhold many tokens or all withhold a few.
const SEQUENCE_STATES: usize = 16;
const SPARE_STATES: usize = 256;

impl PoolSizes {
    /// Bytes in one layer's part of a page, at `value_bytes` for each number of a key or value.
    pub fn layer_bytes(spec: &ModelSpec, kind: CacheKind, value_bytes: usize) -> usize {
        if let (Some(delta), CacheKind::State) = (spec.delta, kind) {
            return delta.state_values() * size_of::<f32>();
        }
        let HeadShape { kv_heads, head_dim } = spec.heads_of(kind);
        match (spec.student, kind) {
            (Some(student), CacheKind::State) => student.state_values(spec) * size_of::<f32>(),
            (Some(student), _) => student.factor_values(spec) * PAGE_TOKENS * value_bytes,
            (None, _) => 2 * kv_heads * head_dim * PAGE_TOKENS * value_bytes,
        }
    }

    /// Bytes in one page of a pool.
    pub fn page_bytes(spec: &ModelSpec, kind: CacheKind, value_bytes: usize) -> u64 {
        (spec.count_layers(kind) * Self::layer_bytes(spec, kind, value_bytes)) as u64
    }

    /// Splits `budget` bytes between the pools.
    ///
    /// The window pool gets twice what the running sequences can hold, the spare half serving the
    /// prefix cache. No pool takes over half of what is left while another is still to be served,
    /// unless one sequence's window needs it.
    /// The full pool is no larger than every sequence at its full context, twice over, could fill.
    pub fn plan(
        spec: &ModelSpec,
        options: &BackendOptions,
        budget: u64,
        value_bytes: usize,
    ) -> Self {
        let [full_bytes, window_bytes, state_bytes] =
            CacheKind::ALL.map(|kind| Self::page_bytes(spec, kind, value_bytes));
        let mut left = budget;
        let mut take = |page_bytes: u64, others: u64, least: usize, most: usize| {
            let needed = (least as u64 * page_bytes).min(left / 10 * 9);
            let share = if others == 0 { left } else { needed.max(left / 2) };
            let pages = share.checked_div(page_bytes).map_or(0, |fit| (fit as usize).min(most));
            left -= pages as u64 * page_bytes;
            pages
        };
        let sequences = options.max_sequences;
        let one_window = spec.window.div_ceil(PAGE_TOKENS) + 2;
        let held = sequences * one_window + options.max_step_tokens.div_ceil(PAGE_TOKENS);
        Self {
            window: take(window_bytes, full_bytes + state_bytes, one_window, 2 * held + TEXT_PAGES),
            state: take(state_bytes, full_bytes, 0, sequences * SEQUENCE_STATES + SPARE_STATES),
            full: take(full_bytes, 0, 0, 2 * sequences * spec.context_length.div_ceil(PAGE_TOKENS)),
            value_bytes,
        }
    }

    /// The pages of one pool.
    pub fn of(&self, kind: CacheKind) -> usize {
        [self.full, self.window, self.state][kind as usize]
    }

    /// Fails if a pool that the model needs cannot run even one token.
    pub fn check(&self, spec: &ModelSpec) -> Result<(), crate::BackendError> {
        let least = |kind| if kind == CacheKind::State { 2 } else { 1 };
        match spec.layers.iter().find(|&&kind| self.of(kind) < least(kind)) {
            Some(kind) => Err(crate::BackendError::Unsupported(format!(
                "the KV budget leaves no page to spare for this model's {kind:?} layers; raise kv.pool_mib"
            ))),
            None => Ok(()),
        }
    }
}
