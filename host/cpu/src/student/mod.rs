//! A student's TPA layers and their caches, which are F32 in either precision.

mod tpa;

use ws_core::{BatchEntry, CacheKind, ModelSpec, StudentSpec};

use crate::cache::{FloatPool, Pages, live_pages, page_table};
use crate::device::Device;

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

/// A layer's part of a page is an entry for each token.
type Pool = FloatPool<tpa::Entry>;

impl Student {
    pub const VALUE_BYTES: usize = size_of::<f32>();

    pub fn new(spec: &ModelSpec, sizes: StudentSpec) -> Self {
        let pool = |kind| Pool::new(spec, kind, tpa::Entry::new(spec, sizes));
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
