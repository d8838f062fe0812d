//! One sequence's virtual KV, and its retention.
//!
//! Whether a segment is visible depends only on the step, and its pages are kept until no rewind
//! can bring it back.

use std::collections::VecDeque;

use ws_core::{CacheKind, Entries, PAGE_TOKENS, PageId, Token, VirtualPage};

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

/// One step's synthesised entries. Consecutive runs share a page, and each holds a reference to it.
/// Hundreds of these are scanned in every step, so they own no memory.
#[derive(Clone)]
struct SynthesisedRun {
    life: Lifetime,
    page: PageId,
    mask: u32,
}

/// Hides the oldest of what a step would see beyond `cap` entries, and returns how many remain.
fn keep_newest<'a>(
    lives: impl DoubleEndedIterator<Item = &'a mut Lifetime>,
    step: u32,
    cap: usize,
) -> usize {
    let mut kept = 0;
    for life in lives.rev().filter(|life| life.until > step) {
        match kept + life.entries <= cap {
            true => kept += life.entries,
            false => life.until = step,
        }
    }
    kept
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
    synthesised: VecDeque<SynthesisedRun>,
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
        recalled.map(|page| &mut page.0).chain(self.synthesised.iter_mut().map(|run| &mut run.page))
    }

    /// A copy that refers to the same pages, and does not hold them yet.
    pub fn fork(&self) -> Self {
        let (recalled, synthesised) = (self.recalled.clone(), self.synthesised.clone());
        Self { recalled, synthesised, spilled_texts: VecDeque::new(), ..*self }
    }

    /// The references to the page that the next synthesised entries may go to.
    pub fn open_page_mut(&mut self) -> impl Iterator<Item = &mut PageId> {
        let last = self.synthesised.back().map(|run| run.page);
        let pages = self.synthesised.iter_mut().rev().map(|run| &mut run.page);
        pages.take_while(move |page| Some(**page) == last)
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
        let last = self.synthesised.back();
        let next = last.map(|run| (run.page, PAGE_TOKENS - run.mask.leading_zeros() as usize));
        let (page, first) = match next.filter(|&(_, first)| first + count <= PAGE_TOKENS) {
            Some((page, first)) => {
                cache.hold_virtual(page);
                (page, first)
            }
            None => (cache.allocate_virtual(1)?[0], 0),
        };
        let (life, mask) = (Lifetime::new(insertion, count), entry_mask(first, count));
        self.synthesised.push_back(SynthesisedRun { life, page, mask });
        Some(Entries { page, first, count })
    }

    fn cap_recalled(&mut self, step: u32) -> usize {
        let lives = self.recalled.iter().map(|segment| segment.life);
        let wanted: usize = lives.filter(|life| life.until > step).map(|life| life.entries).sum();
        self.displaced_text |= wanted > self.max_entries;
        let lives = self.recalled.iter_mut().map(|segment| &mut segment.life);
        keep_newest(lives, step, self.max_entries)
    }

    /// Hides what no longer fits, and returns how many recalled and synthesised entries remain.
    pub fn enforce_caps(&mut self, step: u32) -> (usize, usize) {
        let recalled = self.cap_recalled(step);
        let room = self.max_synthesised.min(self.max_entries - recalled);
        (recalled, keep_newest(self.synthesised.iter_mut().map(|run| &mut run.life), step, room))
    }

    /// The pages that a step reads, given the layers that see each kind.
    pub fn visible(&self, step: u32, recall_layers: u128, hooked_layers: u128) -> Vec<VirtualPage> {
        let recalled = self.recalled.iter().filter(|segment| segment.life.until > step);
        let mut pages: Vec<_> = recalled
            .flat_map(|segment| &segment.pages)
            .map(|&(page, entries)| VirtualPage {
                page,
                entries,
                layers: recall_layers,
                synthesised: false,
            })
            .collect();
        for run in self.synthesised.iter().filter(|run| run.life.until > step) {
            match pages.last_mut().filter(|last| last.page == run.page) {
                Some(last) => last.entries |= run.mask,
                None => pages.push(VirtualPage {
                    page: run.page,
                    entries: run.mask,
                    layers: hooked_layers,
                    synthesised: true,
                }),
            }
        }
        pages
    }

    /// Returns to just before `step` was planned.
    pub fn rewind(&mut self, cache: &mut KvCache, step: u32) {
        while let Some(undone) =
            self.recalled.pop_back_if(|segment| segment.life.insertion.step > step)
        {
            undone.release(cache);
        }
        while let Some(undone) = self.synthesised.pop_back_if(|run| run.life.insertion.step >= step)
        {
            cache.release_virtual(undone.page);
        }
        let recalled = self.recalled.iter_mut().map(|segment| &mut segment.life);
        let lives = recalled.chain(self.synthesised.iter_mut().map(|run| &mut run.life));
        for life in lives.filter(|life| life.until >= step) {
            *life = Lifetime::new(life.insertion, life.entries);
        }
    }

    /// Frees what was hidden before `committed_step`. Texts move to host memory if there is room.
    pub fn free_expired(&mut self, cache: &mut KvCache, committed_step: u32) -> Result<(), Error> {
        let expired = |life: &Lifetime| life.until < committed_step;
        while let Some(index) = self.synthesised.iter().position(|run| expired(&run.life)) {
            cache.release_virtual(self.synthesised[index].page);
            self.synthesised.remove(index);
        }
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
        if self.synthesised.is_empty() && self.nvirt == 0 {
            self.displaced_text |= !self.recalled.is_empty();
            return self.recalled.pop_front().map(|oldest| oldest.release(cache)).is_some();
        }
        self.synthesised
            .drain(..self.synthesised.len().div_ceil(2))
            .for_each(|run| cache.release_virtual(run.page));
        self.max_synthesised = self.synthesised.iter().map(|run| run.life.entries).sum();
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
        // Runs that share a page rotate together, by the newest one's shift.
        let mut rotated = None;
        for run in self.synthesised.iter_mut().rev() {
            let shift = run.life.context_shift(first, count);
            if rotated.replace(run.page) != Some(run.page) {
                cache.rotate_virtual(&[run.page], shift)?;
            }
        }
        Ok(())
    }

    pub fn release(&mut self, cache: &mut KvCache) {
        self.recalled.drain(..).for_each(|segment| segment.release(cache));
        self.synthesised.drain(..).for_each(|run| cache.release_virtual(run.page));
    }
}
