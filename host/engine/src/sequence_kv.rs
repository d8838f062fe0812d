//! What one sequence has in the cache: its real tokens, its virtual KV, and where they sit.
//!
//! A token's *cache index* is its index here. Its RoPE *position* is its cache index, plus the gap
//! that text recalled before generation has opened in front of it.

use std::ops::Range;

use ws_core::{BackendInfo, CacheKind, PAGE_TOKENS, PageId, Token};

use crate::cache::{KvCache, PageTable, Swap};
use crate::recall_queue::QueuedText;
use crate::tokens::SequenceTokens;
use crate::virtual_kv::{Insertion, VirtualKv, entry_mask};
use crate::{EngineOptions, Error, Overflow};

/// Text recalled in mid-generation ends up to this far behind the newest token. Nearer, its keys
/// would compete with the real neighbours that the model relies on for grammar.
const RECALL_DISTANCE: usize = 128;

/// How long a sequence may be.
#[derive(Clone, Copy)]
pub(crate) struct ContextLimits {
    /// Positions that the sequence can take.
    pub context: usize,
    /// Real tokens that are kept; none if the sequence never shifts its context.
    window: Option<usize>,
    /// The largest window that the context and the pool allow.
    most: usize,
    /// The first tokens, which are never evicted: whole pages.
    keep: usize,
    /// What window layers see, which is not evicted either; at least the newest token.
    attention_window: usize,
}

impl ContextLimits {
    /// The most tokens that a sequence can hold at once.
    pub fn context(info: &BackendInfo, options: &EngineOptions) -> usize {
        let context = options.context_length.unwrap_or(info.spec.context_length);
        pool_tokens(info).map_or(context, |pool| pool.min(context))
    }

    /// For a sequence whose first `pinned` tokens must stay. If they leave no room for a context
    /// shift, it never makes one. With no `overflow`, the engine's setting holds.
    pub fn new(
        info: &BackendInfo,
        options: &EngineOptions,
        overflow: Option<Overflow>,
        pinned: usize,
    ) -> Self {
        let context = Self::context(info, options);
        // The window also leaves room in the pool for the sequence's virtual KV.
        let most =
            pool_tokens(info).map_or(context, |pool| pool - (pool / 4).min(4096)).min(context);
        let asked = options.window.unwrap_or(most).min(most);
        let first = options.keep_first.min(asked / 4).next_multiple_of(PAGE_TOKENS);
        let keep = first.max(pinned.next_multiple_of(PAGE_TOKENS));
        // Long instructions stretch a short window, so that they do not crowd out all else.
        let window = if keep > first { asked.max(keep + asked / 2).min(most) } else { asked };
        let attention_window = info.spec.window.max(1);
        let has_room = keep == first || keep + attention_window + PAGE_TOKENS <= most;
        let overflow = overflow.unwrap_or(options.overflow);
        let window = (overflow == Overflow::Slide && has_room).then_some(window);
        Self { context, window, most, keep, attention_window }
    }

    /// Makes room for recalled text among the prompt's tokens. Like virtual KV, it comes on top of
    /// the window, since it would otherwise push out the turns that it was recalled to go with.
    pub fn widened(self, recalled: usize) -> Self {
        Self { window: self.window.map(|window| (window + recalled).min(self.most)), ..self }
    }

    /// The most tokens that the sequence keeps.
    pub fn limit(&self) -> usize {
        self.window.unwrap_or(self.context)
    }

    pub fn can_shift(&self) -> bool {
        self.window.is_some()
    }
}

/// None if no layer has full attention.
fn pool_tokens(info: &BackendInfo) -> Option<usize> {
    Some(info.pools.full * PAGE_TOKENS).filter(|&tokens| tokens > 0)
}

/// A text that is being encoded after the computed tokens, in the sequence's own pages. Those are
/// overwritten afterwards, as after a rewind, so neither window nor state needs a copy.
struct Encoding {
    done: usize,
    /// Where the finished entries are copied to.
    pages: Vec<PageId>,
}

