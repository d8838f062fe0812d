//! One pool of KV pages: who holds each, and which finished ones can be found again by content.

use std::collections::{BTreeMap, HashMap};

use ws_core::PageId;

/// A digest of a scope and of every token up to a page's end.
pub(crate) type PageKey = [u8; 32];

#[derive(Clone, Default)]
struct Page {
    holders: u32,
    key: Option<PageKey>,
    /// Its key in `idle`, while it is there.
    idle_since: u64,
}

/// A page is held, idle (unheld but findable) or free.
#[derive(Default)]
pub(crate) struct Pool {
    pages: Vec<Page>,
    free: Vec<PageId>,
    idle: BTreeMap<u64, PageId>,
    published: HashMap<PageKey, PageId>,
    clock: u64,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        let free = (0..size as PageId).rev().collect();
        Self { pages: vec![Page::default(); size], free, ..Self::default() }
    }

    pub fn size(&self) -> usize {
        self.pages.len()
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    /// Takes a free page, or else the one that has been idle longest.
    pub fn allocate(&mut self) -> Option<PageId> {
        let id = self.free.pop().or_else(|| Some(self.idle.pop_first()?.1))?;
        self.unpublish(id);
        self.hold(id);
        Some(id)
    }

    pub fn contains(&self, key: &PageKey) -> bool {
        self.published.contains_key(key)
    }

    /// Becomes one more holder of a published page.
    pub fn share(&mut self, key: &PageKey) -> Option<PageId> {
        let id = *self.published.get(key)?;
        let page = &mut self.pages[id as usize];
        if page.holders == 0 {
            self.idle.remove(&page.idle_since);
        }
        page.holders += 1;
        Some(id)
    }

    /// Makes a held page findable, unless another page already has its key. It must never be
    /// written again.
    pub fn publish(&mut self, id: PageId, key: PageKey) {
        if *self.published.entry(key).or_insert(id) == id {
            self.pages[id as usize].key = Some(key);
        }
    }

    /// Becomes one more holder of a held page.
    pub fn hold(&mut self, id: PageId) {
        self.pages[id as usize].holders += 1;
    }

    pub fn is_shared(&self, id: PageId) -> bool {
        self.pages[id as usize].holders > 1
    }

    /// Trades a held page for one that may be changed: itself, unpublished, unless it is shared.
    pub fn make_private(&mut self, id: PageId) -> Option<PageId> {
        if self.is_shared(id) {
            return self.allocate().inspect(|_| self.release(id));
        }
        self.unpublish(id);
        Some(id)
    }

    fn unpublish(&mut self, id: PageId) {
        if let Some(key) = self.pages[id as usize].key.take() {
            self.published.remove(&key);
        }
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        page.holders -= 1;
        match (page.holders, page.key) {
            (0, None) => self.free.push(id),
            (0, Some(_)) => {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            }
            _ => {}
        }
    }
}
