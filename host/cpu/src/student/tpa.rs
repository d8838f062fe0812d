//! Tensor product attention, straight from the cached factors: no key or value is ever formed.

use ws_core::{BackendError, ModelSpec, PAGE_TOKENS, StudentSpec};
use ws_model::student::Tpa;
use ws_model::student::delta::{add_scaled, dot};

use super::{Call, Pool, Student};
use crate::cache::{page_table, visible};
use crate::ops::{Rotation, turn};
use crate::simd::{Kernel, Simd};
use crate::site::Site;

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
    fn factor(&self, index: usize) -> std::ops::Range<usize> {
        index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]
    }

    /// Turns the keys of every entry in a page.
    pub fn turn_keys(&self, page: &mut [f32], rotation: &Rotation) {
        for entry in page.chunks_exact_mut(self.ends[3]) {
            for dims in entry[self.factor(1)].chunks_exact_mut(self.head_dim) {
                for ([first, second], by) in rotation.first_turns() {
                    (dims[first], dims[second]) = turn(dims[first], dims[second], by);
                }
            }
        }
    }
}

impl Pool {
    /// A token's page, and its entry's place in that page.
    #[inline(always)]
    fn locate(
        &self,
        site: Site<'_>,
        rank: usize,
        cache_index: usize,
    ) -> (usize, std::ops::Range<usize>) {
        let length = self.entry.ends[3];
        let start = rank * self.layer_values + cache_index % PAGE_TOKENS * length;
        (page_table(site.row, self.kind)[cache_index / PAGE_TOKENS] as usize, start..start + length)
    }
}

impl Student {
    /// Caches the tokens' factors, then answers their queries: `[tokens, H, D]`.
    pub fn tpa(
        &mut self,
        Call { machine, spec, layer, rows, input }: Call<'_>,
        tpa: &Tpa,
        sinks: Option<&[f32]>,
        rotation: &Rotation,
    ) -> Result<Vec<f32>, BackendError> {
        let (ranks, sites) = (self.sizes.ranks, Site::all(rows));
        let [query_heads, mut query_dims, mut cached @ ..] =
            machine.project(input, tpa.inputs())?;
        machine.rotate(&mut query_dims, ranks[0], rotation);
        machine.rotate(&mut cached[1], ranks[1], rotation);

        let (pool, rank) =
            (&mut self.pools[spec.layers[layer] as usize], spec.layer_in_page(layer));
        for (token, &site) in sites.iter().enumerate() {
            let (page, entry) = pool.locate(site, rank, site.row.cache_index + site.index);
            for (index, factors) in cached.iter().enumerate() {
                let part = pool.entry.factor(index);
                let own = &factors[token * part.len()..][..part.len()];
                pool.pages[page][entry.clone()][part].copy_from_slice(own);
            }
        }

        let (pool, (heads, head_dim)) = (&*pool, (spec.heads, spec.head_dim));
        let mut output = vec![0.0; sites.len() * heads * head_dim];
        machine.thread_pool.for_each(
            output.chunks_exact_mut(head_dim).enumerate(),
            |(index, out)| {
                let (token, head) = (index / heads, index % heads);
                machine.isa.run(Attend {
                    spec,
                    pool,
                    rank,
                    ranks,
                    site: sites[token],
                    head,
                    query_weights: &query_heads[index * ranks[0]..][..ranks[0]],
                    query_dims: &query_dims[token * ranks[0] * head_dim..][..ranks[0] * head_dim],
                    sink: sinks.map(|sinks| sinks[head]),
                    out,
                });
            },
        );
        Ok(output)
    }
}

/// One head of one token.
struct Attend<'a> {
    spec: &'a ModelSpec,
    pool: &'a Pool,
    /// The layer's place in a page.
    rank: usize,
    ranks: [usize; 3],
    site: Site<'a>,
    head: usize,
    query_weights: &'a [f32],
    query_dims: &'a [f32],
    sink: Option<f32>,
    out: &'a mut [f32],
}

impl<'a> Attend<'a> {
    /// This head's weights, each with its `[D]`, for the key (0) or the value (1) at a place.
    #[inline(always)]
    fn terms(
        &self,
        cache_index: usize,
        side: usize,
    ) -> impl Iterator<Item = (&'a f32, &'a [f32])> + use<'a> {
        let (pool, rank) = (self.pool, self.ranks[1 + side]);
        let (page, entry) = pool.locate(self.site, self.rank, cache_index);
        let entry = &pool.pages[page][entry];
        let weights = &entry[pool.entry.factor(2 * side)][self.head * rank..][..rank];
        weights.iter().zip(entry[pool.entry.factor(2 * side + 1)].chunks_exact(pool.entry.head_dim))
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

        let places =
            visible(self.spec, self.pool.kind, self.site.row.cache_index + self.site.index);
        let mut scores = vec![0.0_f32; places.len()];
        for (score, cache_index) in scores.iter_mut().zip(places.clone()) {
            for (weight, dims) in self.terms(cache_index, 0) {
                *score += weight * dot(&query, dims);
            }
        }
        let peak = scores.iter().copied().fold(f32::MIN, f32::max);
        scores.iter_mut().for_each(|score| *score = (*score - peak).exp());
        let total: f32 = scores.iter().sum();
        // The share of the softmax that the sink leaves: `sigmoid(log-sum-exp - sink)`.
        let gate = self.sink.map_or(1.0, |sink| 1.0 / (1.0 + (sink - peak - total.ln()).exp()));

        let scale = gate / total / value_rank as f32;
        for (share, cache_index) in scores.iter().zip(places) {
            for (weight, dims) in self.terms(cache_index, 1) {
                add_scaled(self.out, dims, weight * share * scale);
            }
        }
    }
}
