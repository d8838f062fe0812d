//! Which directions were in force at each place of a sequence.
//!
//! A preempted sequence is recomputed under the same steering, and steered places stay out of the
//! prefix cache.

use std::sync::Arc;

use ws_core::Steering;

/// Changes that are remembered. A sequence with more is never recomputed, so its history can go.
const MAX_CHANGES: usize = 256;

#[derive(Default)]
pub(crate) struct SteeringLog {
    /// Each holds from its place until the next one's.
    changes: Vec<(usize, Steering)>,
    first_steered: Option<usize>,
    forgotten: bool,
}

impl SteeringLog {
    /// Makes `steering` hold from `place` on, whatever held there before a rewind.
    pub fn set(&mut self, place: usize, steering: &Steering) {
        self.changes.truncate(self.changes.partition_point(|change| change.0 < place));
        self.first_steered = self.first_steered.filter(|&first| first < place);
        if steering.iter().any(Option::is_some) {
            self.first_steered.get_or_insert(place);
        }
        if self.changes.len() == MAX_CHANGES {
            self.changes.clear();
            self.forgotten = true;
        }
        if self.first_steered.is_some() {
            self.changes.push((place, steering.clone()));
        }
    }

    /// Follows the eviction of `count` places. Only places after them can be run again.
    pub fn slide(&mut self, count: usize) {
        self.changes.iter_mut().for_each(|change| change.0 = change.0.saturating_sub(count));
        self.first_steered = self.first_steered.map(|first| first.saturating_sub(count));
    }

    pub fn can_replay(&self) -> bool {
        !self.forgotten
    }

    /// How many places from the start no hook has touched.
    pub fn untouched(&self) -> usize {
        self.first_steered.unwrap_or(usize::MAX)
    }

    /// The steering of a row that starts at `place`.
    pub fn span(&self, place: usize) -> Span<'_> {
        let index = self.changes.partition_point(|change| change.0 <= place).saturating_sub(1);
        let end = self.changes.get(index + 1).map_or(usize::MAX, |next| next.0);
        match self.changes.get(index) {
            Some((start, directions)) => Span { directions, start: place.max(*start), end },
            None => Span { directions: &[], start: place, end },
        }
    }
}

/// Directions, and the places that they hold for. A row must not run past `end`.
pub(crate) struct Span<'a> {
    pub directions: &'a [Option<Arc<[f32]>>],
    pub start: usize,
    pub end: usize,
}
