//! The examples, and the cached results of the unhooked model on them.
//!
//! Each distinct prefix is one *node*, so a system prompt is run and stored once.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use rayon::prelude::*;
use serde::Serialize;
use ws_core::{ModelSpec, Token};

use crate::Error;
use crate::attention::{Attention, Span};
use crate::decoder::{Decoder, Pass};
use crate::loss::{Prediction, TOP_K};
use crate::ops::{indices, to_floats};

/// Tokens in one batch of the unhooked pass.
const BATCH_TOKENS: usize = 512;

/// A prompt and what follows it. Neither may be empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Example {
    /// The adapter acts from the last of these tokens on.
    pub prompt: Vec<Token>,
    /// One token for each step.
    pub reply: Vec<Token>,
}

impl Example {
    fn check(&self, spec: &ModelSpec) -> std::result::Result<(), Error> {
        let mut tokens = self.prompt.iter().chain(&self.reply);
        let unknown = tokens.any(|&token| token as usize >= spec.vocab_size);
        if self.prompt.is_empty() || self.reply.is_empty() || unknown {
            let expected =
                "expected each example to have a prompt and a reply, of the model's tokens";
            return Err(Error::Invalid(expected.to_owned()));
        }
        Ok(())
    }
}

/// What an adapter is fitted to and judged on.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Data {
    /// Replies to learn; at least one.
    pub replies: Vec<Example>,
    /// Replies to judge it on.
    pub held_out_replies: Vec<Example>,
    /// Text on which it should change nothing.
    pub anchors: Vec<Example>,
    /// Such text to judge it on.
    pub held_out_anchors: Vec<Example>,
}

impl Data {
    /// Refuses data that has nothing to learn, or an example that the model cannot read.
    pub fn check(&self, spec: &ModelSpec) -> std::result::Result<(), Error> {
        if self.replies.is_empty() {
            return Err(Error::Invalid("expected at least one reply to learn, found none".into()));
        }
        let parts = [&self.replies, &self.held_out_replies, &self.anchors, &self.held_out_anchors];
        parts.into_iter().flatten().try_for_each(|example| example.check(spec))
    }
}

/// An example, with the node of each token but the last.
pub(crate) struct Sequence {
    pub tokens: Vec<Token>,
    pub nodes: Vec<usize>,
    /// The last prompt token's position.
    pub first: usize,
}

impl Sequence {
    /// The positions of the tokens that predict the reply.
    pub fn steps(&self) -> Range<usize> {
        self.first..self.nodes.len()
    }
}

/// The unhooked pass at one node. It is empty unless the node predicts a reply's token.
#[derive(Default)]
pub(crate) struct Step {
    /// `[hooks, hidden]`.
    pub residuals: Vec<f32>,
    pub prediction: Prediction,
}

/// Tokens of one sequence, all of them new nodes.
struct Segment {
    past: Vec<usize>,
    tokens: Vec<Token>,
}

/// A prefix tree of the sequences. Nodes are numbered in the order in which they first appear.
#[derive(Default)]
pub(crate) struct Trie {
    children: HashMap<(Option<usize>, Token), usize>,
    /// For each node, whether it predicts a reply's token.
    predicts: Vec<bool>,
    segments: Vec<Segment>,
}

impl Trie {
    pub fn add(
        &mut self,
        example: &Example,
        spec: &ModelSpec,
    ) -> std::result::Result<Sequence, Error> {
        example.check(spec)?;
        let tokens = [example.prompt.as_slice(), example.reply.as_slice()].concat();
        let (known, mut nodes) = (self.children.len(), Vec::<usize>::new());
        for &token in &tokens[..tokens.len() - 1] {
            let next = self.children.len();
            let node = *self.children.entry((nodes.last().copied(), token)).or_insert(next);
            nodes.push(node);
        }
        for start in
            (nodes.partition_point(|&node| node < known)..nodes.len()).step_by(BATCH_TOKENS)
        {
            let tokens = tokens[start..nodes.len().min(start + BATCH_TOKENS)].to_vec();
            self.segments.push(Segment { past: nodes[..start].to_vec(), tokens });
        }
        let first = example.prompt.len() - 1;
        self.predicts.resize(self.children.len(), false);
        nodes[first..].iter().for_each(|&node| self.predicts[node] = true);
        Ok(Sequence { tokens, nodes, first })
    }

