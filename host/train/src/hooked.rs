//! The hooked pass: the steps of several replies at once, each behind its cached prompt.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use ws_core::{CacheKind, ModelSpec};

use crate::HookSettings;
use crate::attention::{Attention, Span};
use crate::corpus::{Corpus, Sequence};
use crate::decoder::{Decoder, Pass};
use crate::latent::WorkspaceTensors;
use crate::ops::{Rotation, indices, tensor};

/// How the adapter acts at one step.
#[derive(Clone, Copy, Default)]
pub struct Gate {
    /// Scales both the entries and the delta, from 0 to 1.
    pub strength: f32,
    /// The entries sit this many positions before the step. In serving it is 0.
    pub age: f32,
    /// Each entry counts as this many more. In serving it is 0.
    pub copies: f32,
}

impl Gate {
    pub fn new(open: bool) -> Self {
        Self { strength: f32::from(u8::from(open)), ..Self::default() }
    }
}

/// Consecutive steps of a sequence. The tokens before them act as the prompt.
pub struct Window<'a> {
    pub seq: &'a Sequence,
    /// The first step's position.
    pub start: usize,
    /// One for each step.
    pub gates: Vec<Gate>,
}

impl Window<'_> {
    pub fn positions(&self) -> std::ops::Range<usize> {
        self.start..self.start + self.gates.len()
    }
}

/// What a hooked pass gives.
pub struct HookedOutput {
    /// `[steps, H]`: what the head reads.
    pub output: Tensor,
    /// The mean squared size of the unclipped deltas, as a share of their residuals'.
    pub delta_size: Tensor,
    /// The mean size of their gates.
    pub openness: Tensor,
}

/// The steps whose gate is not shut.
struct OpenSteps {
    /// `[open, nvirt, D]`.
    blends: Tensor,
    /// For each entry.
    rotation: Rotation,
    /// `[entries, 1]`: added to the adapter's logit bias.
    offsets: Tensor,
}

struct HookedPass<'a> {
    spec: &'a ModelSpec,
    hooking: &'a HookSettings,
    corpus: &'a Corpus,
    latent: &'a WorkspaceTensors,
    spans: Arc<[Span]>,
    open: Option<OpenSteps>,
    /// `[steps, D]`.
    means: Tensor,
    /// `[steps, 1]`.
    strengths: Tensor,
    delta_sizes: Vec<Tensor>,
    openness: Vec<Tensor>,
}

/// Runs the windows, given the slots before each of their steps, `[steps, S, D]`.
pub fn run(
    decoder: &Decoder,
    corpus: &Corpus,
    hooking: &HookSettings,
    latent: &WorkspaceTensors,
    windows: &[Window<'_>],
    slots: &Tensor,
) -> Result<HookedOutput> {
    let (mut tokens, mut strengths, mut spans) = (Vec::new(), Vec::new(), Vec::new());
    let (mut open_steps, mut positions, mut offsets) = (Vec::new(), Vec::new(), Vec::new());
    for window in windows {
        let mut entries = Vec::new();
        for (position, gate) in window.positions().zip(&window.gates) {
            // A shut step's entries would have a bias of minus infinity, so they are left out.
            if gate.strength > 0.0 {
                open_steps.push(tokens.len());
                for _ in 0..hooking.nvirt {
                    entries.push(position - window.start);
                    positions.push(position as f32 - gate.age);
                    offsets.push(gate.strength.ln() + gate.copies.ln_1p());
                }
            }
            tokens.push((window.seq.tokens[position], position));
            strengths.push(gate.strength);
        }
        let past = window.seq.nodes[..window.start].to_vec();
        spans.push(Span { past, len: window.gates.len(), entries });
    }
    let open = if open_steps.is_empty() {
        None
    } else {
        Some(OpenSteps {
            blends: latent.blends(&slots.index_select(&indices(open_steps)?, 0)?)?,
            offsets: tensor(offsets, (positions.len(), 1))?,
            rotation: Rotation::new(&decoder.spec.rope, positions.into_iter()),
        })
    };
    let mut pass = HookedPass {
        spec: &decoder.spec,
        hooking,
        corpus,
        latent,
        spans: spans.into(),
        open,
        means: slots.mean(1)?,
        strengths: tensor(strengths, (tokens.len(), 1))?,
        delta_sizes: Vec::new(),
        openness: Vec::new(),
    };
    let output = decoder.forward(&tokens, &mut pass)?;
    Ok(HookedOutput {
        output,
        delta_size: Tensor::cat(&pass.delta_sizes, 0)?.mean_all()?,
        openness: Tensor::cat(&pass.openness, 0)?.mean_all()?,
    })
}

impl HookedPass<'_> {
    fn hook_at(&self, layer: usize) -> Option<usize> {
        self.hooking.layers.binary_search(&layer).ok()
    }

    /// `[entries, 2 KV + 1]`, as [`Attention::apply`] takes them. Window layers get none.
    fn entries(&self, layer: usize) -> Result<Option<Tensor>> {
        let hook = self.hook_at(layer).filter(|_| self.spec.layers[layer] == CacheKind::Full);
        let (Some(hook), Some(open)) = (hook, &self.open) else { return Ok(None) };
        let entries = self.latent.entries(hook, &open.blends)?;
        let entries = open.rotation.apply(&entries, self.spec.kv_heads)?;
        let biases = open.offsets.broadcast_add(&self.latent.logit_bias.narrow(0, hook, 1)?)?;
        Tensor::cat(&[&entries, &biases], 1).map(Some)
    }
}

impl Pass for HookedPass<'_> {
    fn attend(&mut self, layer: usize, sinks: Option<&[f32]>, tokens: &Tensor) -> Result<Tensor> {
        Attention::new(self.spec, layer, sinks, &self.corpus.cache[layer], &self.spans)
            .apply(tokens, self.entries(layer)?.as_ref())
    }

    fn hook(&mut self, layer: usize, residual: Tensor) -> Result<Tensor> {
        let Some(hook) = self.hook_at(layer) else { return Ok(residual) };
        let gates = self.latent.delta_gates(hook, &self.means)?;
        let delta = self.latent.delta(hook, &gates.broadcast_mul(&self.strengths)?, &residual)?;
        let limit = f64::from(self.hooking.max_write_ratio);
        // [steps, 1]: the squared ratio of the norms, and what brings that ratio within the limit.
        let size = delta.sqr()?.sum_keepdim(1)?.div(&residual.sqr()?.sum_keepdim(1)?)?;
        let clip = size.maximum(limit * limit)?.sqrt()?.recip()?.affine(limit, 0.0)?;
        self.delta_sizes.push(size);
        self.openness.push(gates.abs()?);
        residual.add(&delta.broadcast_mul(&clip)?)
    }
}