/// The pages that a sequence holds beside those of its table.
fn other_pages<'a>(
    virtual_kv: &'a mut VirtualKv,
    encoding: &'a mut Option<Encoding>,
) -> impl Iterator<Item = &'a mut PageId> {
    virtual_kv.pages_mut().chain(encoding.iter_mut().flat_map(|encoding| &mut encoding.pages))
}

pub(crate) struct SequenceKv {
    pub limits: ContextLimits,
    pub tokens: SequenceTokens,
    /// How many of the tokens have their KV in the cache.
    pub num_computed_tokens: usize,
    /// Tokens that were run and then evicted.
    pub num_shifted_tokens: usize,
    pub table: PageTable,
    pub virtual_kv: VirtualKv,
    /// Where text recalled before generation goes.
    pub recall_at: usize,
    /// RoPE positions that are reserved for it.
    recalled_positions: usize,
    /// The first cache index whose KV is not a function of the tokens alone.
    uncacheable_from: Option<usize>,
    encoding: Option<Encoding>,
    swap: Option<Swap>,
    /// False for a fork that does not hold its pages yet.
    is_held: bool,
}

impl SequenceKv {
    pub fn new(
        limits: ContextLimits,
        tokens: Vec<Token>,
        scope: &str,
        recall_at: usize,
        virtual_kv: VirtualKv,
    ) -> Self {
        let (table, recall_at) = (PageTable::new(scope), recall_at.min(tokens.len() - 1));
        Self {
            limits,
            tokens: SequenceTokens::new(tokens),
            num_computed_tokens: 0,
            num_shifted_tokens: 0,
            table,
            virtual_kv,
            recall_at,
            recalled_positions: 0,
            uncacheable_from: None,
            encoding: None,
            swap: None,
            is_held: true,
        }
    }

    /// A copy with the same pages. [`Self::hold`] must follow before this one gives any back.
    pub fn fork(&self) -> Self {
        Self {
            tokens: self.tokens.clone(),
            table: self.table.fork(self.num_computed_tokens),
            virtual_kv: self.virtual_kv.fork(),
            encoding: None,
            swap: None,
            is_held: false,
            ..*self
        }
    }

    pub fn hold(&mut self, cache: &mut KvCache) {
        if !std::mem::replace(&mut self.is_held, true) {
            cache.hold(&mut self.table, self.virtual_kv.pages_mut());
        }
    }

    /// Copies the shared pages that the next step may write to; false if there is no room.
    pub fn unshare(&mut self, cache: &mut KvCache) -> Result<bool, Error> {
        Ok(cache.unshare(&mut self.table, self.num_computed_tokens)?
            && cache.unshare_virtual(self.virtual_kv.open_page_mut())?)
    }

    pub fn position(&self, cache_index: usize) -> usize {
        cache_index + if cache_index >= self.recall_at { self.recalled_positions } else { 0 }
    }

    /// Positions left for text and reply; a sequence that can shift its context never runs out.
    pub fn room(&self) -> usize {
        if self.limits.can_shift() {
            usize::MAX
        } else {
            self.limits
                .context
                .saturating_sub(self.tokens.prompt_length() + self.recalled_positions)
        }
    }

    pub fn mark_uncacheable(&mut self, cache_index: usize) {
        self.uncacheable_from = Some(self.cacheable_len().min(cache_index));
    }

    pub fn cacheable_len(&self) -> usize {
        self.uncacheable_from.unwrap_or(usize::MAX)
    }

    /// The cache index at which the sequence must shift its context.
    pub fn limit(&self) -> usize {
        self.limits
            .window
            .map_or(usize::MAX, |window| window.min(self.limits.context - self.recalled_positions))
    }

