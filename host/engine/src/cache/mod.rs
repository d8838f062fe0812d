//! Page tables over the pools, and the prefix cache.

mod moves;
mod pool;
mod sharing;
mod spill;
mod states;

use sha2::{Digest, Sha256};
use ws_core::{CacheKind, PAGE_TOKENS, PageId, Token};

pub(crate) use self::moves::Swap;
use self::pool::{PageKey, Pool};
use self::spill::SpillBudget;
pub(crate) use self::spill::Spilled;
use self::states::State;
use crate::EngineOptions;
use crate::device::Device;

/// One sequence's pages.
#[derive(Clone, Default)]
pub(crate) struct PageTable {
    pub full: Vec<PageId>,
    /// Entries before `window_start` have been given back.
    pub window: Vec<PageId>,
    window_start: usize,
    /// By ascending cache index.
    states: Vec<State>,
    /// The scope's digest, then the key of each page that has been hashed.
    chain: Vec<PageKey>,
    published: usize,
}

impl PageTable {
    pub fn new(scope: &str) -> Self {
        Self { chain: vec![Sha256::digest(scope).into()], ..Self::default() }
    }

    /// The keys of the whole pages of `tokens`. Keys are kept, so those tokens must never be
    /// rewound.
    fn keys(&mut self, tokens: &[Token]) -> &[PageKey] {
        for page in tokens.chunks_exact(PAGE_TOKENS).skip(self.chain.len() - 1) {
            let mut hasher = Sha256::new_with_prefix(self.chain[self.chain.len() - 1]);
            page.iter().for_each(|token| hasher.update(token.to_le_bytes()));
            self.chain.push(hasher.finalize().into());
        }
        &self.chain[1..=tokens.len() / PAGE_TOKENS]
    }
}

/// The pools. One that no layer uses is absent.
pub(crate) struct KvCache {
    full: Option<Pool>,
    window: Option<Pool>,
    state: Option<Pool>,
    window_tokens: usize,
    share_prefixes: bool,
    device: Device,
    budget: SpillBudget,
}

impl KvCache {
    pub fn new(device: &Device, options: &EngineOptions) -> Self {
        let info = device.info();
        let pool = |kind| info.spec.layers.contains(&kind).then(|| Pool::new(info.pools.of(kind)));
        let [full, window, state] = CacheKind::ALL.map(pool);
        Self {
            full,
            window,
            state,
            window_tokens: info.spec.window,
            share_prefixes: options.prefix_cache,
            device: device.clone(),
            budget: SpillBudget::new(options.spill_bytes),
        }
    }

    pub fn spilled_bytes(&self) -> u64 {
        self.budget.used()
    }

    /// Pages held and pages in all, for each pool.
    pub fn usage(&self) -> impl Iterator<Item = (CacheKind, usize, usize)> {
        let pools = CacheKind::ALL.into_iter().zip([&self.full, &self.window, &self.state]);
        pools.filter_map(|(kind, pool)| {
            pool.as_ref().map(|pool| (kind, pool.size() - pool.available(), pool.size()))
        })
    }

    /// The first window page that a query at `cache_index` reads.
    fn first_window_page(&self, cache_index: usize) -> usize {
        (cache_index + 1).saturating_sub(self.window_tokens) / PAGE_TOKENS
    }

    /// Fills an empty table with the longest cached prefix of `tokens`, and returns its length.
    /// A prefix counts only if the window and the state that end there are still held too.
    pub fn match_prefix(&mut self, table: &mut PageTable, tokens: &[Token]) -> usize {
        if !self.share_prefixes {
            return 0;
        }
        let keys = table.keys(tokens).to_vec();
        let held = |pool: &Option<Pool>, key| pool.as_ref().is_none_or(|pool| pool.contains(key));
        let longest = keys.iter().take_while(|key| held(&self.full, key)).count();
        let window_of =
            |pages: usize| self.first_window_page(pages * PAGE_TOKENS).min(pages)..pages;
        let pages = (1..=longest)
            .filter(|&pages| held(&self.state, &keys[pages - 1]))
            .rfind(|&pages| keys[window_of(pages)].iter().all(|key| held(&self.window, key)))
            .unwrap_or(0);
        let window = window_of(pages);
        if let Some(pool) = &mut self.full {
            table.full.extend(keys[..pages].iter().filter_map(|key| pool.share(key)));
        }
        if let Some(pool) = &mut self.window {
            table.window_start = window.start;
            table.window.resize(window.start, 0);
            table.window.extend(keys[window].iter().filter_map(|key| pool.share(key)));
        }
        if let Some((pool, key)) = self.state.as_mut().zip(keys[..pages].last()) {
            let cache_index = pages * PAGE_TOKENS;
            table.states.extend(pool.share(key).map(|page| State { cache_index, page }));
        }
        table.published = pages;
        pages * PAGE_TOKENS
    }

