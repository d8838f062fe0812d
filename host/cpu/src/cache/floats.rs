//! Pools that are F32 in either precision: of recurrent states, and of a student's factors.

use ws_core::{BackendError, BatchEntry, CacheKind, ModelSpec, PageId, PoolSizes, SpilledPage};

use super::pages::{Pages, foreign_page};
use crate::ops::Rotation;
use crate::thread_pool::ThreadPool;

/// What a pool's pages hold.
pub(crate) trait Contents: Send {
    /// Rotates any keys in a page.
    fn rotate_keys(&self, page: &mut [f32], rotation: &Rotation);
}

/// A recurrent state.
pub(crate) struct State;

impl Contents for State {
    /// A state does not depend on positions.
    fn rotate_keys(&self, _: &mut [f32], _: &Rotation) {}
}

/// A page is `[layers, layer_values]`.
pub(crate) struct FloatPool<C> {
    pub kind: CacheKind,
    pub layers: usize,
    pub layer_values: usize,
    pub contents: C,
    /// Empty until used.
    pub pages: Vec<Vec<f32>>,
}

pub(crate) type States = FloatPool<State>;

impl States {
    /// Starts each batch entry's new state as its old one.
    pub fn allocate(&mut self, batch: &[BatchEntry<'_>]) {
        if self.layers == 0 {
            return;
        }
        for state in batch.iter().filter_map(|seq| seq.state) {
            match state.from {
                Some(from) => self.copy(from, state.to),
                None => self.page(state.to).fill(0.0),
            }
        }
    }
}

impl<C> FloatPool<C> {
    pub fn new(spec: &ModelSpec, kind: CacheKind, contents: C) -> Self {
        let layer_values = PoolSizes::layer_bytes(spec, kind, size_of::<f32>()) / size_of::<f32>();
        Self { kind, layers: spec.count_layers(kind), layer_values, contents, pages: Vec::new() }
    }

    /// A page, which is given memory if it has none.
    pub fn page(&mut self, page: PageId) -> &mut Vec<f32> {
        let index = page as usize;
        if self.pages.len() <= index {
            self.pages.resize_with(index + 1, Vec::new);
        }
        self.pages[index].resize(self.layers * self.layer_values, 0.0);
        &mut self.pages[index]
    }
}

impl<C: Contents> Pages for FloatPool<C> {
    fn copy(&mut self, source: PageId, target: PageId) {
        if source != target {
            let mut copy = std::mem::take(self.page(target));
            copy.copy_from_slice(self.page(source));
            self.pages[target as usize] = copy;
        }
    }

    fn rotate_keys(&mut self, _: &ThreadPool, pages: &[PageId], rotation: &Rotation) {
        for &page in pages {
            self.page(page);
            self.contents.rotate_keys(&mut self.pages[page as usize], rotation);
        }
    }

    fn spill(&mut self, page: PageId) -> SpilledPage {
        let contents: Vec<f32> = self.page(page).clone();
        let bytes = size_of_val(contents.as_slice());
        SpilledPage { pool: self.kind, bytes, contents: Box::new(contents) }
    }

    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<(), BackendError> {
        let target = self.page(page);
        let contents = spilled.contents.downcast_ref::<Vec<f32>>();
        let contents = contents.filter(|contents| contents.len() == target.len());
        target.copy_from_slice(contents.ok_or_else(foreign_page)?);
        Ok(())
    }
}