    /// The bytes that [`Trie::run`] keeps.
    pub fn bytes(&self, spec: &ModelSpec, hooks: usize) -> usize {
        let steps = self.predicts.iter().filter(|&&predicts| predicts).count();
        let node = spec.layers.len() * 2 * spec.kv_heads * spec.head_dim;
        4 * (self.predicts.len() * node + steps * (hooks * spec.hidden_size + 2 * TOP_K))
    }

    /// Runs the unhooked pass. `progress` is called with the nodes done and the total.
    pub fn run(
        self,
        decoder: &Decoder,
        hooked: &[usize],
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Corpus> {
        let (spec, total) = (&decoder.spec, self.predicts.len());
        let room = total * 2 * spec.kv_heads * spec.head_dim;
        let cache = spec.layers.iter().map(|_| Arc::new(Vec::with_capacity(room))).collect();
        let mut corpus = Corpus { cache, steps: Vec::with_capacity(total) };
        let mut segments = self.segments.into_iter().peekable();
        while segments.peek().is_some() {
            let (mut tokens, mut spans) = (Vec::<(Token, usize)>::new(), Vec::new());
            while let Some(segment) = segments.next_if(|_| tokens.len() < BATCH_TOKENS) {
                tokens.extend(segment.tokens.iter().copied().zip(segment.past.len()..));
                spans.push(Span {
                    past: segment.past,
                    len: segment.tokens.len(),
                    entries: Vec::new(),
                });
            }
            let done = corpus.steps.len();
            let wanted: Vec<usize> =
                (0..tokens.len()).filter(|row| self.predicts[done + row]).collect();
            corpus.steps.resize_with(done + tokens.len(), Step::default);
            let (cache, steps) = (corpus.cache.as_mut_slice(), &mut corpus.steps[done..]);
            let mut pass =
                UnhookedPass { spec, hooked, spans: spans.into(), wanted: &wanted, cache, steps };
            let output = decoder.forward(&tokens, &mut pass)?;
            if !wanted.is_empty() {
                let output = output.index_select(&indices(wanted.iter().copied())?, 0)?;
                let mut logits = decoder.logits(&output)?;
                let predictions: Vec<Prediction> =
                    logits.par_chunks_mut(spec.vocab_size).map(Prediction::new).collect();
                for (row, prediction) in wanted.iter().zip(predictions) {
                    corpus.steps[done + row].prediction = prediction;
                }
            }
            progress(corpus.steps.len(), total);
        }
        Ok(corpus)
    }
}

/// All that is kept of the unhooked pass.
pub(crate) struct Corpus {
    /// For each layer, `[nodes, 2 KV]` after RoPE.
    pub cache: Vec<Arc<Vec<f32>>>,
    /// For each node.
    pub steps: Vec<Step>,
}

impl Corpus {
    pub fn step(&self, seq: &Sequence, position: usize) -> &Step {
        &self.steps[seq.nodes[position]]
    }
}

struct UnhookedPass<'a> {
    spec: &'a ModelSpec,
    hooked: &'a [usize],
    spans: Arc<[Span]>,
    /// The batch's tokens whose residuals are kept.
    wanted: &'a [usize],
    cache: &'a mut [Arc<Vec<f32>>],
    /// For each of the batch's tokens.
    steps: &'a mut [Step],
}

impl Pass for UnhookedPass<'_> {
    fn attend(&mut self, layer: usize, sinks: Option<&[f32]>, tokens: &Tensor) -> Result<Tensor> {
        // The KV is stored first, because a span's past may lie in an earlier span of this batch.
        let q_dim = self.spec.heads * self.spec.head_dim;
        let cache = Arc::make_mut(&mut self.cache[layer]);
        for token in to_floats(tokens)?.chunks_exact(tokens.dim(1)?) {
            cache.extend_from_slice(&token[q_dim..]);
        }
        Attention::new(self.spec, layer, sinks, &self.cache[layer], &self.spans).apply(tokens, None)
    }

    fn hook(&mut self, layer: usize, residual: Tensor) -> Result<Tensor> {
        if self.hooked.contains(&layer) {
            let (values, width) = (to_floats(&residual)?, self.spec.hidden_size);
            for &row in self.wanted {
                self.steps[row].residuals.extend_from_slice(&values[row * width..][..width]);
            }
        }
        Ok(residual)
    }
}
