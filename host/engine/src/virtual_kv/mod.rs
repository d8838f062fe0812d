//! One sequence's virtual KV, and its retention.
//!
//! Whether a segment is visible depends only on the step, and its pages are kept until no rewind
//! can bring it back.

mod synthesised;

use std::collections::VecDeque;

use ws_core::{CacheKind, Entries, PAGE_TOKENS, PageId, Token, VirtualPage};

use self::synthesised::Synthesised;
use crate::Error;
use crate::cache::{KvCache, Spilled};

/// Expired texts that one sequence keeps in host memory.
const MAX_SPILLED_TEXTS: usize = 8;

/// The mask of `count` entries from `first` on.
pub(crate) fn entry_mask(first: usize, count: usize) -> u32 {
    (((1u64 << count) - 1) << first) as u32
}

/// When and where a segment was added.
#[derive(Clone, Copy)]
pub(crate) struct Insertion {
    /// The first step that sees it.
    pub step: u32,
    pub ttl_steps: u32,
    /// The cache index of the real token that it stays beside through a context shift.
    pub anchor: usize,
}

/// How long some entries are visible.
#[derive(Clone, Copy)]
struct Lifetime {
    insertion: Insertion,
    entries: usize,
    /// The first step that does not see them.
    until: u32,
}

impl Lifetime {
    fn new(insertion: Insertion, entries: usize) -> Self {
        Self { insertion, entries, until: insertion.step.saturating_add(insertion.ttl_steps) }
    }

    /// Counts its entries as `kept` if `step` would see them and they fit in `cap`, and otherwise
    /// hides them.
    fn keep_or_hide(&mut self, step: u32, kept: &mut usize, cap: usize) {
        match self.until > step && *kept + self.entries <= cap {
            true => *kept += self.entries,
            false => self.until = self.until.min(step),
        }
    }

    /// Undoes any hiding from `step` on.
    fn rewind(&mut self, step: u32) {
        if self.until >= step {
            *self = Self::new(self.insertion, self.entries);
        }
    }

    /// Follows the eviction of `count` real tokens from `first` on; returns how far its keys
    /// rotate.
    fn context_shift(&mut self, first: usize, count: usize) -> i64 {
        let shift = self.insertion.anchor.saturating_sub(first).min(count);
        self.insertion.anchor -= shift;
        -(shift as i64)
    }
}

/// A recalled text.
#[derive(Clone)]
struct TextSegment {
    life: Lifetime,
    /// Each page, with the entries of it that are the text's.
    pages: Vec<(PageId, u32)>,
    tokens: Vec<Token>,
    /// The position after its last key's.
    end: i64,
}

impl TextSegment {
    fn release(&self, cache: &mut KvCache) {
        self.pages.iter().for_each(|page| cache.release_virtual(page.0));
    }
}

/// An expired text that was spilled to host memory.
struct SpilledText {
    tokens: Vec<Token>,
    pages: Vec<(Spilled, u32)>,
    end: i64,
}

#[derive(Default)]
pub(crate) struct VirtualKv {
    recalled: VecDeque<TextSegment>,
    synthesised: Synthesised,
    spilled_texts: VecDeque<SpilledText>,
    max_entries: usize,
    /// These two shrink under pressure.
    max_synthesised: usize,
    nvirt: usize,
    /// Whether any text was dropped before its lifetime was over.
    pub displaced_text: bool,
}

impl VirtualKv {
    pub fn new(max_entries: usize, nvirt: usize) -> Self {
        Self { max_entries, max_synthesised: max_entries, nvirt, ..Self::default() }
    }

    pub fn pages_mut(&mut self) -> impl Iterator<Item = &mut PageId> {
        let recalled = self.recalled.iter_mut().flat_map(|segment| &mut segment.pages);
        recalled.map(|page| &mut page.0).chain(self.synthesised.pages_mut())
    }

    /// A copy that refers to the same pages, and does not hold them yet.
    pub fn fork(&self) -> Self {
        let (recalled, synthesised) = (self.recalled.clone(), self.synthesised.clone());
        Self { recalled, synthesised, spilled_texts: VecDeque::new(), ..*self }
    }

    /// The page that the next synthesised entries may go to.
    pub fn open_page_mut(&mut self) -> Option<&mut PageId> {
        self.synthesised.pages_mut().next_back()
    }

    /// A tiny text takes a whole page, and hidden ones keep theirs while they can be rewound to. So
    /// pages have a cap of their own, past which the oldest texts go for good.
    pub fn add_text(
        &mut self,
        cache: &mut KvCache,
        pages: Vec<(PageId, u32)>,
        insertion: Insertion,
        tokens: Vec<Token>,
        end: i64,
    ) {
        let life = Lifetime::new(insertion, tokens.len());
        self.recalled.push_back(TextSegment { life, pages, tokens, end });
        let most = 4 * self.max_entries.div_ceil(PAGE_TOKENS) + 16;
        while self.recalled.iter().map(|segment| segment.pages.len()).sum::<usize>() > most {
            let Some(oldest) = self.recalled.pop_front() else { break };
            self.displaced_text |= oldest.life.until > insertion.step;
            oldest.release(cache);
        }
    }

