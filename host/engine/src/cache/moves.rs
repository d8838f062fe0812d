//! The cache's operations that have the backend move pages: for virtual KV, context shifts and
//! spilling.

use ws_core::{CacheKind, PAGE_TOKENS, PageId, PoolSizes};

use super::{KvCache, PageTable, Pool, Spilled};
use crate::Error;

/// A sequence's pages while it is off the device. The ids in its tables then mean nothing.
pub(crate) struct Swap([Vec<Spilled>; 3]);

impl KvCache {
    /// Takes all of `count` full-attention pages, or none.
    pub fn allocate_virtual(&mut self, count: usize) -> Option<Vec<PageId>> {
        let pool = self.full.as_mut().filter(|pool| pool.available() >= count)?;
        (0..count).map(|_| pool.allocate()).collect()
    }

    pub fn release_virtual(&mut self, page: PageId) {
        self.full.iter_mut().for_each(|pool| pool.release(page));
    }

    pub fn move_pages(
        &self,
        kind: CacheKind,
        moves: &[(PageId, PageId)],
        shift: i64,
    ) -> Result<(), Error> {
        if !moves.is_empty() {
            self.device.backend().move_pages(kind, moves, shift as i32)?;
        }
        Ok(())
    }

    pub fn rotate_virtual(&self, pages: &[PageId], shift: i64) -> Result<(), Error> {
        let moves: Vec<_> = pages.iter().filter(|_| shift != 0).map(|&page| (page, page)).collect();
        self.move_pages(CacheKind::Full, &moves, shift)
    }

    /// Removes `count` tokens from cache index `first` on, and rotates the later keys back by as
    /// many positions. The range must be whole pages that no attention window covers. Shared pages
    /// are copied first; returns false, with nothing done, if there are no pages for the copies.
    pub fn evict(
        &mut self,
        table: &mut PageTable,
        first: usize,
        count: usize,
        computed: usize,
    ) -> Result<bool, Error> {
        let gone = first / PAGE_TOKENS..(first + count) / PAGE_TOKENS;
        let end = computed.div_ceil(PAGE_TOKENS);
        let mut lists = [
            (&mut self.full, &mut table.full, gone.start),
            (&mut self.window, &mut table.window, table.window_start),
        ];
        let fits = lists.iter().all(|(pool, pages, held)| {
            pool.as_ref().is_none_or(|pool| {
                pages[gone.end.max(*held)..end].iter().filter(|&&page| pool.is_shared(page)).count()
                    <= pool.available()
            })
        });
        if !fits {
            return Ok(false);
        }
        let mut moves = [Vec::new(), Vec::new()];
        for ((pool, pages, held), moves) in lists.iter_mut().zip(&mut moves) {
            let Some(pool) = pool else { continue };
            for page in &mut pages[gone.end.max(*held)..end] {
                let source = *page;
                *page = pool.make_private(source).unwrap_or(source);
                moves.push((source, *page));
            }
            pages.drain(gone.clone()).skip(*held - gone.start).for_each(|page| pool.release(page));
        }
        table.window_start = table.window_start.saturating_sub(gone.len());
        table.states.iter_mut().for_each(|state| state.cache_index -= count);
        CacheKind::ALL
            .into_iter()
            .zip(moves)
            .try_for_each(|(kind, moves)| self.move_pages(kind, &moves, -(count as i64)))?;
        Ok(true)
    }

    pub(super) fn pools_mut(&mut self) -> impl Iterator<Item = &mut Option<Pool>> {
        [&mut self.full, &mut self.window, &mut self.state].into_iter()
    }

    /// Bytes in some pages of a pool.
    pub fn bytes(&self, kind: CacheKind, pages: usize) -> u64 {
        let info = self.device.info();
        PoolSizes::page_bytes(&info.spec, kind, info.pools.value_bytes) * pages as u64
    }

    /// Whether the host has room for this many pages of each pool.
    pub fn can_spill(&self, pages: [usize; 3]) -> bool {
        self.budget.has_room(
            CacheKind::ALL.map(|kind| self.bytes(kind, pages[kind as usize])).iter().sum(),
        )
    }

    pub fn spill(&self, kind: CacheKind, page: PageId) -> Result<Spilled, Error> {
        Ok(self.budget.charge(self.device.backend().spill(kind, page)?))
    }

    pub fn restore(&self, spilled: &Spilled, page: PageId) -> Result<(), Error> {
        Ok(self.device.backend().restore(&spilled.page, page)?)
    }

    /// Moves a sequence's pages to host memory; none, with nothing done, if that cannot be had.
    pub fn swap_out<'a>(
        &mut self,
        table: &'a mut PageTable,
        others: impl Iterator<Item = &'a mut PageId>,
    ) -> Option<Swap> {
        let lists = table.held_mut(others);
        if !self.can_spill(lists.each_ref().map(Vec::len)) {
            return None;
        }
        let mut swap = Swap(Default::default());
        for ((kind, pages), copies) in CacheKind::ALL.into_iter().zip(&lists).zip(&mut swap.0) {
            let warn = |error: &Error| tracing::warn!(%error, "a page could not be spilled");
            let spilled = pages.iter().map(|page| self.spill(kind, **page));
            *copies = spilled.collect::<Result<_, _>>().inspect_err(warn).ok()?;
        }
        for (pool, pages) in self.pools_mut().zip(lists) {
            let Some(pool) = pool else { continue };
            pages.into_iter().rev().for_each(|page| pool.release(*page));
        }
        Some(swap)
    }

    /// Whether a swapped sequence fits, leaving `watermark` pages in each pool.
    pub fn has_room_for(&self, swap: &Swap, watermark: usize) -> bool {
        [&self.full, &self.window, &self.state].into_iter().zip(&swap.0).all(|(pool, copies)| {
            pool.as_ref().is_none_or(|pool| pool.available() >= copies.len() + watermark)
        })
    }

    /// Undoes [`Self::swap_out`]. There must be room. The tables hold pages again even on failure.
    pub fn swap_in<'a>(
        &mut self,
        swap: Swap,
        table: &'a mut PageTable,
        others: impl Iterator<Item = &'a mut PageId>,
    ) -> Result<(), Error> {
        let mut restores = Vec::new();
        for ((pool, pages), copies) in self.pools_mut().zip(table.held_mut(others)).zip(&swap.0) {
            let Some(pool) = pool else { continue };
            for ((page, copy), id) in
                pages.into_iter().zip(copies).zip(std::iter::from_fn(|| pool.allocate()))
            {
                *page = id;
                restores.push((copy, id));
            }
        }
        restores.into_iter().try_for_each(|(copy, id)| self.restore(copy, id))
    }
}

impl PageTable {
    /// The pages that it holds, by pool. `others` are in the full-attention pool.
    pub(super) fn held_mut<'a>(
        &'a mut self,
        others: impl Iterator<Item = &'a mut PageId>,
    ) -> [Vec<&'a mut PageId>; 3] {
        [
            self.full.iter_mut().chain(others).collect(),
            self.window[self.window_start..].iter_mut().collect(),
            self.states.iter_mut().map(|state| &mut state.page).collect(),
        ]
    }
}
