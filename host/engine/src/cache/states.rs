//! The states of a student's recurrent layers.
//!
//! A state cannot be cut back as KV can. So each row writes a new page, and a sequence keeps the
//! state at every place that a rewind may return to. One that ends a whole page of tokens also
//! serves the prefix cache.

use ws_core::{PAGE_TOKENS, PageId, StatePages};

use super::{KvCache, PageTable};

/// The state after `place` tokens.
#[derive(Clone, Copy)]
pub(super) struct State {
    pub place: usize,
    pub page: PageId,
}

impl PageTable {
    /// For the row that [`KvCache::extend_states`] last made room for.
    pub fn state_pages(&self) -> Option<StatePages> {
        let (to, earlier) = self.states.split_last()?;
        Some(StatePages { from: earlier.last().map(|state| state.page), to: to.page })
    }
}

impl KvCache {
    /// Where a row from `written` must end so that the states that are worth keeping exist, given
    /// the first place that a rewind can return to.
    pub fn state_stop(&self, written: usize, rewindable: usize) -> Option<usize> {
        self.state.as_ref()?;
        let last_page = rewindable / PAGE_TOKENS * PAGE_TOKENS;
        let shared = self.share_prefixes && last_page > written;
        Some(if shared { last_page } else { rewindable.max(written + 1) })
    }

    /// Takes a page for the state after a row from `written` to `end`; false if there is none.
    pub fn extend_states(&mut self, table: &mut PageTable, written: usize, end: usize) -> bool {
        let Some(pool) = &mut self.state else { return true };
        let undone = table.states.extract_if(.., |state| state.place > written);
        undone.for_each(|state| pool.release(state.page));
        pool.allocate().map(|page| table.states.push(State { place: end, page })).is_some()
    }

    /// Offers other requests the states within the first `length` tokens, whose keys are known.
    pub(super) fn publish_states(&mut self, table: &PageTable, length: usize) {
        let Some(pool) = &mut self.state else { return };
        for state in table.states.iter().take_while(|state| state.place <= length) {
            if state.place.is_multiple_of(PAGE_TOKENS) {
                pool.publish(state.page, table.chain[state.place / PAGE_TOKENS]);
            }
        }
    }

    /// Gives back the states before `place`.
    pub(super) fn release_states(&mut self, table: &mut PageTable, place: usize) {
        let Some(pool) = &mut self.state else { return };
        let passed = table.states.extract_if(.., |state| state.place < place);
        passed.for_each(|state| pool.release(state.page));
    }
}
