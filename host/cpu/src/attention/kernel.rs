//! One KV head's attention for a run of tokens. A tile of queries, taken across the heads of the
//! group and then across tokens, shares each read of the cache.

use std::array::from_fn;
use std::ops::Range;

use ws_core::{BatchEntry, CacheKind, HeadShape, ModelSpec, PAGE_TOKENS};

use crate::cache::{Element, LINE, Line, Pool, page_table, visible};
use crate::simd::{Kernel, LANES, Simd, prefetch};

pub(super) struct Attend<'a, E> {
    pub spec: &'a ModelSpec,
    pub pool: &'a Pool<E>,
    pub layer: usize,
    pub seq: &'a BatchEntry<'a>,
    /// The first token's cache index.
    pub cache_index: usize,
    pub kv_head: usize,
    /// `[tokens, heads, head_dim]`.
    pub queries: &'a [f32],
    pub sinks: Option<&'a [f32]>,
    /// `[tokens, heads of the group, head_dim]`.
    pub out: Vec<&'a mut [f32]>,
}

/// Consecutive entries of a page. The others may hold anything, even NaN, so they are left out of
/// the sums and not merely given no weight.
struct Span<'a, E> {
    head: &'a [Line<E>],
    entries: Range<usize>,
    /// The cache index of the page's entry 0; none in a virtual page, which every token sees.
    start: Option<usize>,
    biases: &'a Scores,
}

/// A score, and later a weight, for each entry of a page.
type Scores = [[f32; LANES]; 2];

const NO_BIASES: &Scores = &[[0.0; LANES]; 2];

/// A bit for each entry whose bias is not minus infinity.
fn unmasked_entries(biases: &Scores) -> u32 {
    let open = biases.as_flattened().iter().map(|&bias| u32::from(bias != f32::NEG_INFINITY));
    open.enumerate().fold(0, |bits, (entry, bit)| bits | (bit << entry))
}

/// The entries of the page at `start` that hold these cache indices.
fn entries_of(indices: &Range<usize>, start: usize) -> Range<usize> {
    let entry = |cache_index: usize| cache_index.saturating_sub(start).min(PAGE_TOKENS);
    entry(indices.start)..entry(indices.end)
}

impl<E: Element> Kernel for Attend<'_, E> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        if S::LARGE_TILES {
            self.by_tiles::<S, 4>(simd);
        } else {
            self.by_tiles::<S, 2>(simd);
        }
    }
}

impl<'a, E: Element> Attend<'a, E> {
    /// Lists the sequence's KV at these cache indices, and the virtual KV that this layer sees.
    fn find_spans(&self, indices: Range<usize>, spans: &mut Vec<Span<'a, E>>) {
        let kind = self.spec.layers[self.layer];
        let page_layer = self.spec.layer_in_page(self.layer);
        let pool: &'a Pool<E> = self.pool;
        spans.clear();
        for index in indices.start / PAGE_TOKENS..indices.end.div_ceil(PAGE_TOKENS) {
            let head = pool.head(page_table(self.seq, kind)[index], page_layer, self.kv_head);
            let start = index * PAGE_TOKENS;
            let entries = entries_of(&indices, start);
            spans.push(Span { head, entries, start: Some(start), biases: NO_BIASES });
        }
        if kind != CacheKind::Full {
            return;
        }
        let layer_bit = 1u128.checked_shl(self.layer as u32).unwrap_or(0);
        let kinds = [(self.seq.recalled, false), (self.seq.synthesised, true)];
        let seen = kinds.into_iter().filter(|(kind, _)| kind.layers & layer_bit != 0);
        let pages = seen.flat_map(|(kind, biased)| kind.pages.iter().map(move |it| (it, biased)));
        for (shown, biased) in pages {
            let head = pool.head(shown.page, page_layer, self.kv_head);
            let (biases, open) = if biased {
                let biases = &pool.biases(shown.page, page_layer).0;
                (biases, unmasked_entries(biases))
            } else {
                (NO_BIASES, u32::MAX)
            };
            let mut bits = u64::from(shown.entries & open);
            while bits != 0 {
                let first = bits.trailing_zeros() as usize;
                let end = first + (bits >> first).trailing_ones() as usize;
                spans.push(Span { head, entries: first..end, start: None, biases });
                bits &= u64::MAX << end;
            }
        }
    }

