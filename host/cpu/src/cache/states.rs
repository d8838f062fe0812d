//! The pool of recurrent states, which are F32 in either precision.

use ws_core::{BackendError, BatchEntry, CacheKind, ModelSpec, PageId, PoolSizes, SpilledPage};

use super::{Pages, foreign_page};
use crate::ops::Rotation;
use crate::thread_pool::ThreadPool;

/// A page is `[layers, layer_values]`.
pub(crate) struct States {
    layers: usize,
    pub layer_values: usize,
    /// Empty until used.
    pub pages: Vec<Vec<f32>>,
}

impl States {
    pub fn new(spec: &ModelSpec) -> Self {
        let bytes = PoolSizes::layer_bytes(spec, CacheKind::State, size_of::<f32>());
        let layers = spec.count_layers(CacheKind::State);
        Self { layers, layer_values: bytes / size_of::<f32>(), pages: Vec::new() }
    }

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

    /// A page, which is given memory if it has none.
    fn page(&mut self, page: PageId) -> &mut Vec<f32> {
        let index = page as usize;
        if self.pages.len() <= index {
            self.pages.resize_with(index + 1, Vec::new);
        }
        self.pages[index].resize(self.layers * self.layer_values, 0.0);
        &mut self.pages[index]
    }
}

impl Pages for States {
    fn copy(&mut self, source: PageId, target: PageId) {
        if source != target {
            let mut copy = std::mem::take(self.page(target));
            copy.copy_from_slice(self.page(source));
            self.pages[target as usize] = copy;
        }
    }

    /// A state does not depend on positions.
    fn rotate_keys(&mut self, _: &ThreadPool, _: &[PageId], _: &Rotation) {}

    fn spill(&mut self, page: PageId) -> SpilledPage {
        let contents: Vec<f32> = self.page(page).clone();
        let bytes = size_of_val(contents.as_slice());
        SpilledPage { pool: CacheKind::State, bytes, contents: Box::new(contents) }
    }

    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<(), BackendError> {
        let target = self.page(page);
        let contents = spilled.contents.downcast_ref::<Vec<f32>>();
        let contents = contents.filter(|contents| contents.len() == target.len());
        target.copy_from_slice(contents.ok_or_else(foreign_page)?);
        Ok(())
    }
}
