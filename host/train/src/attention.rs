//! Attention over cached tokens, a batch's own tokens and synthesised entries, as one node.
//!
//! Below, `Q` is `heads * head_dim`, and `2 KV` is a key and then a value for each KV head.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use rayon::prelude::*;
use ws_core::{CacheKind, ModelSpec};

use crate::ops::{add_scaled, binary, dot, to_floats, unary};

/// Consecutive tokens of one sequence. A batch's tokens and entries are in the order of its spans.
pub struct Span {
    /// The cache's rows for all the tokens before these.
    pub past: Vec<usize>,
    pub len: usize,
    /// For each entry, the token of this span that first sees it; ascending.
    pub entries: Vec<usize>,
}

/// One layer's attention for one batch.
pub struct Attention {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    window: usize,
    sinks: Option<Vec<f32>>,
    /// `[rows, 2 KV]`.
    cache: Arc<Vec<f32>>,
    spans: Arc<[Span]>,
}

/// A span's part of the inputs.
struct View<'a> {
    span: &'a Span,
    /// Its first token's index in the batch.
    first: usize,
    /// `[len][Q]`.
    queries: Vec<&'a [f32]>,
    /// `2 KV` for each token of the past and of the span, then `2 KV + 1` for each entry.
    rows: Vec<&'a [f32]>,
}

impl Attention {
    pub fn new(
        spec: &ModelSpec,
        layer: usize,
        sinks: Option<&[f32]>,
        cache: &Arc<Vec<f32>>,
        spans: &Arc<[Span]>,
    ) -> Self {
        Self {
            heads: spec.heads,
            kv_heads: spec.kv_heads,
            head_dim: spec.head_dim,
            window: if spec.layers[layer] == CacheKind::Window { spec.window } else { usize::MAX },
            sinks: sinks.map(<[f32]>::to_vec),
            cache: Arc::clone(cache),
            spans: Arc::clone(spans),
        }
    }

    /// From `[tokens, Q + 2 KV]`, whose queries are already scaled, to `[tokens, Q]`. `entries` is
    /// `[entries, 2 KV + 1]`, each ending with the bias of its scores.
    pub fn apply(self, tokens: &Tensor, entries: Option<&Tensor>) -> Result<Tensor> {
        let shape = [tokens.dim(0)?, self.widths().0];
        let Some(entries) = entries else {
            let value = self.forward(&to_floats(tokens)?, &[]);
            return unary(tokens, value, &shape, move |tokens, gradient| {
                let [to_tokens, _] = self.backward(&to_floats(tokens)?, &[], &to_floats(gradient)?);
                Ok(to_tokens)
            });
        };
        let value = self.forward(&to_floats(tokens)?, &to_floats(entries)?);
        binary([tokens, entries], value, &shape, move |tokens, entries, gradient| {
            Ok(self.backward(&to_floats(tokens)?, &to_floats(entries)?, &to_floats(gradient)?))
        })
    }

    /// `Q` and `2 KV`.
    fn widths(&self) -> (usize, usize) {
        (self.heads * self.head_dim, 2 * self.kv_heads * self.head_dim)
    }

    /// Where a query head's key and value start in a row.
    fn offsets(&self, head: usize) -> (usize, usize) {
        let key = head / (self.heads / self.kv_heads) * self.head_dim;
        (key, key + self.kv_heads * self.head_dim)
    }

