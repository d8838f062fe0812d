//! One sequence's virtual KV, and its retention.
//!
//! Whether a segment is visible depends only on the step, and its pages are kept until no rewind
//! can bring it back.

use std::collections::VecDeque;

use ws_model::{CacheKind, Entries, PAGE_TOKENS, PageId, Token, VirtualPage};

use crate::Error;
use crate::cache::{KvCache, Spilled};

/// Expired texts that one sequence keeps in host memory.
const SHELF_LENGTH: usize = 8;

/// The mask of `count` entries from `first` on.
pub(crate) fn entry_mask(first: usize, count: usize) -> u32 {
    (((1u64 << count) - 1) << first) as u32
}

/// When and where a segment was added.
#[derive(Clone, Copy)]
pub(crate) struct Birth {
    /// The first step that sees it.
    pub step: u32,
    pub ttl_steps: u32,
    /// The real place that it stays beside when places are renumbered.
    pub anchor: usize,
}

/// A recalled text, or one step's synthesised entries.
struct Segment {
    /// Each is held once by this segment, with the entries of it that are the segment's.
    pages: Vec<(PageId, u32)>,
    entries: usize,
    birth: Birth,
    /// The first step that does not see it.
    until: u32,
    /// Empty if synthesised.
    tokens: Vec<Token>,
    /// The position after its last key's.
    end: i64,
}

impl Segment {
    fn new(pages: Vec<(PageId, u32)>, birth: Birth, tokens: Vec<Token>, end: i64) -> Self {
        let entries = pages.iter().map(|page| page.1.count_ones() as usize).sum();
        Self {
            pages,
            entries,
            birth,
            until: birth.step.saturating_add(birth.ttl_steps),
            tokens,
            end,
        }
    }

    fn release(&self, cache: &mut KvCache) {
        self.pages.iter().for_each(|page| cache.release_virtual(page.0));
    }
}

/// A text that has left the device.
struct Shelved {
    tokens: Vec<Token>,
    pages: Vec<(Spilled, u32)>,
    end: i64,
}

pub(crate) struct VirtualKv {
    recalled: VecDeque<Segment>,
    synthesised: VecDeque<Segment>,
    shelf: VecDeque<Shelved>,
    max_entries: usize,
    /// These two shrink under pressure.
    max_synthesised: usize,
    nvirt: usize,
}

impl VirtualKv {
    pub fn new(max_entries: usize, nvirt: usize) -> Self {
        let (recalled, synthesised, shelf) = Default::default();
        Self { recalled, synthesised, shelf, max_entries, max_synthesised: max_entries, nvirt }
    }

    pub fn pages_mut(&mut self) -> impl Iterator<Item = &mut PageId> {
        self.recalled
            .iter_mut()
            .chain(&mut self.synthesised)
            .flat_map(|segment| &mut segment.pages)
            .map(|page| &mut page.0)
    }

    pub fn add_text(
        &mut self,
        pages: Vec<(PageId, u32)>,
        birth: Birth,
        tokens: Vec<Token>,
        end: i64,
    ) {
        self.recalled.push_back(Segment::new(pages, birth, tokens, end));
    }

    /// Brings a shelved text back, turned to end at `end`. False if it has to be encoded instead.
    pub fn unshelve(
        &mut self,
        cache: &mut KvCache,
        tokens: &[Token],
        birth: Birth,
        end: i64,
    ) -> Result<bool, Error> {
        let Some(index) = self.shelf.iter().position(|shelved| shelved.tokens == tokens) else {
            return Ok(false);
        };
        let shelved = &self.shelf[index];
        let Some(ids) = cache.allocate_virtual(shelved.pages.len()) else { return Ok(false) };
        let pages = ids.iter().zip(&shelved.pages).map(|(&id, page)| (id, page.1)).collect();
        self.recalled.push_back(Segment::new(pages, birth, tokens.to_vec(), end));
        shelved.pages.iter().zip(&ids).try_for_each(|(page, &id)| cache.restore(&page.0, id))?;
        cache.turn_virtual(&ids, end - shelved.end)?;
        self.shelf.remove(index);
        Ok(true)
    }

    /// Entries to synthesise in this step: none if recalled text leaves no room.
    pub fn room_for_entries(&mut self, step: u32) -> usize {
        let (recalled, _) = self.enforce_caps(step);
        self.nvirt.min(self.max_synthesised).min(self.max_entries - recalled)
    }

    /// Finds places for a step's entries; none if there is no page.
    pub fn add_entries(
        &mut self,
        cache: &mut KvCache,
        count: usize,
        birth: Birth,
    ) -> Option<Entries> {
        let last = self.synthesised.back().map(|segment| segment.pages[0]);
        let next = last.map(|(page, mask)| (page, PAGE_TOKENS - mask.leading_zeros() as usize));
        let (page, first) = match next.filter(|&(_, first)| first + count <= PAGE_TOKENS) {
            Some((page, first)) => {
                cache.hold_virtual(page);
                (page, first)
            }
            None => (cache.allocate_virtual(1)?[0], 0),
        };
        self.synthesised.push_back(Segment::new(
            vec![(page, entry_mask(first, count))],
            birth,
            Vec::new(),
            0,
        ));
        Some(Entries { page, first, count })
    }