    /// Restores a spilled text, rotated to end at position `end`. False if it has to be encoded
    /// instead.
    pub fn restore_text(
        &mut self,
        cache: &mut KvCache,
        tokens: &[Token],
        insertion: Insertion,
        end: i64,
    ) -> Result<bool, Error> {
        let Some(index) = self.spilled_texts.iter().position(|text| text.tokens == tokens) else {
            return Ok(false);
        };
        let Some(ids) = cache.allocate_virtual(self.spilled_texts[index].pages.len()) else {
            return Ok(false);
        };
        let Some(text) = self.spilled_texts.remove(index) else { return Ok(false) };
        let pages = ids.iter().zip(&text.pages).map(|(&id, page)| (id, page.1)).collect();
        self.add_text(cache, pages, insertion, text.tokens, end);
        text.pages.iter().zip(&ids).try_for_each(|(page, &id)| cache.restore(&page.0, id))?;
        cache.rotate_virtual(&ids, end - text.end)?;
        Ok(true)
    }

    /// Entries to synthesise in this step: none if recalled text leaves no room.
    pub fn room_for_entries(&mut self, step: u32) -> usize {
        let recalled = self.cap_recalled(step);
        self.nvirt.min(self.max_synthesised).min(self.max_entries - recalled)
    }

    /// Allocates room for a step's entries; none if there is no page.
    pub fn add_entries(
        &mut self,
        cache: &mut KvCache,
        count: usize,
        insertion: Insertion,
    ) -> Option<Entries> {
        self.synthesised.add(cache, Lifetime::new(insertion, count))
    }

    fn cap_recalled(&mut self, step: u32) -> usize {
        let lives = self.recalled.iter().map(|segment| segment.life);
        let wanted: usize = lives.filter(|life| life.until > step).map(|life| life.entries).sum();
        self.displaced_text |= wanted > self.max_entries;
        let mut kept = 0;
        for segment in self.recalled.iter_mut().rev() {
            segment.life.keep_or_hide(step, &mut kept, self.max_entries);
        }
        kept
    }

    /// Hides what no longer fits, and returns how many recalled and synthesised entries remain.
    pub fn enforce_caps(&mut self, step: u32) -> (usize, usize) {
        let recalled = self.cap_recalled(step);
        let room = self.max_synthesised.min(self.max_entries - recalled);
        (recalled, self.synthesised.keep_newest(step, room))
    }

    /// The recalled and the synthesised pages that a step reads.
    pub fn visible(&self, step: u32) -> (Vec<VirtualPage>, Vec<VirtualPage>) {
        let recalled = self.recalled.iter().filter(|segment| segment.life.until > step);
        let recalled = recalled.flat_map(|segment| &segment.pages);
        let recalled = recalled.map(|&(page, entries)| VirtualPage { page, entries }).collect();
        (recalled, self.synthesised.visible(step))
    }

    /// Returns to just before `step` was planned.
    pub fn rewind(&mut self, cache: &mut KvCache, step: u32) {
        while let Some(undone) =
            self.recalled.pop_back_if(|segment| segment.life.insertion.step > step)
        {
            undone.release(cache);
        }
        self.recalled.iter_mut().for_each(|segment| segment.life.rewind(step));
        self.synthesised.rewind(cache, step);
    }

    /// Frees what was hidden before `committed_step`. Texts move to host memory if there is room.
    pub fn free_expired(&mut self, cache: &mut KvCache, committed_step: u32) -> Result<(), Error> {
        self.synthesised.free_expired(cache, committed_step);
        let expired = |life: &Lifetime| life.until < committed_step;
        while let Some(index) = self.recalled.iter().position(|segment| expired(&segment.life)) {
            let segment = &self.recalled[index];
            if cache.can_spill([segment.pages.len(), 0, 0]) {
                let spill =
                    |&(page, mask): &(PageId, u32)| Ok((cache.spill(CacheKind::Full, page)?, mask));
                let pages = segment.pages.iter().map(spill).collect::<Result<_, Error>>()?;
                let (tokens, end) = (segment.tokens.clone(), segment.end);
                self.spilled_texts.truncate(MAX_SPILLED_TEXTS - 1);
                self.spilled_texts.push_front(SpilledText { tokens, pages, end });
            }
            segment.release(cache);
            self.recalled.remove(index);
        }
        Ok(())
    }

    /// Gives up some KV for good: half of the synthesised entries and of `nvirt`, and once those
    /// are gone, the oldest text. False if there is nothing left to give.
    pub fn shrink(&mut self, cache: &mut KvCache) -> bool {
        if self.synthesised.num_pages() == 0 && self.nvirt == 0 {
            self.displaced_text |= !self.recalled.is_empty();
            return self.recalled.pop_front().map(|oldest| oldest.release(cache)).is_some();
        }
        self.max_synthesised = self.synthesised.halve(cache);
        self.nvirt = if self.max_synthesised == 0 { 0 } else { self.nvirt.div_ceil(2) };
        true
    }

    /// Follows the eviction of `count` real tokens from `first` on.
    pub fn context_shift(
        &mut self,
        cache: &mut KvCache,
        first: usize,
        count: usize,
    ) -> Result<(), Error> {
        for segment in &mut self.recalled {
            let shift = segment.life.context_shift(first, count);
            segment.end += shift;
            let pages: Vec<_> = segment.pages.iter().map(|page| page.0).collect();
            cache.rotate_virtual(&pages, shift)?;
        }
        self.synthesised.context_shift(cache, first, count)
    }

    pub fn release(&mut self, cache: &mut KvCache) {
        self.recalled.drain(..).for_each(|segment| segment.release(cache));
        self.synthesised.retain(cache, |_| false);
    }
}