    fn views<'a>(&'a self, tokens: &'a [f32], entries: &'a [f32]) -> Vec<View<'a>> {
        let (q_dim, kv_dim) = self.widths();
        let mut tokens = tokens.chunks_exact(q_dim + kv_dim).map(|token| token.split_at(q_dim));
        let mut entries = entries.chunks_exact(kv_dim + 1);
        let (mut views, mut first) = (Vec::new(), 0);
        for span in self.spans.iter() {
            let (queries, own): (Vec<&[f32]>, Vec<&[f32]>) = tokens.by_ref().take(span.len).unzip();
            let past = span.past.iter().map(|&row| &self.cache[row * kv_dim..][..kv_dim]);
            let rows = past.chain(own).chain(entries.by_ref().take(span.entries.len())).collect();
            views.push(View { span, first, queries, rows });
            first += span.len;
        }
        views
    }

    /// The KV rows that one head of one token attends to, each with its softmax probability.
    fn probs(&self, view: &View<'_>, token: usize, head: usize) -> Vec<(usize, f32)> {
        let (size, kv_dim, (key, _)) = (self.head_dim, self.widths().1, self.offsets(head));
        let (past, query) = (view.span.past.len(), &view.queries[token][head * size..][..size]);
        let (end, real) = (past + token + 1, past + view.span.len);
        // The mask is causal. A layer that was given no entries has no rows for them.
        let made = view.span.entries.partition_point(|&step| step <= token);
        let seen =
            (end.saturating_sub(self.window)..end).chain(real..view.rows.len().min(real + made));
        let score = |row: &[f32]| {
            dot(query, &row[key..][..size]) + row.get(kv_dim).copied().unwrap_or_default()
        };
        let mut probs: Vec<(usize, f32)> = seen.map(|row| (row, score(view.rows[row]))).collect();

        let sink = self.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let peak = probs.iter().fold(sink, |peak, &(_, score)| peak.max(score));
        probs.iter_mut().for_each(|(_, score)| *score = (*score - peak).exp());
        let total = probs.iter().fold((sink - peak).exp(), |total, &(_, prob)| total + prob);
        probs.iter_mut().for_each(|(_, prob)| *prob /= total);
        probs
    }

    fn forward(&self, tokens: &[f32], entries: &[f32]) -> Vec<f32> {
        let (size, q_dim) = (self.head_dim, self.widths().0);
        let attend = |view: &View<'_>| {
            let mut outputs = vec![0.0_f32; view.span.len * q_dim];
            outputs.par_chunks_mut(q_dim).enumerate().for_each(|(token, output)| {
                for (head, out) in output.chunks_exact_mut(size).enumerate() {
                    let (_, value) = self.offsets(head);
                    for (row, prob) in self.probs(view, token, head) {
                        add_scaled(out, &view.rows[row][value..][..size], prob);
                    }
                }
            });
            outputs
        };
        self.views(tokens, entries).par_iter().map(attend).collect::<Vec<_>>().concat()
    }

    /// The gradients of `tokens` and `entries`.
    fn backward(&self, tokens: &[f32], entries: &[f32], gradient: &[f32]) -> [Vec<f32>; 2] {
        let (q_dim, kv_dim) = self.widths();
        let views = self.views(tokens, entries);
        let parts: Vec<_> =
            views.par_iter().map(|view| self.span_backward(view, gradient)).collect();
        let mut to_tokens = Vec::with_capacity(tokens.len());
        let mut to_entries = Vec::with_capacity(entries.len());
        for (view, [to_queries, to_rows]) in views.iter().zip(parts) {
            let (own, made) = to_rows.split_at(view.span.len * (kv_dim + 1));
            for (query, row) in to_queries.chunks_exact(q_dim).zip(own.chunks_exact(kv_dim + 1)) {
                to_tokens.extend_from_slice(query);
                to_tokens.extend_from_slice(&row[..kv_dim]);
            }
            to_entries.extend_from_slice(made);
        }
        [to_tokens, to_entries]
    }

    /// The gradients of a span's queries, and `2 KV + 1` for each of its rows after the past.
    fn span_backward(&self, view: &View<'_>, gradient: &[f32]) -> [Vec<f32>; 2] {
        let (size, past, (q_dim, kv_dim)) = (self.head_dim, view.span.past.len(), self.widths());
        let mut to_queries = vec![0.0_f32; view.span.len * q_dim];
        let mut to_rows = vec![0.0_f32; (view.rows.len() - past) * (kv_dim + 1)];
        for (index, to_query) in to_queries.chunks_exact_mut(size).enumerate() {
            let (token, head) = (index / self.heads, index % self.heads);
            let (key, value) = self.offsets(head);
            let query = &view.queries[token][head * size..][..size];
            let upstream = &gradient[view.first * q_dim + index * size..][..size];
            let probs = self.probs(view, token, head);
            let to_prob =
                |&(row, _): &(usize, f32)| dot(upstream, &view.rows[row][value..][..size]);
            let to_probs: Vec<f32> = probs.iter().map(to_prob).collect();
            let mean: f32 =
                probs.iter().zip(&to_probs).map(|(&(_, prob), to_prob)| prob * to_prob).sum();
            for (&(row, prob), to_prob) in probs.iter().zip(to_probs) {
                let to_score = prob * (to_prob - mean);
                add_scaled(to_query, &view.rows[row][key..][..size], to_score);
                if let Some(own) = row.checked_sub(past) {
                    let to_row = &mut to_rows[own * (kv_dim + 1)..][..kv_dim + 1];
                    add_scaled(&mut to_row[key..][..size], query, to_score);
                    add_scaled(&mut to_row[value..][..size], upstream, prob);
                    to_row[kv_dim] += to_score;
                }
            }
        }
        [to_queries, to_rows]
    }
}