    /// Hides what no longer fits, and returns how many recalled and synthesised entries remain.
    pub fn enforce_caps(&mut self, step: u32) -> (usize, usize) {
        let keep_newest = |segments: &mut VecDeque<Segment>, cap: usize| {
            let mut kept = 0;
            for segment in segments.iter_mut().rev().filter(|segment| segment.until > step) {
                match kept + segment.entries <= cap {
                    true => kept += segment.entries,
                    false => segment.until = step,
                }
            }
            kept
        };
        let recalled = keep_newest(&mut self.recalled, self.max_entries);
        (
            recalled,
            keep_newest(
                &mut self.synthesised,
                self.max_synthesised.min(self.max_entries - recalled),
            ),
        )
    }

    /// The pages that a step reads, given the layers that see each kind.
    pub fn visible(&self, step: u32, recall_layers: u128, hooked_layers: u128) -> Vec<VirtualPage> {
        let mut pages: Vec<VirtualPage> = Vec::new();
        for (segments, layers, synthesised) in
            [(&self.recalled, recall_layers, false), (&self.synthesised, hooked_layers, true)]
        {
            for &(page, entries) in segments
                .iter()
                .filter(|segment| segment.until > step)
                .flat_map(|segment| &segment.pages)
            {
                match pages.last_mut().filter(|last| last.page == page) {
                    Some(last) => last.entries |= entries,
                    None => pages.push(VirtualPage { page, entries, layers, synthesised }),
                }
            }
        }
        pages
    }

    /// Returns to just before `step` was planned.
    pub fn rewind(&mut self, cache: &mut KvCache, step: u32) {
        for (segments, first_undone) in
            [(&mut self.recalled, step + 1), (&mut self.synthesised, step)]
        {
            while let Some(undone) =
                segments.pop_back_if(|segment| segment.birth.step >= first_undone)
            {
                undone.release(cache);
            }
            for segment in segments.iter_mut().filter(|segment| segment.until >= step) {
                segment.until = segment.birth.step.saturating_add(segment.birth.ttl_steps);
            }
        }
    }

    /// Frees what was hidden before `settled_step`. Texts move to host memory if there is room.
    pub fn reap(&mut self, cache: &mut KvCache, settled_step: u32) -> Result<(), Error> {
        self.synthesised.retain(|segment| {
            let keep = segment.until >= settled_step;
            if !keep {
                segment.release(cache);
            }
            keep
        });
        while let Some(index) =
            self.recalled.iter().position(|segment| segment.until < settled_step)
        {
            let segment = &self.recalled[index];
            if cache.can_spill(segment.pages.len(), 0) {
                let pages = segment
                    .pages
                    .iter()
                    .map(|&(page, mask)| Ok((cache.spill(CacheKind::Full, page)?, mask)));
                let pages = pages.collect::<Result<_, Error>>()?;
                self.shelf.truncate(SHELF_LENGTH - 1);
                self.shelf.push_front(Shelved {
                    tokens: segment.tokens.clone(),
                    pages,
                    end: segment.end,
                });
            }
            segment.release(cache);
            self.recalled.remove(index);
        }
        Ok(())
    }

    /// Gives up some KV for good: half of the synthesised entries and of `nvirt`, and once those are
    /// gone, the oldest text. False if there is nothing left to give.
    pub fn squeeze(&mut self, cache: &mut KvCache) -> bool {
        if self.synthesised.is_empty() && self.nvirt == 0 {
            return self.recalled.pop_front().map(|oldest| oldest.release(cache)).is_some();
        }
        self.synthesised
            .drain(..self.synthesised.len().div_ceil(2))
            .for_each(|segment| segment.release(cache));
        self.max_synthesised = self.synthesised.iter().map(|segment| segment.entries).sum();
        self.nvirt = if self.max_synthesised == 0 { 0 } else { self.nvirt.div_ceil(2) };
        true
    }

    /// Follows the eviction of `count` real places from `first` on.
    pub fn slide(&mut self, cache: &mut KvCache, first: usize, count: usize) -> Result<(), Error> {
        let mut turned = None;
        for segment in self.recalled.iter_mut().chain(&mut self.synthesised) {
            let shift = segment.birth.anchor.saturating_sub(first).min(count);
            segment.birth.anchor -= shift;
            segment.end -= shift as i64;
            // Neighbours that share a page turn together, by the first one's shift.
            let pages: Vec<_> = segment
                .pages
                .iter()
                .map(|page| page.0)
                .filter(|&page| Some(page) != turned)
                .collect();
            cache.turn_virtual(&pages, -(shift as i64))?;
            turned = pages.last().copied().or(turned);
        }
        Ok(())
    }

    pub fn release(&mut self, cache: &mut KvCache) {
        self.recalled
            .drain(..)
            .chain(self.synthesised.drain(..))
            .for_each(|segment| segment.release(cache));
    }
}
