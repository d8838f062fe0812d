//! Pages that several branches hold, each of which is copied before one of them writes to it.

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
                if !self.unshare_page(kind, page, number * PAGE_TOKENS < computed)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// The same for virtual pages.
    pub fn unshare_virtual<'a>(
        &mut self,
        pages: impl IntoIterator<Item = &'a mut PageId>,
    ) -> Result<bool, Error> {
        for page in pages {
            if !self.unshare_page(CacheKind::Full, page, true)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The same for one page, whose contents are copied only if it `is_written`.
    fn unshare_page(
        &mut self,
        kind: CacheKind,
        page: &mut PageId,
        is_written: bool,
    ) -> Result<bool, Error> {
        let pool = if kind == CacheKind::Full { &mut self.full } else { &mut self.window };
        let shared = *page;
        let Some(own) = pool.as_mut().and_then(|pool| pool.make_private(shared)) else {
            return Ok(false);
        };
        *page = own;
        if own != shared && is_written {
            self.move_pages(kind, &[(shared, own)], 0)?;
        }
        Ok(true)
    }
}
