//! Tensor product attention, straight from the cached factors: no key or value is ever formed.

use std::ops::Range;

use ws_core::{BatchEntry, ModelSpec, PAGE_TOKENS, StudentSpec};
use ws_model::student::Tpa;
use ws_model::student::delta::{add_scaled, dot};

use super::{LayerInput, Pool, Student};
use crate::batch::BatchToken;
use crate::cache::{Contents, page_table, visible};
use crate::ops::{Rotation, rotate_pair};
use crate::simd::{Kernel, Simd};

/// The layout of what is cached for one token: the key's `[H, rank]` and `[rank, D]`, then the
/// value's.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// Where each of the four factors ends.
    ends: [usize; 4],
    head_dim: usize,
}

impl Entry {
    pub fn new(spec: &ModelSpec, sizes: StudentSpec) -> Self {
        let ([_, key, value], mut end) = (sizes.ranks, 0);
        let (heads, head_dim) = (spec.heads, spec.head_dim);
        let ends = [heads * key, key * head_dim, heads * value, value * head_dim].map(|length| {
            end += length;
            end
        });
        Self { ends, head_dim }
    }

    #[inline(always)]
    fn factor(&self, index: usize) -> Range<usize> {
        index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]
    }
}

impl Contents for Entry {
    fn rotate_keys(&self, page: &mut [f32], rotation: &Rotation) {
        for entry in page.chunks_exact_mut(self.ends[3]) {
            for dims in entry[self.factor(1)].chunks_exact_mut(self.head_dim) {
                for ([first, second], angle) in rotation.first_angles() {
                    (dims[first], dims[second]) = rotate_pair(dims[first], dims[second], angle);
                }
            }
        }
    }
}

impl Pool {
    /// A token's page, and its entry's range in that page.
    #[inline(always)]
    fn locate(&self, seq: &BatchEntry<'_>, layer: usize, index: usize) -> (usize, Range<usize>) {
        let length = self.contents.ends[3];
        let start = layer * self.layer_values + index % PAGE_TOKENS * length;
        (page_table(seq, self.kind)[index / PAGE_TOKENS] as usize, start..start + length)
    }
}

impl Student {
    /// Caches the tokens' factors, then computes attention: `[tokens, H, D]`.
    pub fn tpa(
        &mut self,
        LayerInput { device, spec, layer, batch, input }: LayerInput<'_>,
        tpa: &Tpa,
        sinks: Option<&[f32]>,
        rotation: &Rotation,
    ) -> Vec<f32> {
        let (ranks, tokens) = (self.sizes.ranks, BatchToken::all(batch));
        let [query_heads, mut query_dims, mut cached @ ..] = device.project(input, tpa.inputs());
        device.rotate(&mut query_dims, ranks[0], spec.head_dim, rotation);
        device.rotate(&mut cached[1], ranks[1], spec.head_dim, rotation);

        let pool = &mut self.pools[spec.layers[layer] as usize];
        let page_layer = spec.layer_in_page(layer);
        for (number, &token) in tokens.iter().enumerate() {
            let (page, entry) =
                pool.locate(token.seq, page_layer, token.seq.cache_index + token.index);
            for (index, factors) in cached.iter().enumerate() {
                let part = pool.contents.factor(index);
                let own = &factors[number * part.len()..][..part.len()];
                pool.pages[page][entry.clone()][part].copy_from_slice(own);
            }
        }

        let (pool, (heads, head_dim)) = (&*pool, (spec.heads, spec.head_dim));
        let mut output = vec![0.0; tokens.len() * heads * head_dim];
        let tasks = output.chunks_exact_mut(head_dim).enumerate();
        device.thread_pool.for_each(tasks, |(index, out)| {
            let (number, head) = (index / heads, index % heads);
            device.isa.run(Attend {
                spec,
                pool,
                page_layer,
                ranks,
                token: tokens[number],
                head,
                query_weights: &query_heads[index * ranks[0]..][..ranks[0]],
                query_dims: &query_dims[number * ranks[0] * head_dim..][..ranks[0] * head_dim],
                sink: sinks.map(|sinks| sinks[head]),
                out,
            });
        });
        output
    }
}

/// One head of one token.
struct Attend<'a> {
    spec: &'a ModelSpec,
    pool: &'a Pool,
    /// The layer's index within a page.
    page_layer: usize,
    ranks: [usize; 3],
    token: BatchToken<'a>,
    head: usize,
    query_weights: &'a [f32],
    query_dims: &'a [f32],
    sink: Option<f32>,
    out: &'a mut [f32],
}

impl<'a> Attend<'a> {
    /// This head's weights, each with its `[D]`, for the key (0) or the value (1) at a cache index.
    #[inline(always)]
    fn terms(
        &self,
        index: usize,
        side: usize,
    ) -> impl Iterator<Item = (&'a f32, &'a [f32])> + use<'a> {
        let (pool, rank) = (self.pool, self.ranks[1 + side]);
        let (page, entry) = pool.locate(self.token.seq, self.page_layer, index);
        let entry = &pool.pages[page][entry];
        let weights = &entry[pool.contents.factor(2 * side)][self.head * rank..][..rank];
        weights
            .iter()
            .zip(entry[pool.contents.factor(2 * side + 1)].chunks_exact(pool.contents.head_dim))
    }
}

impl Kernel for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let ([query_rank, key_rank, value_rank], head_dim) = (self.ranks, self.spec.head_dim);
        let scale = ((query_rank * key_rank) as f32 * (head_dim as f32).sqrt()).recip();
        let mut query = vec![0.0; head_dim];
        for (weight, dims) in self.query_weights.iter().zip(self.query_dims.chunks_exact(head_dim))
        {
            add_scaled(&mut query, dims, weight * scale);
        }

        let indices =
            visible(self.spec, self.pool.kind, self.token.seq.cache_index + self.token.index);
        let mut scores = vec![0.0_f32; indices.len()];
        for (score, index) in scores.iter_mut().zip(indices.clone()) {
            for (weight, dims) in self.terms(index, 0) {
                *score += weight * dot(&query, dims);
            }
        }
        let peak = scores.iter().copied().fold(f32::MIN, f32::max);
        scores.iter_mut().for_each(|score| *score = (*score - peak).exp());
        let total: f32 = scores.iter().sum();
        // The share of the softmax that the sink leaves: `sigmoid(log-sum-exp - sink)`.
        let gate = self.sink.map_or(1.0, |sink| 1.0 / (1.0 + (sink - peak - total.ln()).exp()));

        let scale = gate / total / value_rank as f32;
        for (share, index) in scores.iter().zip(indices) {
            for (weight, dims) in self.terms(index, 1) {
                add_scaled(self.out, dims, weight * share * scale);
            }
        }
    }
}
