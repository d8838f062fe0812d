//! Causal softmax attention, for the teacher's layers and for TPA.
//!
//! It reads `[tokens, W + 2 KV]`: every head's query, then the keys, then the values.

use std::ops::Range;

use super::Frame;
use crate::student::math::{Grid, View, add_product, dot, exp, largest, sum, wide};
use crate::student::parameter::Parameter;

/// Queries whose scores are held at once.
const BLOCK: usize = 32;

pub struct Attention {
    pub kv_heads: usize,
    /// Keys that a query sees, its own included.
    pub window: usize,
    /// `[H]`.
    pub sinks: Option<Parameter>,
}

/// One head of one sequence. The views are `[len, D]`.
struct Head<'a> {
    queries: View<'a>,
    keys: View<'a>,
    values: View<'a>,
    sink: f32,
    window: usize,
}

/// A block of queries' softmax over the keys that any of them sees.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
    /// `[queries, keys]`.
    shares: Grid,
    /// What is left for the sink, for each query.
    sunk: Vec<f32>,
}

impl Head<'_> {
    fn scale(&self) -> f32 {
        (self.queries.shape()[1] as f32).sqrt().recip()
    }

    fn block(&self, first: usize) -> Block {
        let queries = first..self.queries.shape()[0].min(first + BLOCK);
        let keys = (first + 1).saturating_sub(self.window)..queries.end;
        let (mut shares, mut sunk) = (Grid::zeros(queries.len(), keys.len()), Vec::new());
        let (own, seen) = (self.queries.rows(queries.clone()), self.keys.rows(keys.clone()));
        add_product(&mut shares.values, own, seen.t());
        wide!({
            let scale = self.scale();
            for (query, row) in queries.clone().zip(shares.values.chunks_exact_mut(keys.len())) {
                // Nothing after the query is seen, and nothing before its window.
                let start = (query + 1).saturating_sub(self.window) - keys.start;
                let end = query + 1 - keys.start;
                row[..start].fill(0.0);
                row[end..].fill(0.0);
                let scores = &mut row[start..end];
                let peak = self.sink.max(scale * largest(scores));
                for score in scores.iter_mut() {
                    *score = exp(scale * *score - peak);
                }
                let sink = exp(self.sink - peak);
                let inverse = (sink + sum(scores)).recip();
                for score in scores {
                    *score *= inverse;
                }
                sunk.push(sink * inverse);
            }
        });
        Block { queries, keys, shares, sunk }
    }

    fn forward(&self) -> Grid {
        let [len, size] = self.queries.shape();
        let mut output = Grid::zeros(len, size);
        for (index, out) in output.values.chunks_mut(BLOCK * size).enumerate() {
            let block = self.block(index * BLOCK);
            add_product(out, block.shares.view(), self.values.rows(block.keys.clone()));
        }
        output
    }

    /// The gradients of the queries, keys and values, and of the sink.
    fn backward(&self, to_output: View<'_>) -> ([Grid; 3], f32) {
        let ([len, size], scale) = (self.queries.shape(), self.scale());
        let [mut to_queries, mut to_keys, mut to_values] = [(); 3].map(|()| Grid::zeros(len, size));
        let mut to_sink = 0.0_f32;
        for first in (0..len).step_by(BLOCK) {
            let Block { queries, keys, shares, sunk } = self.block(first);
            let upstream = to_output.rows(queries.clone());
            let mut to_scores = Grid::zeros(queries.len(), keys.len());
            add_product(&mut to_scores.values, upstream, self.values.rows(keys.clone()).t());
            wide!(for (index, sunk) in sunk.iter().enumerate() {
                let (pulls, shares) = (to_scores.row_mut(index), shares.row(index));
                let mean = dot(pulls, shares);
                for (pull, share) in pulls.iter_mut().zip(shares) {
                    *pull = scale * share * (*pull - mean);
                }
                to_sink -= sunk * mean;
            });
            let span = |rows: &Range<usize>| rows.start * size..rows.end * size;
            let (own, seen) = (self.queries.rows(queries.clone()), self.keys.rows(keys.clone()));
            add_product(&mut to_queries.values[span(&queries)], to_scores.view(), seen);
            add_product(&mut to_keys.values[span(&keys)], to_scores.view().t(), own);
            add_product(&mut to_values.values[span(&keys)], shares.view().t(), upstream);
        }
        ([to_queries, to_keys, to_values], to_sink)
    }
}

impl Attention {
    fn head<'a>(
        &self,
        frame: &Frame<'_>,
        input: &'a Grid,
        sequence: usize,
        head: usize,
    ) -> Head<'a> {
        let (heads, size) = (frame.spec.heads, frame.spec.head_dim);
        let rows = input.view().rows(frame.shape.rows(sequence));
        let key = heads + head / (heads / self.kv_heads);
        Head {
            queries: rows.cols(head * size, size),
            keys: rows.cols(key * size, size),
            values: rows.cols((key + self.kv_heads) * size, size),
            sink: self.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks.values[head]),
            window: self.window,
        }
    }

    fn turn(&self, frame: &Frame<'_>, grid: &mut Grid, sense: f32) {
        let turned = (frame.spec.heads + self.kv_heads) * frame.spec.head_dim;
        grid.each_row(|index, row| {
            wide!(frame.rotation.turn_row(index % frame.shape.len, &mut row[..turned], sense));
        });
    }

    /// Gives `[tokens, W]`. It applies RoPE to `input`, which is then its trace.
    pub fn forward(&self, frame: &Frame<'_>, input: &mut Grid) -> Grid {
        self.turn(frame, input, 1.0);
        let (input, shape, heads) = (&*input, frame.shape, frame.spec.heads);
        let results = shape
            .each_head(heads, |sequence, head| self.head(frame, input, sequence, head).forward());
        let mut output = Grid::zeros(shape.tokens(), heads * frame.spec.head_dim);
        output.place_heads(0, shape, &results, |result| result);
        output
    }

    /// Each head must have keys and values of its own, as in TPA.
    pub fn backward(&mut self, frame: &Frame<'_>, input: &Grid, to_output: &Grid) -> Grid {
        let (shape, heads, size) = (frame.shape, frame.spec.heads, frame.spec.head_dim);
        assert_eq!(self.kv_heads, heads);
        let results = shape.each_head(heads, |sequence, head| {
            let upstream = to_output.view().rows(shape.rows(sequence)).cols(head * size, size);
            self.head(frame, input, sequence, head).backward(upstream)
        });
        if let Some(sinks) = self.sinks.as_mut().filter(|sinks| sinks.is_free()) {
            sinks.gradient.fill(0.0);
            for (index, (_, to_sink)) in results.iter().enumerate() {
                sinks.gradient[index % heads] += to_sink;
            }
        }
        let mut to_input = Grid::zeros(shape.tokens(), input.cols);
        for part in 0..3 {
            to_input.place_heads(part * heads * size, shape, &results, |result| &result.0[part]);
        }
        self.turn(frame, &mut to_input, -1.0);
        to_input
    }
}
