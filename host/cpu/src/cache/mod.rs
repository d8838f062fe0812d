//! The two pools of KV pages. A page takes memory only once it is used.

mod floats;
mod pages;

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use ws_core::{BatchEntry, CacheKind, HeadShape, ModelSpec, PAGE_TOKENS, PageId};

pub(crate) use self::floats::{Contents, FloatPool, State, States};
pub(crate) use self::pages::{Pages, SynthesisedKv};
use crate::simd::{LANES, Simd};

/// Numbers in a [`Line`].
pub(crate) const LINE: usize = 2 * LANES;
const _: () = assert!(LINE == PAGE_TOKENS, "a line of keys spans a page");

/// A type that KV is kept in.
pub(crate) trait Element: Copy + Default + Send + Sync + 'static {
    fn narrow(values: Vec<f32>) -> Vec<Self>;

    fn narrow_line(values: &[f32; LINE], line: &mut Line<Self>);

    fn widen_line(line: &Line<Self>) -> [f32; LINE];

    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
}

impl Element for f32 {
    fn narrow(values: Vec<f32>) -> Vec<Self> {
        values
    }

    fn narrow_line(values: &[f32; LINE], line: &mut Line<Self>) {
        line.0.as_flattened_mut().copy_from_slice(values);
    }

    fn widen_line(line: &Line<Self>) -> [f32; LINE] {
        bytemuck::cast(line.0)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load(values)
    }
}

impl Element for f16 {
    fn narrow(values: Vec<f32>) -> Vec<Self> {
        let mut narrow = vec![f16::ZERO; values.len()];
        narrow.convert_from_f32_slice(&values);
        narrow
    }

    fn narrow_line(values: &[f32; LINE], line: &mut Line<Self>) {
        line.0.as_flattened_mut().convert_from_f32_slice(values);
    }

    fn widen_line(line: &Line<Self>) -> [f32; LINE] {
        let mut values = [0.0; LINE];
        line.0.as_flattened().convert_to_f32_slice(&mut values);
        values
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_f16(bytemuck::cast_ref::<[f16; LANES], [u8; 32]>(values))
    }
}

/// Two vectors' worth of a page.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct Line<E>(pub [[E; LANES]; 2]);

/// The cache indices that the token at `cache_index` attends to.
pub(crate) fn visible(spec: &ModelSpec, kind: CacheKind, cache_index: usize) -> Range<usize> {
    match kind {
        CacheKind::Full => 0..cache_index + 1,
        CacheKind::Window => (cache_index + 1).saturating_sub(spec.window)..cache_index + 1,
        CacheKind::State => cache_index..cache_index + 1,
    }
}

/// A batch entry's page table for one pool.
pub(crate) fn page_table<'a>(seq: &BatchEntry<'a>, kind: CacheKind) -> &'a [PageId] {
    match kind {
        CacheKind::Full => seq.full_pages,
        CacheKind::Window => seq.window_pages,
        CacheKind::State => &[],
    }
}

/// The part of a batch entry's page table that its tokens read or write.
pub(crate) fn live_pages(spec: &ModelSpec, seq: &BatchEntry<'_>, kind: CacheKind) -> Range<usize> {
    let end = seq.cache_index + seq.tokens.len();
    visible(spec, kind, seq.cache_index).start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)
}

/// The KV of [`PAGE_TOKENS`] entries in every layer of one kind.
#[derive(Clone, Default)]
struct Page<E> {
    /// `[layers, kv_heads]` of heads. A head has a line of keys for each dimension, holding that
    /// dimension of every entry, and then, for each 32 dimensions, a line of values for each entry.
    /// So scores and outputs are both weighted sums of lines.
    lines: Vec<Line<E>>,
    /// For each layer, what is added to the scores of synthesised entries.
    biases: Vec<Line<f32>>,
}

/// The pages of one kind of layer.
pub(crate) struct Pool<E> {
    kind: CacheKind,
    layers: usize,
    kv_heads: usize,
    head_dim: usize,
    /// Empty until used.
    pages: Vec<Page<E>>,
}