    /// Takes full-attention pages for `len` tokens at once, if that leaves `watermark` pages in
    /// each pool. Window pages are taken chunk by chunk instead.
    pub fn reserve_prompt(&mut self, table: &mut PageTable, len: usize, watermark: usize) -> bool {
        let pages = len.div_ceil(PAGE_TOKENS);
        let leaves = |pool: &Option<Pool>, needed: usize| {
            pool.as_ref().is_none_or(|pool| pool.available() >= needed + watermark)
        };
        let window = pages.min(self.window_tokens.div_ceil(PAGE_TOKENS) + 1);
        let window = window.saturating_sub(table.window.len() - table.window_start);
        let fits = leaves(&self.full, pages - table.full.len())
            && leaves(&self.window, window)
            && leaves(&self.state, 2 - table.states.len());
        if fits {
            grow(&mut self.full, &mut table.full, pages);
        }
        fits
    }

    /// Takes pages toward `length` tokens, and returns the length that the table now covers.
    pub fn extend(&mut self, table: &mut PageTable, length: usize) -> usize {
        let pages = grow(&mut self.full, &mut table.full, length.div_ceil(PAGE_TOKENS));
        length.min(grow(&mut self.window, &mut table.window, pages) * PAGE_TOKENS)
    }

    /// Offers other requests the pages of `tokens`, which must be computed, committed and unchanged
    /// by hooks.
    pub fn publish(&mut self, table: &mut PageTable, tokens: &[Token]) {
        if !self.share_prefixes {
            return;
        }
        for page in table.published..table.keys(tokens).len() {
            let key = table.chain[page + 1];
            if let Some(pool) = &mut self.full {
                pool.publish(table.full[page], key);
            }
            if let Some(pool) = self.window.as_mut().filter(|_| page >= table.window_start) {
                pool.publish(table.window[page], key);
            }
            table.published = page + 1;
        }
        self.publish_states(table, tokens.len());
    }

    /// Gives back the window pages and states that no token at `cache_index` or later can read.
    pub fn release_before_window(&mut self, table: &mut PageTable, cache_index: usize) {
        self.release_states(table, cache_index);
        let keep = self.first_window_page(cache_index).min(table.window.len());
        if let Some(pool) = &mut self.window {
            (table.window_start..keep).for_each(|page| pool.release(table.window[page]));
            table.window_start = table.window_start.max(keep);
        }
    }

    /// Gives back the full-attention pages past `length` tokens, and the window pages past
    /// `computed`.
    pub fn truncate(&mut self, table: &mut PageTable, length: usize, computed: usize) {
        for (pool, pages, kept) in [
            (&mut self.full, &mut table.full, length),
            (&mut self.window, &mut table.window, computed),
        ] {
            if let Some(pool) = pool {
                let kept = kept.div_ceil(PAGE_TOKENS).min(pages.len());
                pages.drain(kept..).for_each(|page| pool.release(page));
            }
        }
    }

    /// Gives back every page, the last first, so that a prefix outlives what follows it.
    pub fn release(&mut self, table: &mut PageTable) {
        for (pool, pages) in [
            (&mut self.full, &table.full[..]),
            (&mut self.window, &table.window[table.window_start..]),
        ] {
            if let Some(pool) = pool {
                pages.iter().rev().for_each(|&page| pool.release(page));
            }
        }
        self.release_states(table, usize::MAX);
        table.full.clear();
        table.window.clear();
        (table.window_start, table.published) = (0, 0);
    }
}

/// Grows a list toward `wanted` pages, and returns how many of those it has.
fn grow(pool: &mut Option<Pool>, pages: &mut Vec<PageId>, wanted: usize) -> usize {
    let Some(pool) = pool else { return wanted };
    let missing = wanted.saturating_sub(pages.len());
    pages.extend(std::iter::from_fn(|| pool.allocate()).take(missing));
    pages.len().min(wanted)
}
