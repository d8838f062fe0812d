//! The states of recurrent layers.
//!
//! A state cannot be truncated as KV can. So each step writes a new page, and a sequence keeps the
//! state at every cache index that a rewind may return to. One that ends a whole page of tokens
//! also serves the prefix cache.

use std::ops::Range;

use ws_core::{PAGE_TOKENS, PageId, StatePages};

use super::{KvCache, PageTable};

/// The state after `cache_index` tokens.
#[derive(Clone, Copy)]
pub(super) struct State {
    pub cache_index: usize,
    pub page: PageId,
}

impl PageTable {
    /// For the chunk that [`KvCache::extend_states`] last made room for.
    pub fn state_pages(&self) -> Option<StatePages> {
        let (to, earlier) = self.states.split_last()?;
        Some(StatePages { from: earlier.last().map(|state| state.page), to: to.page })
    }
}

impl KvCache {
    /// Where a chunk that starts at `computed` must end, so that the states for the prefix cache
    /// and for rewinds get saved. `branch` is where a later prompt is expected to part from this
    /// one, and `rewindable` is the first cache index that a rewind can return to.
    pub fn state_stop(
        &self,
        computed: usize,
        branch: Option<usize>,
        rewindable: usize,
    ) -> Option<usize> {
        self.state.as_ref()?;
        let pages =
            branch.into_iter().chain([rewindable]).map(|index| index / PAGE_TOKENS * PAGE_TOKENS);
        let shared = pages.filter(|&page| self.share_prefixes && page > computed).min();
        Some(shared.unwrap_or(rewindable.max(computed + 1)))
    }

    /// Takes a page for the state after a chunk from `computed` to `end`; false if there is none.
    pub fn extend_states(&mut self, table: &mut PageTable, computed: usize, end: usize) -> bool {
        let Some(pool) = &mut self.state else { return true };
        let undone = table.states.extract_if(.., |state| state.cache_index > computed);
        undone.for_each(|state| pool.release(state.page));
        pool.allocate().map(|page| table.states.push(State { cache_index: end, page })).is_some()
    }

    /// The same for a chunk of a text that is encoded after `computed` tokens. The state at
    /// `computed` stays, and the sequence's next chunk goes on from it.
    pub fn extend_text_states(
        &mut self,
        table: &mut PageTable,
        computed: usize,
        chunk: Range<usize>,
    ) -> bool {
        let Some(pool) = &mut self.state else { return true };
        let start = computed + chunk.start;
        let passed =
            table.states.extract_if(.., |state| (computed + 1..start).contains(&state.cache_index));
        passed.for_each(|state| pool.release(state.page));
        self.extend_states(table, start, computed + chunk.end)
    }

    /// Offers other requests the states within the first `length` tokens, whose keys are known.
    pub(super) fn publish_states(&mut self, table: &PageTable, length: usize) {
        let Some(pool) = &mut self.state else { return };
        for state in table.states.iter().take_while(|state| state.cache_index <= length) {
            if state.cache_index.is_multiple_of(PAGE_TOKENS) {
                pool.publish(state.page, table.chain[state.cache_index / PAGE_TOKENS]);
            }
        }
    }

    /// Gives back the states before `cache_index`.
    pub(super) fn release_states(&mut self, table: &mut PageTable, cache_index: usize) {
        let Some(pool) = &mut self.state else { return };
        let passed = table.states.extract_if(.., |state| state.cache_index < cache_index);
        passed.for_each(|state| pool.release(state.page));
    }
}
