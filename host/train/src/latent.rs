//! The workspace's arithmetic on batches, with gradients. It mirrors [`ws_core::Workspace`], whose
//! comments name the sizes.

use candle_core::{D, Result, Tensor};
use candle_nn::ops::{sigmoid, softmax};
use ws_core::WORKSPACE_EPS;

use crate::ops::{indices, tensor};

/// Backpropagation is truncated after this many slot updates, to bound the graph's depth.
const BPTT_STEPS: usize = 24;

/// A workspace with an adapter.
pub struct WorkspaceTensors {
    iterations: usize,
    probes: Tensor,
    initial: Tensor,
    query: Tensor,
    update: Tensor,
    update_bias: Tensor,
    mix: Tensor,
    projector: Tensor,
    head_scale: Tensor,
    entry_bias: Tensor,
    pub logit_bias: Tensor,
    delta_in: Tensor,
    delta_gate: Tensor,
    delta_gate_bias: Tensor,
    delta_out: Tensor,
    layer_gate: Tensor,
}

/// `weight · input`, along the last of three axes.
fn project(input: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let (first, second, width) = input.dims3()?;
    let rows = input.reshape((first * second, width))?.matmul(&weight.t()?)?;
    rows.reshape((first, second, weight.dim(0)?))
}

fn rms_norm(input: &Tensor) -> Result<Tensor> {
    let square = input.sqr()?.mean_keepdim(D::Minus1)?.affine(1.0, f64::from(WORKSPACE_EPS))?;
    input.broadcast_div(&square.sqrt()?)
}

impl WorkspaceTensors {
    /// Takes tensors in the order and shapes of [`ws_core::Workspace::tensors`].
    pub fn new(tensors: &[Tensor], iterations: usize) -> Self {
        let mut tensors = tensors.iter().cloned();
        let mut next = || tensors.next().expect("a workspace with an adapter has 15 tensors");
        Self {
            iterations,
            probes: next(),
            initial: next(),
            query: next(),
            update: next(),
            update_bias: next(),
            mix: next(),
            projector: next(),
            head_scale: next(),
            entry_bias: next(),
            logit_bias: next(),
            delta_in: next(),
            delta_gate: next(),
            delta_gate_bias: next(),
            delta_out: next(),
            layer_gate: next(),
        }
    }

    /// `[steps, S, D]`: the slots before each step of each span, from each step's `[hooks, H]`.
    pub fn slots(&self, spans: &[Vec<&[f32]>]) -> Result<Tensor> {
        let (hooks, probe_dim, hidden) = self.probes.dims3()?;
        let (count, longest) = (spans.len(), spans.iter().map(Vec::len).max().unwrap_or(1));
        // [hooks, longest, count, H]. Shorter spans are padded with zeros, which are ignored.
        let mut residuals = vec![0.0_f32; hooks * longest * count * hidden];
        let mut rows = Vec::new();
        for (span, steps) in spans.iter().enumerate() {
            for (step, hooked) in steps.iter().enumerate() {
                let row = step * count + span;
                rows.push(row);
                for (hook, residual) in hooked.chunks_exact(hidden).enumerate() {
                    let at = (hook * longest * count + row) * hidden;
                    residuals[at..at + hidden].copy_from_slice(residual);
                }
            }
        }
        let residuals = rms_norm(&tensor(residuals, (hooks, longest * count, hidden))?)?;
        let candidates = residuals.matmul(&self.probes.t()?)?.transpose(0, 1)?.contiguous()?;
        let candidates = candidates.reshape((longest, count, hooks, probe_dim))?;

        let mut slots = self.initial.broadcast_left(count)?.contiguous()?;
        let mut history = vec![slots.clone()];
        for step in 1..longest {
            if step.is_multiple_of(BPTT_STEPS) {
                slots = slots.detach();
            }
            let candidates = candidates.get(step - 1)?;
            for _ in 0..self.iterations {
                slots = self.iterate(&slots, &candidates)?;
            }
            history.push(slots.clone());
        }
        Tensor::cat(&history, 0)?.contiguous()?.index_select(&indices(rows)?, 0)
    }

    /// One round of slot attention: `[spans, S, D]` updated from the candidates
    /// `[spans, hooks, P]`.
    fn iterate(&self, slots: &Tensor, candidates: &Tensor) -> Result<Tensor> {
        let (probe_dim, slot_dim) = self.query.dims2()?;
        let states = rms_norm(&slots.broadcast_add(&self.initial)?)?;
        // [spans, S, hooks]. The softmax runs over slots.
        let scores = project(&states, &self.query)?.matmul(&candidates.t()?)?;
        let shares = softmax(&scores.affine((probe_dim as f64).sqrt().recip(), 0.0)?, 1)?;
        let totals = shares.sum_keepdim(2)?.affine(1.0, f64::from(WORKSPACE_EPS))?;
        let blends = shares.broadcast_div(&totals)?.matmul(candidates)?;
        let sums = project(&Tensor::cat(&[&blends, &states], 2)?, &self.update)?;
        let sums = sums.broadcast_add(&self.update_bias)?;
        let change = sums.narrow(2, slot_dim, slot_dim)?.tanh()?.sub(slots)?;
        slots.add(&sigmoid(&sums.narrow(2, 0, slot_dim)?)?.mul(&change)?)
    }

    /// `[steps, nvirt, D]`: each entry's blend of `[steps, S, D]`.
    pub fn blends(&self, slots: &Tensor) -> Result<Tensor> {
        self.mix.broadcast_left(slots.dim(0)?)?.contiguous()?.matmul(slots)
    }

    /// `[steps * nvirt, 2 KV]`: a hook's entries before RoPE.
    pub fn entries(&self, hook: usize, blends: &Tensor) -> Result<Tensor> {
        let (projectors, width, slot_dim) = self.projector.dims3()?;
        let heads = self.head_scale.dim(1)?;
        // There are usually more entries than columns, so the scale goes on the projector.
        let by_head =
            self.projector.get(hook % projectors)?.reshape((heads, width / heads * slot_dim))?;
        let projector = by_head.broadcast_mul(&self.head_scale.get(hook)?.unsqueeze(1)?)?;
        let entries = project(blends, &projector.reshape((width, slot_dim))?)?;
        entries.broadcast_add(&self.entry_bias.get(hook)?)?.flatten_to(1)
    }

    /// `[steps, R]`: how open each rank of a hook's delta is, from the mean slots, `[steps, D]`.
    pub fn delta_gates(&self, hook: usize, means: &Tensor) -> Result<Tensor> {
        let sums = means.matmul(&self.delta_gate.get(hook)?.t()?)?;
        let gates = sigmoid(&sums.broadcast_add(&self.delta_gate_bias.get(hook)?)?)?;
        gates.broadcast_mul(&self.layer_gate.narrow(0, hook, 1)?)
    }

    /// `[steps, H]`, unclipped.
    pub fn delta(&self, hook: usize, gates: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let reads = residual.matmul(&self.delta_in.get(hook)?.t()?)?;
        reads.mul(gates)?.matmul(&self.delta_out.get(hook)?)
    }
}
