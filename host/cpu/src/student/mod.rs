//! A student's TPA layers and their caches, which are F32 in either precision.

mod tpa;

use ws_core::{
    BackendError, BatchEntry, CacheKind, ModelSpec, PageId, PoolSizes, SpilledPage, StudentSpec,
};

use crate::cache::{Pages, live_pages, page_table};
use crate::device::Device;
use crate::ops::Rotation;
use crate::thread_pool::ThreadPool;

/// One layer's part in a step.
#[derive(Clone, Copy)]
pub(crate) struct LayerInput<'a> {
    pub device: &'a Device,
    pub spec: &'a ModelSpec,
    pub layer: usize,
    pub batch: &'a [BatchEntry<'a>],
    /// `[tokens, hidden]`, after the norm.
    pub input: &'a [f32],
}

/// The pools of factors.
pub(crate) struct Student {
    sizes: StudentSpec,
    /// Indexed by [`CacheKind`].
    pools: [Pool; 2],
}

/// A page is `[layers, layer_values]`. A layer's part is an [`tpa::Entry`] for each token.
struct Pool {
    kind: CacheKind,
    layers: usize,
    layer_values: usize,
    entry: tpa::Entry,
    /// Empty until used.
    pages: Vec<Vec<f32>>,
}

impl Student {
    pub const VALUE_BYTES: usize = size_of::<f32>();

    pub fn new(spec: &ModelSpec, sizes: StudentSpec) -> Self {
        let pool = |kind| Pool {
            kind,
            layers: spec.count_layers(kind),
            layer_values: PoolSizes::layer_bytes(spec, kind, Self::VALUE_BYTES) / Self::VALUE_BYTES,
            entry: tpa::Entry::new(spec, sizes),
            pages: Vec::new(),
        };
        Self { sizes, pools: [CacheKind::Full, CacheKind::Window].map(pool) }
    }

    pub fn pages(&mut self, kind: CacheKind) -> &mut dyn Pages {
        &mut self.pools[kind as usize]
    }

    /// Allocates the pages that a batch uses.
    pub fn allocate(&mut self, spec: &ModelSpec, batch: &[BatchEntry<'_>]) {
        for pool in self.pools.iter_mut().filter(|pool| pool.layers > 0) {
            for seq in batch {
                for &page in &page_table(seq, pool.kind)[live_pages(spec, seq, pool.kind)] {
                    pool.page(page);
                }
            }
        }
    }
}

impl Pool {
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

impl Pages for Pool {
    fn copy(&mut self, source: PageId, target: PageId) {
        if source != target {
            let mut copy = std::mem::take(self.page(target));
            copy.copy_from_slice(self.page(source));
            self.pages[target as usize] = copy;
        }
    }

    fn rotate_keys(&mut self, _: &ThreadPool, pages: &[PageId], rotation: &Rotation) {
        let entry = self.entry;
        pages.iter().for_each(|&page| entry.rotate_keys(self.page(page), rotation));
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
        target.copy_from_slice(contents.ok_or_else(crate::cache::foreign_page)?);
        Ok(())
    }
}
