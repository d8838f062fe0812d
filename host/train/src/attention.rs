//! Attention over cached tokens, a batch's own tokens and synthesised entries, as one node.
//!
//! Below, `Q` is `heads * head_dim`, and `2 KV` is a key and then a value for each KV head.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use rayon::prelude::*;
use ws_core::{CacheKind, ModelSpec};

use crate::ops::{add_scaled, binary, dot, numbers, unary};

/// Consecutive tokens of one text. A batch's tokens, and its entries, are in the order of its runs.
pub struct Run {
    /// The cache's rows for all the tokens before these.
    pub past: Vec<usize>,
    pub len: usize,
    /// For each entry, the token of this run that first sees it; ascending.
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
    runs: Arc<[Run]>,
}

/// A run's part of the inputs.
struct View<'a> {
    run: &'a Run,
    /// Its first token's index in the batch.
    first: usize,
    /// `[len][Q]`.
    queries: Vec<&'a [f32]>,
    /// `2 KV` for each token of the past and of the run, then `2 KV + 1` for each entry.
    rows: Vec<&'a [f32]>,
}

impl Attention {
    pub fn new(
        spec: &ModelSpec,
        layer: usize,
        sinks: Option<&[f32]>,
        cache: &Arc<Vec<f32>>,
        runs: &Arc<[Run]>,
    ) -> Self {
        Self {
            heads: spec.heads,
            kv_heads: spec.kv_heads,
            head_dim: spec.head_dim,
            window: if spec.layers[layer] == CacheKind::Window { spec.window } else { usize::MAX },
            sinks: sinks.map(<[f32]>::to_vec),
            cache: Arc::clone(cache),
            runs: Arc::clone(runs),
        }
    }

