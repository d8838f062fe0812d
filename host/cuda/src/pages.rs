//! One device's KV pools, and copies of their pages.

use std::sync::{Arc, Mutex, PoisonError};

use ws_core::{CacheKind, ModelSpec, PAGE_TOKENS, PageId, PoolSizes};

use crate::arena::Arena;
use crate::driver::{Address, Gpu, Pinned, Result};
use crate::sizes::{Heads, recurrence};
use crate::source::{File, Kernel, Launch, pair};

/// Bytes in a number of the KV cache.
pub const KV_VALUE_BYTES: usize = 2;
const BIAS_BYTES: usize = PAGE_TOKENS * 4;

/// Where one layer's pages start, and the biases of their entries.
#[derive(Clone, Copy)]
pub struct LayerCache {
    pub pages: Address,
    pub biases: Address,
}

/// Pages as `[layers][pages]`, on the device or in host memory.
#[derive(Clone, Copy)]
struct Region {
    start: LayerCache,
    pages: usize,
}

type FreeList = Arc<Mutex<Vec<Pinned<u8>>>>;

/// A spilled page. Pinning is slow, so its memory is reused after a drop; the stream keeps the old
/// and new copies in order.
pub struct HostPage {
    pub bytes: usize,
    memory: Option<Pinned<u8>>,
    region: Region,
    free_list: FreeList,
}

impl Drop for HostPage {
    fn drop(&mut self) {
        self.free_list.lock().unwrap_or_else(PoisonError::into_inner).extend(self.memory.take());
    }
}

pub struct Pool {
    region: Region,
    layers: usize,
    /// The blocks of `move_page.cu` for each layer. A block's part starts with `key_bytes`
    /// of keys.
    parts: usize,
    key_bytes: usize,
    heads: Heads,
    /// Bytes in one layer's part of a page.
    layer_bytes: usize,
    free_list: FreeList,
}

/// A page of a [`Pool`], or a copy of one.
#[derive(Clone, Copy)]
pub enum PageRef<'a> {
    Device(PageId),
    Host(&'a HostPage),
}

impl Pool {
    /// In the order of [`CacheKind`].
    pub fn allocate(arena: &mut Arena, spec: &ModelSpec, sizes: PoolSizes) -> Result<[Self; 3]> {
        let [full, window, state] = CacheKind::ALL.map(|kind| -> Result<Self> {
            let (layers, pages) = (spec.count_layers(kind), sizes.of(kind));
            let layer_bytes = PoolSizes::layer_bytes(spec, kind, KV_VALUE_BYTES);
            let start = LayerCache {
                pages: arena.zeroed(layers * pages * layer_bytes)?,
                biases: arena.zeroed(layers * pages * BIAS_BYTES)?,
            };
            let heads = Heads::of(spec, kind);
            let (parts, key_vectors) = match (recurrence(spec), kind) {
                (Some(sizes), CacheKind::State) => (sizes.heads, 0),
                _ => (heads.kv_heads, spec.student.map_or(1, |student| student.ranks[1])),
            };
            Ok(Self {
                region: Region { start, pages },
                layers,
                parts,
                key_bytes: key_vectors * heads.head_dim * PAGE_TOKENS * KV_VALUE_BYTES,
                heads,
                layer_bytes,
                free_list: FreeList::default(),
            })
        });
        Ok([full?, window?, state?])
    }

    fn locate(&self, region: Region, layer: usize, page: usize) -> LayerCache {
        let index = (layer * region.pages + page) as u64;
        LayerCache {
            pages: region.start.pages + index * self.layer_bytes as u64,
            biases: region.start.biases + index * BIAS_BYTES as u64,
        }
    }

    /// `index` counts only this pool's layers.
    pub fn layer(&self, index: usize) -> LayerCache {
        self.locate(self.region, index, 0)
    }

    pub fn host_page(&self, gpu: &Arc<Gpu>) -> Result<HostPage> {
        let bytes = self.layers * (self.layer_bytes + BIAS_BYTES);
        let spare = self.free_list.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let memory = spare.map_or_else(|| Pinned::new(gpu, bytes), Ok)?;
        let start = LayerCache {
            pages: memory.address(),
            biases: memory.address() + (self.layers * self.layer_bytes) as u64,
        };
        Ok(HostPage {
            bytes,
            memory: Some(memory),
            region: Region { start, pages: 1 },
            free_list: self.free_list.clone(),
        })
    }

    /// The launch that copies a page, or none if this device has no layer of the pool's kind.
    pub fn copy(
        &self,
        from: PageRef<'_>,
        to: PageRef<'_>,
        frequencies: Address,
        shift: i32,
    ) -> Option<Launch> {
        let describe = |location| {
            let (region, page) = match location {
                PageRef::Device(page) => (self.region, page as usize),
                PageRef::Host(page) => (page.region, 0),
            };
            let first = self.locate(region, 0, page);
            [
                first.pages,
                (region.pages * self.layer_bytes / KV_VALUE_BYTES) as u64,
                first.biases,
                (region.pages * PAGE_TOKENS) as u64,
            ]
        };
        let args =
            [&describe(from)[..], &describe(to), &[frequencies, pair(shift as usize, 0)]].concat();
        let defines =
            [("PIECES", self.layer_bytes / self.parts / 16), ("KEY_PIECES", self.key_bytes / 16)];
        let defines = [&defines[..], &self.heads.defines()].concat();
        (self.layers > 0).then(|| Launch {
            stage: "move_page",
            kernel: Kernel::new(File::MovePage, 256, &defines),
            grid: [self.parts, self.layers, 1],
            args,
        })
    }
}