    fn remove(&mut self, count: usize) -> Vec<Token> {
        let keep = self.limits.keep;
        self.recall_at -= self.recall_at.saturating_sub(keep).min(count);
        self.tokens.evict(keep..keep + count)
    }

    /// Makes text that was recalled before generation part of the prompt. No token may have run.
    pub fn insert_text(&mut self, text: &[Token]) {
        self.limits = self.limits.widened(text.len());
        self.tokens.insert(self.recall_at, text);
        self.recall_at += text.len();
    }

    /// Drops the middle of a prompt that is too long, before any of it is run, and returns it.
    pub fn trim_prompt(&mut self) -> Vec<Token> {
        let kept = (self.limit() / 4 * 3).max(self.limits.keep + 1);
        match self.tokens.len() > self.limit().max(kept) {
            true => self.remove(self.tokens.len() - kept),
            false => Vec::new(),
        }
    }

    /// At the limit, evicts a quarter of the window and returns its real tokens. Only the first
    /// `committed` tokens are safe from a rewind. None if the shift has to wait for pages.
    pub fn context_shift(
        &mut self,
        cache: &mut KvCache,
        committed: usize,
    ) -> Result<Option<Vec<Token>>, Error> {
        let (limit, keep, computed) = (self.limit(), self.limits.keep, self.num_computed_tokens);
        if computed < limit || self.encoding.is_some() {
            return Ok(Some(Vec::new()));
        }
        let evictable = committed.saturating_sub(keep + self.limits.attention_window) / PAGE_TOKENS
            * PAGE_TOKENS;
        let count =
            (computed - limit + limit.div_ceil(4)).next_multiple_of(PAGE_TOKENS).min(evictable);
        if count == 0 {
            return Ok(Some(Vec::new()));
        }
        if !(cache.unshare_virtual(self.virtual_kv.pages_mut())?
            && cache.evict(&mut self.table, keep, count, computed)?)
        {
            return Ok(None);
        }
        self.num_computed_tokens -= count;
        self.num_shifted_tokens += count;
        self.mark_uncacheable(keep);
        let evicted = self.remove(count);
        self.virtual_kv.context_shift(cache, keep, count)?;
        Ok(Some(evicted))
    }

    fn text_pages(&self, length: usize) -> Range<usize> {
        self.num_computed_tokens / PAGE_TOKENS
            ..(self.num_computed_tokens + length).div_ceil(PAGE_TOKENS)
    }

    /// For a text that arrives in mid-generation: where it is inserted, and the position that it
    /// ends at.
    fn mid_reply_placement(&self, text: &QueuedText, step: u32) -> (Insertion, i64) {
        let anchor = self.recall_at.max(self.num_computed_tokens.saturating_sub(RECALL_DISTANCE));
        (Insertion { step, ttl_steps: text.ttl_steps, anchor }, self.position(anchor) as i64)
    }

    /// Uses a copy of the text from host memory, if there is one.
    pub fn reuse_text(
        &mut self,
        cache: &mut KvCache,
        text: &QueuedText,
        step: u32,
    ) -> Result<bool, Error> {
        let (insertion, end) = self.mid_reply_placement(text, step);
        Ok(self.encoding.is_none()
            && self.virtual_kv.restore_text(cache, &text.tokens, insertion, end)?)
    }

    /// Allocates pages for up to `most` more tokens of a recalled text. Returns the range to prefill,
    /// or none if the pool is out of pages.
    pub fn plan_recall_prefill(
        &mut self,
        cache: &mut KvCache,
        text: &QueuedText,
        most: usize,
    ) -> Option<Range<usize>> {
        if self.encoding.is_none() {
            let pages = cache.allocate_virtual(self.text_pages(text.tokens.len()).len())?;
            self.encoding = Some(Encoding { done: 0, pages });
        }
        let (done, computed) = (self.encoding.as_ref()?.done, self.num_computed_tokens);
        let end = cache.extend(&mut self.table, computed + text.tokens.len().min(done + most));
        let range = Some(done..end.checked_sub(computed)?).filter(|range| !range.is_empty())?;
        cache.extend_text_states(&mut self.table, computed, range.clone()).then_some(range)
    }