    /// From `[tokens, Q + 2 KV]`, whose queries are already scaled, to `[tokens, Q]`. `entries` is
    /// `[entries, 2 KV + 1]`, each ending with the bias of its scores.
    pub fn apply(self, tokens: &Tensor, entries: Option<&Tensor>) -> Result<Tensor> {
        let shape = [tokens.dim(0)?, self.widths().0];
        let Some(entries) = entries else {
            let value = self.forward(&numbers(tokens)?, &[]);
            return unary(tokens, value, &shape, move |tokens, gradient| {
                let [to_tokens, _] = self.backward(&numbers(tokens)?, &[], &numbers(gradient)?);
                Ok(to_tokens)
            });
        };
        let value = self.forward(&numbers(tokens)?, &numbers(entries)?);
        binary([tokens, entries], value, &shape, move |tokens, entries, gradient| {
            Ok(self.backward(&numbers(tokens)?, &numbers(entries)?, &numbers(gradient)?))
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
        let (wide, narrow) = self.widths();
        let mut tokens = tokens.chunks_exact(wide + narrow).map(|token| token.split_at(wide));
        let mut entries = entries.chunks_exact(narrow + 1);
        let (mut views, mut first) = (Vec::new(), 0);
        for run in self.runs.iter() {
            let (queries, own): (Vec<&[f32]>, Vec<&[f32]>) = tokens.by_ref().take(run.len).unzip();
            let past = run.past.iter().map(|&row| &self.cache[row * narrow..][..narrow]);
            let rows = past.chain(own).chain(entries.by_ref().take(run.entries.len())).collect();
            views.push(View { run, first, queries, rows });
            first += run.len;
        }
        views
    }

    /// The rows that one head of one token sees, each with its share of the softmax.
    fn shares(&self, view: &View<'_>, token: usize, head: usize) -> Vec<(usize, f32)> {
        let (size, narrow, (key, _)) = (self.head_dim, self.widths().1, self.offsets(head));
        let (past, query) = (view.run.past.len(), &view.queries[token][head * size..][..size]);
        let (end, real) = (past + token + 1, past + view.run.len);
        // Nothing later is seen. A layer that was given no entries has no rows for them.
        let made = view.run.entries.partition_point(|&step| step <= token);
        let seen =
            (end.saturating_sub(self.window)..end).chain(real..view.rows.len().min(real + made));
        let score = |row: &[f32]| {
            dot(query, &row[key..][..size]) + row.get(narrow).copied().unwrap_or_default()
        };
        let mut shares: Vec<(usize, f32)> = seen.map(|row| (row, score(view.rows[row]))).collect();

        let sink = self.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let peak = shares.iter().fold(sink, |peak, &(_, score)| peak.max(score));
        shares.iter_mut().for_each(|(_, score)| *score = (*score - peak).exp());
        let total = shares.iter().fold((sink - peak).exp(), |total, &(_, share)| total + share);
        shares.iter_mut().for_each(|(_, share)| *share /= total);
        shares
    }

    fn forward(&self, tokens: &[f32], entries: &[f32]) -> Vec<f32> {
        let (size, wide) = (self.head_dim, self.widths().0);
        let attend = |view: &View<'_>| {
            let mut outputs = vec![0.0_f32; view.run.len * wide];
            outputs.par_chunks_mut(wide).enumerate().for_each(|(token, output)| {
                for (head, out) in output.chunks_exact_mut(size).enumerate() {
                    let (_, value) = self.offsets(head);
                    for (row, share) in self.shares(view, token, head) {
                        add_scaled(out, &view.rows[row][value..][..size], share);
                    }
                }
            });
            outputs
        };
        self.views(tokens, entries).par_iter().map(attend).collect::<Vec<_>>().concat()
    }

    /// The gradients of `tokens` and `entries`.
    fn backward(&self, tokens: &[f32], entries: &[f32], gradient: &[f32]) -> [Vec<f32>; 2] {
        let (wide, narrow) = self.widths();
        let views = self.views(tokens, entries);
        let parts: Vec<_> =
            views.par_iter().map(|view| self.run_backward(view, gradient)).collect();
        let mut to_tokens = Vec::with_capacity(tokens.len());
        let mut to_entries = Vec::with_capacity(entries.len());
        for (view, [to_queries, to_rows]) in views.iter().zip(parts) {
            let (own, made) = to_rows.split_at(view.run.len * (narrow + 1));
            for (query, row) in to_queries.chunks_exact(wide).zip(own.chunks_exact(narrow + 1)) {
                to_tokens.extend_from_slice(query);
                to_tokens.extend_from_slice(&row[..narrow]);
            }
            to_entries.extend_from_slice(made);
        }
        [to_tokens, to_entries]
    }

    /// The gradients of a run's queries, and `2 KV + 1` for each of its rows after the past.
    fn run_backward(&self, view: &View<'_>, gradient: &[f32]) -> [Vec<f32>; 2] {
        let (size, past, (wide, narrow)) = (self.head_dim, view.run.past.len(), self.widths());
        let mut to_queries = vec![0.0_f32; view.run.len * wide];
        let mut to_rows = vec![0.0_f32; (view.rows.len() - past) * (narrow + 1)];
        for (index, to_query) in to_queries.chunks_exact_mut(size).enumerate() {
            let (token, head) = (index / self.heads, index % self.heads);
            let (key, value) = self.offsets(head);
            let query = &view.queries[token][head * size..][..size];
            let upstream = &gradient[view.first * wide + index * size..][..size];
            let shares = self.shares(view, token, head);
            let pull = |&(row, _): &(usize, f32)| dot(upstream, &view.rows[row][value..][..size]);
            let pulls: Vec<f32> = shares.iter().map(pull).collect();
            let mean: f32 = shares.iter().zip(&pulls).map(|(&(_, share), pull)| share * pull).sum();
            for (&(row, share), pull) in shares.iter().zip(pulls) {
                let to_score = share * (pull - mean);
                add_scaled(to_query, &view.rows[row][key..][..size], to_score);
                if let Some(own) = row.checked_sub(past) {
                    let to_row = &mut to_rows[own * (narrow + 1)..][..narrow + 1];
                    add_scaled(&mut to_row[key..][..size], query, to_score);
                    add_scaled(&mut to_row[value..][..size], upstream, share);
                    to_row[narrow] += to_score;
                }
            }
        }
        [to_queries, to_rows]
    }
}