impl<E: Element> Pool<E> {
    pub fn new(spec: &ModelSpec, kind: CacheKind) -> Self {
        let layers = spec.count_layers(kind);
        let HeadShape { kv_heads, head_dim } = spec.heads_of(kind);
        Self { kind, layers, kv_heads, head_dim, pages: Vec::new() }
    }

    fn head_lines(&self) -> usize {
        self.head_dim + self.head_dim.next_multiple_of(LINE)
    }

    /// Where a head lies in a page. Here and below, `layer` is a [`ModelSpec::layer_in_page`].
    fn head_range(&self, layer: usize, kv_head: usize) -> Range<usize> {
        let start = (layer * self.kv_heads + kv_head) * self.head_lines();
        start..start + self.head_lines()
    }

    /// Allocates every page of this pool that the batch entry uses.
    pub fn allocate(&mut self, spec: &ModelSpec, seq: &BatchEntry<'_>) {
        if self.layers == 0 {
            return;
        }
        let own = &page_table(seq, self.kind)[live_pages(spec, seq, self.kind)];
        let full = self.kind == CacheKind::Full;
        let shown = seq.virtual_pages().filter(|_| full).map(|shown| &shown.page);
        for &page in own.iter().chain(shown) {
            self.allocate_page(page);
        }
    }

    fn allocate_page(&mut self, page: PageId) -> &mut Page<E> {
        let (index, lines) = (page as usize, self.layers * self.kv_heads * self.head_lines());
        if self.pages.len() <= index {
            self.pages.resize_with(index + 1, Page::default);
        }
        let page = &mut self.pages[index];
        page.lines.resize(lines, Line::default());
        page.biases.resize(self.layers, Line::default());
        page
    }

    /// One head of an allocated page: its keys' lines, then its values'.
    pub fn head(&self, page: PageId, layer: usize, kv_head: usize) -> &[Line<E>] {
        &self.pages[page as usize].lines[self.head_range(layer, kv_head)]
    }

    /// The biases that an allocated page's entries were synthesised with.
    pub fn biases(&self, page: PageId, layer: usize) -> &Line<f32> {
        &self.pages[page as usize].biases[layer]
    }

    /// Stores the batch entries' keys and values, each `[tokens, kv_heads, head_dim]`.
    pub fn write(&mut self, layer: usize, batch: &[BatchEntry<'_>], keys: &[E], values: &[E]) {
        let width = self.kv_heads * self.head_dim;
        let mut tokens = keys.chunks_exact(width).zip(values.chunks_exact(width));
        for seq in batch {
            let indices = seq.cache_index..seq.cache_index + seq.tokens.len();
            for (cache_index, (keys, values)) in indices.zip(tokens.by_ref()) {
                let page = page_table(seq, self.kind)[cache_index / PAGE_TOKENS];
                self.write_entry(page, cache_index % PAGE_TOKENS, layer, keys, values);
            }
        }
    }

    /// Stores keys and values, each `[kv_heads, head_dim]`, in an allocated page.
    fn write_entry(&mut self, page: PageId, entry: usize, layer: usize, keys: &[E], values: &[E]) {
        let head_dim = self.head_dim;
        let heads = keys.chunks_exact(head_dim).zip(values.chunks_exact(head_dim));
        for (kv_head, (key, value)) in heads.enumerate() {
            let range = self.head_range(layer, kv_head);
            let head = &mut self.pages[page as usize].lines[range];
            let (key_lines, value_lines) = head.split_at_mut(head_dim);
            for (line, &number) in key_lines.iter_mut().zip(key) {
                line.0.as_flattened_mut()[entry] = number;
            }
            for (part, numbers) in value.chunks(LINE).enumerate() {
                let line = value_lines[part * PAGE_TOKENS + entry].0.as_flattened_mut();
                line[..numbers.len()].copy_from_slice(numbers);
            }
        }
    }
}
