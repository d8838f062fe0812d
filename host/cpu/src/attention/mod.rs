//! Attention over paged KV, with windows, sinks and virtual pages.

mod kernel;
#[cfg(test)]
mod tests;

use half::f16;
use ws_core::{BatchEntry, CacheKind, HeadShape, ModelSpec};

use self::kernel::Attend;
use crate::cache::{Element, Pages, Pool, SynthesisedKv};
use crate::device::{Device, Precision};
use crate::thread_pool::strips;

/// Tokens of one batch entry, for one KV head, in a task.
const TASK_TOKENS: usize = 16;

/// One layer's attention inputs for all the tokens of a step, after RoPE.
pub(crate) struct Heads<'a> {
    pub layer: usize,
    /// `[tokens, heads, head_dim]`.
    pub queries: Vec<f32>,
    /// `[tokens, kv_heads, head_dim]`; empty, like the values, in a layer that shares KV.
    pub keys: Vec<f32>,
    /// `[tokens, kv_heads, head_dim]`.
    pub values: Vec<f32>,
    /// `[heads]`.
    pub sinks: Option<&'a [f32]>,
}

/// The KV of every layer, whatever type it is kept in.
pub(crate) trait Attention: Send {
    /// Bytes in one stored number.
    fn value_bytes(&self) -> usize;

    /// One of the two pools.
    fn pages(&mut self, kind: CacheKind) -> &mut dyn Pages;

    /// Stores an entry in the full-attention pool.
    fn insert(&mut self, entry: SynthesisedKv);

    /// Allocates the pages that a batch uses.
    fn allocate(&mut self, spec: &ModelSpec, batch: &[BatchEntry<'_>]);

    /// Stores the keys and values, then computes attention: `[tokens, heads, head_dim]`.
    fn attend(
        &mut self,
        device: &Device,
        spec: &ModelSpec,
        batch: &[BatchEntry<'_>],
        heads: Heads<'_>,
    ) -> Vec<f32>;
}

pub(crate) fn empty(spec: &ModelSpec, precision: Precision) -> Box<dyn Attention> {
    match precision {
        Precision::Fast => Box::new(Pools::<f16>::new(spec)),
        Precision::F32 => Box::new(Pools::<f32>::new(spec)),
    }
}

struct Pools<E> {
    full: Pool<E>,
    window: Pool<E>,
}

impl<E: Element> Pools<E> {
    fn new(spec: &ModelSpec) -> Self {
        Self { full: Pool::new(spec, CacheKind::Full), window: Pool::new(spec, CacheKind::Window) }
    }

    fn pool(&mut self, kind: CacheKind) -> &mut Pool<E> {
        if kind == CacheKind::Full { &mut self.full } else { &mut self.window }
    }
}

impl<E: Element> Attention for Pools<E> {
    fn value_bytes(&self) -> usize {
        size_of::<E>()
    }

    fn pages(&mut self, kind: CacheKind) -> &mut dyn Pages {
        self.pool(kind)
    }

    fn insert(&mut self, entry: SynthesisedKv) {
        self.full.insert(entry);
    }

    fn allocate(&mut self, spec: &ModelSpec, batch: &[BatchEntry<'_>]) {
        for seq in batch {
            self.full.allocate(spec, seq);
            self.window.allocate(spec, seq);
        }
    }

    fn attend(
        &mut self,
        device: &Device,
        spec: &ModelSpec,
        batch: &[BatchEntry<'_>],
        heads: Heads<'_>,
    ) -> Vec<f32> {
        let Heads { layer, queries, keys, values, sinks } = heads;
        let pool = self.pool(spec.layers[layer]);
        if !spec.shares_kv(layer) {
            pool.write(spec.layer_in_page(layer), batch, &E::narrow(keys), &E::narrow(values));
        }
        let pool = &*pool;

        let HeadShape { kv_heads, head_dim } = spec.heads_of(spec.layers[layer]);
        let width = spec.heads * head_dim;
        let mut output = vec![0.0; queries.len()];
        let (mut queries_left, mut output_left) = (queries.as_slice(), output.as_mut_slice());
        let mut tasks = Vec::new();
        for seq in batch {
            for first in (0..seq.tokens.len()).step_by(TASK_TOKENS) {
                let len = TASK_TOKENS.min(seq.tokens.len() - first) * width;
                let (queries, later_queries) = queries_left.split_at(len);
                let (out, later_output) = output_left.split_at_mut(len);
                (queries_left, output_left) = (later_queries, later_output);
                let cache_index = seq.cache_index + first;
                let groups = strips(out, width, width / kv_heads);
                for (kv_head, out) in groups.into_iter().enumerate() {
                    tasks.push(Attend {
                        spec,
                        pool,
                        layer,
                        seq,
                        cache_index,
                        kv_head,
                        queries,
                        sinks,
                        out,
                    });
                }
            }
        }
        // Later tokens see more keys, and the longest tasks should start first.
        device.thread_pool.for_each(tasks.into_iter().rev(), |task| device.isa.run(task));
        output
    }
}
