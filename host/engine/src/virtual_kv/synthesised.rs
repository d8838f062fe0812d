//! The entries that an adapter has written, a run in each step.
//!
//! A sequence has hundreds of runs. Each page sums up its own, so that a step looks into only the
//! pages where something has expired.

use std::collections::VecDeque;

use ws_core::{Entries, PAGE_TOKENS, PageId, VirtualPage};

use super::{Lifetime, entry_mask};
use crate::Error;
use crate::cache::KvCache;

#[derive(Clone)]
struct Page {
    id: PageId,
    /// Oldest first, each with the mask of its entries.
    runs: Vec<(Lifetime, u32)>,
    /// The entries of all of them.
    mask: u32,
    /// How many those are. Each step reads it for every page, and not every CPU counts bits at once.
    count: u32,
    /// The first step that does not see them all.
    whole_until: u32,
}

impl Page {
    fn change<T>(&mut self, change: impl FnOnce(&mut Vec<(Lifetime, u32)>) -> T) -> T {
        let result = change(&mut self.runs);
        self.mask = self.runs.iter().map(|run| run.1).sum();
        self.count = self.mask.count_ones();
        self.whole_until = self.runs.iter().map(|run| run.0.until).min().unwrap_or(0);
        result
    }

    fn visible(&self, step: u32) -> u32 {
        match self.whole_until > step {
            true => self.mask,
            false => self.runs.iter().filter(|run| run.0.until > step).map(|run| run.1).sum(),
        }
    }
}

/// Oldest first. No page is empty.
#[derive(Clone, Default)]
pub(super) struct Synthesised(VecDeque<Page>);

impl Synthesised {
    pub fn num_pages(&self) -> usize {
        self.0.len()
    }

    pub fn pages_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut PageId> {
        self.0.iter_mut().map(|page| &mut page.id)
    }

    /// Finds room for a run; none if there is no page.
    pub fn add(&mut self, cache: &mut KvCache, life: Lifetime) -> Option<Entries> {
        let (count, free) = (life.entries, |page: &Page| page.mask.leading_zeros() as usize);
        if self.0.back().is_none_or(|last| free(last) < count) {
            let id = cache.allocate_virtual(1)?[0];
            self.0.push_back(Page { id, runs: Vec::new(), mask: 0, count: 0, whole_until: 0 });
        }
        let last = self.0.back_mut()?;
        let first = PAGE_TOKENS - free(last);
        last.change(|runs| runs.push((life, entry_mask(first, count))));
        Some(Entries { page: last.id, first, count })
    }

    /// Hides the oldest of what a step would see beyond `cap` entries, and returns how many remain.
    pub fn keep_newest(&mut self, step: u32, cap: usize) -> usize {
        let mut kept = 0;
        for page in self.0.iter_mut().rev() {
            match kept + page.count as usize {
                all if all <= cap && page.whole_until > step => kept = all,
                _ => page.change(|runs| {
                    runs.iter_mut().rev().for_each(|run| run.0.keep_or_hide(step, &mut kept, cap));
                }),
            }
        }
        kept
    }

    /// The pages that a step reads.
    pub fn visible(&self, step: u32) -> Vec<VirtualPage> {
        let shown = |page: &Page| VirtualPage { page: page.id, entries: page.visible(step) };
        let mut pages: Vec<_> = self.0.iter().map(shown).collect();
        pages.retain(|page| page.entries != 0);
        pages
    }

    /// Drops the runs that `keeps` refuses, in the pages that `affects` picks, and then the pages
    /// that are left empty.
    fn retain_in(
        &mut self,
        cache: &mut KvCache,
        affects: impl Fn(&Page) -> bool,
        mut keeps: impl FnMut(&mut Lifetime) -> bool,
    ) {
        self.0.retain_mut(|page| {
            if affects(page) {
                page.change(|runs| runs.retain_mut(|run| keeps(&mut run.0)));
            }
            if page.runs.is_empty() {
                cache.release_virtual(page.id);
            }
            !page.runs.is_empty()
        });
    }

    /// Visits every run, oldest first, and drops those that `keeps` refuses.
    pub fn retain(&mut self, cache: &mut KvCache, keeps: impl FnMut(&mut Lifetime) -> bool) {
        self.retain_in(cache, |_| true, keeps);
    }

    /// Returns to just before `step` was planned.
    pub fn rewind(&mut self, cache: &mut KvCache, step: u32) {
        self.retain(cache, |life| {
            life.rewind(step);
            life.insertion.step < step
        });
    }

    /// Frees what was hidden before `step`.
    pub fn free_expired(&mut self, cache: &mut KvCache, step: u32) {
        self.retain_in(cache, |page| page.whole_until < step, |life| life.until >= step);
    }

    /// Drops the older half of the runs, and returns how many entries are left.
    pub fn halve(&mut self, cache: &mut KvCache) -> usize {
        let runs: usize = self.0.iter().map(|page| page.runs.len()).sum();
        let mut older = 0..runs.div_ceil(2);
        self.retain(cache, |_| older.next().is_none());
        self.0.iter().map(|page| page.count as usize).sum()
    }

    /// The runs of a page rotate together, by the newest one's shift.
    pub fn context_shift(
        &mut self,
        cache: &mut KvCache,
        first: usize,
        count: usize,
    ) -> Result<(), Error> {
        self.0.iter_mut().try_for_each(|page| {
            let shift = page.runs.iter_mut().fold(0, |_, run| run.0.context_shift(first, count));
            cache.rotate_virtual(&[page.id], shift)
        })
    }
}