    #[inline(always)]
    fn by_tiles<S: Simd, const TILE: usize>(mut self, simd: S) {
        let (spec, all_queries, cache_index) = (self.spec, self.queries, self.cache_index);
        let kind = spec.layers[self.layer];
        let HeadShape { kv_heads, head_dim } = spec.heads_of(kind);
        let group = spec.heads / kv_heads;
        let (first_head, count) = (self.kv_head * group, self.out.len() * group);
        let mut spans = Vec::new();
        let mut scores: Vec<[Scores; TILE]> = Vec::new();
        for first in (0..count).step_by(TILE) {
            // Token, and head within the group. The last tile repeats its last query.
            let members: [(usize, usize); TILE] = from_fn(|q| {
                let query = (first + q).min(count - 1);
                (query / group, query % group)
            });
            let queries = members.map(|(token, head)| {
                &all_queries[(token * spec.heads + first_head + head) * head_dim..][..head_dim]
            });
            let seen = members.map(|(token, _)| visible(spec, kind, cache_index + token));
            self.find_spans(seen[0].start..seen[TILE - 1].end, &mut spans);

            scores.clear();
            for (index, span) in spans.iter().enumerate() {
                if let (0, Some(next)) = (first, spans.get(index + 1)) {
                    prefetch(next.head.as_ptr().cast(), size_of_val(next.head));
                }
                scores.push(score(simd, span, queries, &seen));
            }
            let mut totals = [0.0; TILE];
            for q in 0..TILE {
                let sink = self.sinks.map(|sinks| sinks[first_head + members[q].1]);
                totals[q] = exponentiate(simd, &mut scores, q, sink.unwrap_or(f32::NEG_INFINITY));
            }

            for part in 0..head_dim.div_ceil(LINE) {
                let mut sums = [[simd.splat(0.0); 2]; TILE];
                for (span, weights) in spans.iter().zip(&scores) {
                    let weights: [&[f32]; TILE] =
                        from_fn(|q| &weights[q].as_flattened()[span.entries.clone()]);
                    let values = &span.head[head_dim + part * PAGE_TOKENS..][span.entries.clone()];
                    sums = weighted_sum(simd, sums, weights, values);
                }
                for q in 0..TILE {
                    let (token, head) = members[q];
                    let out = &mut self.out[token][head * head_dim..][part * LINE..head_dim];
                    for (out, sum) in out.chunks_mut(LANES).zip(sums[q]) {
                        simd.store_part(simd.div(sum, simd.splat(totals[q])), out);
                    }
                }
            }
        }
    }
}

/// Each query's scaled scores for a span; minus infinity for entries that it does not see.
#[inline(always)]
fn score<S: Simd, E: Element, const TILE: usize>(
    simd: S,
    span: &Span<'_, E>,
    queries: [&[f32]; TILE],
    seen: &[Range<usize>; TILE],
) -> [Scores; TILE] {
    let head_dim = queries[0].len();
    let scale = simd.splat((head_dim as f32).sqrt().recip());
    let dots = weighted_sum(simd, [[simd.splat(0.0); 2]; TILE], queries, &span.head[..head_dim]);
    let mut scores = [[[0.0; LANES]; 2]; TILE];
    for q in 0..TILE {
        for half in 0..2 {
            let biases = simd.load(&span.biases[half]);
            scores[q][half] = simd.store(simd.mul_add(dots[q][half], scale, biases));
        }
    }
    for q in 0..TILE {
        let shown = span.start.map_or(span.entries.clone(), |start| entries_of(&seen[q], start));
        let scores = scores[q].as_flattened_mut();
        scores[..shown.start].fill(f32::NEG_INFINITY);
        scores[shown.end..].fill(f32::NEG_INFINITY);
    }
    scores
}

/// Turns query `q`'s scores into a softmax's numerators, and returns its denominator.
#[inline(always)]
fn exponentiate<S: Simd, const TILE: usize>(
    simd: S,
    scores: &mut [[Scores; TILE]],
    q: usize,
    sink: f32,
) -> f32 {
    let mut peaks = simd.splat(sink);
    for span in scores.iter() {
        peaks = simd.max(peaks, simd.max(simd.load(&span[q][0]), simd.load(&span[q][1])));
    }
    let peak = simd.largest(peaks);
    let mut totals = simd.splat(0.0);
    for span in scores.iter_mut() {
        for half in &mut span[q] {
            let weights = simd.exp(simd.sub(simd.load(half), simd.splat(peak)));
            totals = simd.add(totals, weights);
            *half = simd.store(weights);
        }
    }
    simd.sum(totals) + (sink - peak).exp()
}

/// Adds the lines to each query's sums, under that query's weight for each line.
#[inline(always)]
fn weighted_sum<S: Simd, E: Element, const TILE: usize>(
    simd: S,
    mut sums: [[S::Floats; 2]; TILE],
    mut weights: [&[f32]; TILE],
    lines: &[Line<E>],
) -> [[S::Floats; 2]; TILE] {
    for q in 0..TILE {
        weights[q] = &weights[q][..lines.len()];
    }
    for index in 0..lines.len() {
        let line = [E::load(simd, &lines[index].0[0]), E::load(simd, &lines[index].0[1])];
        for q in 0..TILE {
            let weight = simd.splat(weights[q][index]);
            for half in 0..2 {
                sums[q][half] = simd.mul_add(weight, line[half], sums[q][half]);
            }
        }
    }
    sums
}
