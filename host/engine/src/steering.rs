//! Which directions were in force at each cache index of a sequence.
//!
//! A preempted sequence is recomputed under the same steering, and steered tokens stay out of the
//! prefix cache.

use std::sync::Arc;

use ws_core::Steering;

/// Changes that are remembered. A sequence with more is never recomputed, so its history can go.
const MAX_CHANGES: usize = 256;

#[derive(Clone, Default)]
pub(crate) struct SteeringLog {
    /// The sum of the directions that the controllers have set.
    pub current: Steering,
    /// Each holds from its cache index until the next one's.
    changes: Vec<(usize, Steering)>,
    first_steered: Option<usize>,
    forgotten: bool,
}

impl SteeringLog {
    /// Makes `current` hold from `cache_index` on, whatever held there before a rewind.
    pub fn set(&mut self, cache_index: usize) {
        self.changes.truncate(self.changes.partition_point(|change| change.0 < cache_index));
        self.first_steered = self.first_steered.filter(|&first| first < cache_index);
        if self.is_active() {
            self.first_steered.get_or_insert(cache_index);
        }
        if self.changes.len() == MAX_CHANGES {
            self.changes.clear();
            self.forgotten = true;
        }
        if self.first_steered.is_some() {
            self.changes.push((cache_index, self.current.clone()));
        }
    }

    /// Follows the insertion of `count` tokens in front of all that are steered.
    pub fn follow_insertion(&mut self, count: usize) {
        self.changes.iter_mut().for_each(|change| change.0 += count);
        self.first_steered = self.first_steered.map(|first| first + count);
    }

    /// Follows the eviction of `count` tokens. Only the tokens after them can be recomputed.
    pub fn context_shift(&mut self, count: usize) {
        self.changes.iter_mut().for_each(|change| change.0 = change.0.saturating_sub(count));
        self.first_steered = self.first_steered.map(|first| first.saturating_sub(count));
    }

    pub fn is_active(&self) -> bool {
        self.current.iter().any(Option::is_some)
    }

    pub fn can_replay(&self) -> bool {
        !self.forgotten
    }

    /// How many tokens from the start were never steered.
    pub fn cacheable_len(&self) -> usize {
        self.first_steered.unwrap_or(usize::MAX)
    }

    /// The steering of a chunk that starts at `cache_index`.
    pub fn span(&self, cache_index: usize) -> Span<'_> {
        let index =
            self.changes.partition_point(|change| change.0 <= cache_index).saturating_sub(1);
        let end = self.changes.get(index + 1).map_or(usize::MAX, |next| next.0);
        match self.changes.get(index) {
            Some((start, directions)) => Span { directions, start: cache_index.max(*start), end },
            None => Span { directions: &[], start: cache_index, end },
        }
    }
}

/// Directions, and the cache indexes that they hold for. A chunk must not run past `end`.
pub(crate) struct Span<'a> {
    pub directions: &'a [Option<Arc<[f32]>>],
    pub start: usize,
    pub end: usize,
}