    /// Notes that a text is encoded up to `done`. True once all of it is, and is virtual KV. Before
    /// generation it keeps positions of its own, and the real tokens after it move to later ones.
    pub fn advance_recall_prefill(
        &mut self,
        cache: &mut KvCache,
        text: &QueuedText,
        done: usize,
        step: Option<u32>,
    ) -> Result<bool, Error> {
        let (length, computed) = (text.tokens.len(), self.num_computed_tokens);
        self.encoding.iter_mut().for_each(|encoding| encoding.done = done);
        let Some(encoding) = self.encoding.take_if(|_| done == length) else { return Ok(false) };
        let encoded_end = (self.position(computed) + length) as i64;
        let (insertion, end) = match step {
            Some(step) => self.mid_reply_placement(text, step),
            None => {
                self.recalled_positions += length;
                (Insertion { step: 0, ttl_steps: text.ttl_steps, anchor: computed }, encoded_end)
            }
        };
        let numbers = self.text_pages(length).zip(encoding.pages);
        let moves: Vec<_> =
            numbers.clone().map(|(number, page)| (self.table.full[number], page)).collect();
        let pages = numbers.map(|(number, page)| {
            let [first, last] = [computed, computed + length]
                .map(|index| index.saturating_sub(number * PAGE_TOKENS).min(PAGE_TOKENS));
            (page, entry_mask(first, last - first))
        });
        self.virtual_kv.add_text(cache, pages.collect(), insertion, text.tokens.clone(), end);
        self.mark_uncacheable(computed);
        cache.move_pages(CacheKind::Full, &moves, end - encoded_end)?;
        cache.truncate(&mut self.table, self.tokens.len(), computed);
        Ok(true)
    }

    pub fn abandon_recall_prefill(&mut self, cache: &mut KvCache) {
        if let Some(encoding) = self.encoding.take() {
            encoding.pages.into_iter().for_each(|page| cache.release_virtual(page));
            cache.truncate(&mut self.table, self.tokens.len(), self.num_computed_tokens);
        }
    }

    /// Takes pages for the tokens so far: the swapped ones, or a cached prefix of at most
    /// `reusable` tokens and room for the rest. False if they do not fit with `watermark` pages
    /// left over.
    pub fn allocate_pages(
        &mut self,
        cache: &mut KvCache,
        reusable: usize,
        watermark: usize,
    ) -> Result<bool, Error> {
        if let Some(swap) = self.swap.take_if(|swap| cache.has_room_for(swap, watermark)) {
            let others = other_pages(&mut self.virtual_kv, &mut self.encoding);
            return cache.swap_in(swap, &mut self.table, others).map(|()| true);
        }
        if self.swap.is_some() {
            return Ok(false);
        }
        self.num_computed_tokens = cache.match_prefix(&mut self.table, &self.tokens[..reusable]);
        let length = self.tokens.len().min(self.limit()).max(self.num_computed_tokens);
        let fits = cache.reserve_prompt(&mut self.table, length, watermark);
        if !fits {
            self.release(cache);
        }
        Ok(fits)
    }

    /// Moves every page to host memory; false if there is no room there.
    pub fn swap_out(&mut self, cache: &mut KvCache) -> bool {
        self.swap =
            cache.swap_out(&mut self.table, other_pages(&mut self.virtual_kv, &mut self.encoding));
        self.swap.is_some()
    }

    /// Frees every page on the device. The sequence must not be swapped out.
    pub fn release(&mut self, cache: &mut KvCache) {
        self.abandon_recall_prefill(cache);
        self.virtual_kv.release(cache);
        cache.release(&mut self.table);
        self.num_computed_tokens = 0;
    }
}
