//! Pages that several branches hold, each of which is copied before one of them writes to it.

use std::collections::BTreeMap;

use ws_core::{CacheKind, PAGE_TOKENS, PageId};

use super::{KvCache, PageTable};
use crate::Error;

impl PageTable {
    /// A table of the pages of the first `computed` tokens. It holds none of them until
    /// [`KvCache::hold`].
    pub fn fork(&self, computed: usize) -> Self {
        let mut table = self.clone();
        table.full.truncate(computed.div_ceil(PAGE_TOKENS));
        table.window.truncate(computed.div_ceil(PAGE_TOKENS));
        table
    }
}

impl KvCache {
    /// Makes a forked table one more holder of its pages, and of `others` in the full-attention
    /// pool.
    pub fn hold<'a>(
        &mut self,
        table: &'a mut PageTable,
        others: impl Iterator<Item = &'a mut PageId>,
    ) {
        for (pool, pages) in self.pools_mut().zip(table.held_mut(others)) {
            let Some(pool) = pool else { continue };
            pages.into_iter().for_each(|page| pool.hold(*page));
        }
    }

    /// Whether every pool has this many pages to give.
    pub fn has_spare(&self, pages: usize) -> bool {
        self.usage().all(|(_, used, total)| total - used >= pages)
    }

    /// Makes a table the only holder of the pages that tokens from `computed` on are written to.
    /// False if there is no page for a copy.
    pub fn unshare(&mut self, table: &mut PageTable, computed: usize) -> Result<bool, Error> {
        for (kind, pages) in
            [(CacheKind::Full, &mut table.full), (CacheKind::Window, &mut table.window)]
        {
            for (number, page) in pages.iter_mut().enumerate().skip(computed / PAGE_TOKENS) {
                let pool = if kind == CacheKind::Full { &mut self.full } else { &mut self.window };
                let shared = *page;
                let Some(own) = pool.as_mut().and_then(|pool| pool.make_private(shared)) else {
                    return Ok(false);
                };
                *page = own;
                if own != shared && number * PAGE_TOKENS < computed {
                    self.move_pages(kind, &[(shared, own)], 0)?;
                }
            }
        }
        Ok(true)
    }

    /// The same for virtual pages, given all of a sequence's references to each.
    pub fn unshare_virtual<'a>(
        &mut self,
        references: impl Iterator<Item = &'a mut PageId>,
    ) -> Result<bool, Error> {
        let mut by_page = BTreeMap::<PageId, Vec<&mut PageId>>::new();
        references.for_each(|page| by_page.entry(*page).or_default().push(page));
        for (shared, references) in by_page {
            let has_others = |pool: &&mut super::Pool| pool.holders(shared) > references.len();
            let Some(pool) = self.full.as_mut().filter(has_others) else { continue };
            let Some(own) = pool.allocate() else { return Ok(false) };
            for page in references {
                *page = own;
                pool.hold(own);
                pool.release(shared);
            }
            pool.release(own);
            self.move_pages(CacheKind::Full, &[(shared, own)], 0)?;
        }
        Ok(true)
    }
}
