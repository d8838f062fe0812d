//! The frozen model's operations, each one node of the graph. Activations are `[tokens, width]`.
//!
//! They are custom because candle's matmul also computes the weight's gradient, and its fused norms
//! and RoPE have no backward pass.

use std::sync::{Arc, Mutex};

use candle_core::{CpuStorage, CustomOp1, CustomOp2, Device, Layout, Result, Shape, Tensor};
use rayon::prelude::*;
use ws_core::{Activation, ModelSpec, Pairing, Rope};
pub use ws_model::student::delta::{add_scaled, dot};

pub fn to_floats(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.detach().flatten_all()?.to_vec1()
}

pub fn tensor(values: Vec<f32>, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::from_vec(values, shape.into(), &Device::Cpu)
}

pub fn indices(values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    Tensor::from_iter(values.into_iter().map(|value| value as u32), &Device::Cpu)
}

/// A node whose value is already known.
struct Computed<F> {
    value: Mutex<Vec<f32>>,
    shape: Shape,
    backward: F,
}

impl<F> Computed<F> {
    /// Moves the value out, since candle runs a node's forward pass only once.
    fn take(&self) -> (CpuStorage, Shape) {
        let mut value = ws_core::lock(&self.value);
        (CpuStorage::F32(std::mem::take(&mut *value)), self.shape.clone())
    }
}

impl<F: Fn(&Tensor, &Tensor) -> Result<Vec<f32>>> CustomOp1 for Computed<F> {
    fn name(&self) -> &'static str {
        "computed"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok(self.take())
    }

    fn bwd(&self, input: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        tensor((self.backward)(input, grad)?, input.shape()).map(Some)
    }
}

impl<F: Fn(&Tensor, &Tensor, &Tensor) -> Result<[Vec<f32>; 2]>> CustomOp2 for Computed<F> {
    fn name(&self) -> &'static str {
        "computed"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok(self.take())
    }

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let [to_first, to_second] = (self.backward)(first, second, grad)?;
        Ok((Some(tensor(to_first, first.shape())?), Some(tensor(to_second, second.shape())?)))
    }
}

/// `value` as a function of `input`. `backward` takes the input and the value's gradient, and gives
/// the input's.
pub fn unary<F>(input: &Tensor, value: Vec<f32>, shape: &[usize], backward: F) -> Result<Tensor>
where
    F: Fn(&Tensor, &Tensor) -> Result<Vec<f32>> + Send + Sync + 'static,
{
    input.apply_op1(Computed { value: Mutex::new(value), shape: shape.into(), backward })
}

/// The same for two inputs.
pub fn binary<F>(
    inputs: [&Tensor; 2],
    value: Vec<f32>,
    shape: &[usize],
    backward: F,
) -> Result<Tensor>
where
    F: Fn(&Tensor, &Tensor, &Tensor) -> Result<[Vec<f32>; 2]> + Send + Sync + 'static,
{
    let node = Computed { value: Mutex::new(value), shape: shape.into(), backward };
    inputs[0].apply_op2(inputs[1], node)
}

/// A linear layer whose weights are not trained.
pub struct FrozenLinear {
    /// `[outputs, inputs]`.
    pub weight: Tensor,
    /// `[outputs]`.
    pub bias: Vec<f32>,
}

impl FrozenLinear {
    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let (weight, outputs) = (self.weight.clone(), self.bias.len());
        let mut value = to_floats(&input.detach().matmul(&weight.t()?)?)?;
        value.chunks_exact_mut(outputs).for_each(|row| add_scaled(row, &self.bias, 1.0));
        unary(input, value, &[input.dim(0)?, outputs], move |_, grad| {
            to_floats(&grad.matmul(&weight)?)
        })
    }
}

pub fn rms_norm(input: &Tensor, gains: &Arc<[f32]>, epsilon: f32) -> Result<Tensor> {
    let (gains, width) = (Arc::clone(gains), gains.len());
    let inverse = move |row: &[f32]| (dot(row, row) / width as f32 + epsilon).sqrt().recip();
    let mut value = to_floats(input)?;
    for row in value.chunks_exact_mut(width) {
        let scale = inverse(row);
        row.iter_mut().zip(gains.iter()).for_each(|(value, gain)| *value *= scale * gain);
    }
    unary(input, value, input.dims(), move |input, grad| {
        let (input, mut grad) = (to_floats(input)?, to_floats(grad)?);
        for (out, row) in grad.chunks_exact_mut(width).zip(input.chunks_exact(width)) {
            let scale = inverse(row);
            out.iter_mut().zip(gains.iter()).for_each(|(out, gain)| *out *= scale * gain);
            // The norm undoes any change along its input.
            let along = dot(out, row) * scale * scale / width as f32;
            add_scaled(out, row, -along);
        }
        Ok(grad)
    })
}

/// From `[tokens, 2 width]`, the gate projection and then the up projection, to `[tokens, width]`.
pub fn activate(input: &Tensor, activation: Activation) -> Result<Tensor> {
    let (slope, limit, shift) = activation_terms(activation);
    let terms = move |gate: f32, up: f32| {
        let gate = gate.min(limit);
        (gate, 1.0 / (1.0 + (-slope * gate).exp()), up.clamp(-limit, limit) + shift)
    };
    let (tokens, width) = (input.dim(0)?, input.dim(1)? / 2);
    let (rows, mut value) = (to_floats(input)?, vec![0.0_f32; tokens * width]);
    value.par_chunks_mut(width).zip(rows.par_chunks(2 * width)).for_each(|(out, row)| {
        for ((out, &gate), &up) in out.iter_mut().zip(row).zip(&row[width..]) {
            let (gate, open, up) = terms(gate, up);
            *out = gate * open * up;
        }
    });
    unary(input, value, &[tokens, width], move |input, grad| {
        let (mut rows, grad) = (to_floats(input)?, to_floats(grad)?);
        rows.par_chunks_mut(2 * width).zip(grad.par_chunks(width)).for_each(|(row, grad)| {
            let (gates, ups) = row.split_at_mut(width);
            for ((to_gate, to_up), &upstream) in gates.iter_mut().zip(ups).zip(grad) {
                let (gate, open, up) = terms(*to_gate, *to_up);
                let steepness = open * (1.0 + slope * gate * (1.0 - open));
                *to_gate = if *to_gate < limit { upstream * up * steepness } else { 0.0 };
                *to_up = if to_up.abs() < limit { upstream * gate * open } else { 0.0 };
            }
        });
        Ok(rows)
    })
}

/// RoPE at each row's position, pairing `i` with `i + head_dim / 2`.
#[derive(Clone)]
pub struct Rotation {
    /// `[rows, pairs]` of scaled sine and cosine.
    sin_cos: Arc<[(f32, f32)]>,
    pairs: usize,
}

impl Rotation {
    pub fn new(rope: &Rope, positions: impl Iterator<Item = f32>) -> Self {
        let angles = positions.flat_map(|at| rope.frequencies.iter().map(move |rate| at * rate));
        let sin_cos =
            angles.map(f32::sin_cos).map(|(sin, cos)| (sin * rope.scale, cos * rope.scale));
        Self { sin_cos: sin_cos.collect(), pairs: rope.frequencies.len() }
    }

    /// Rotates the first `heads` heads of each row.
    pub fn apply(&self, input: &Tensor, heads: usize) -> Result<Tensor> {
        let rotation = self.clone();
        unary(input, self.rotate(input, heads, 1.0)?, input.dims(), move |_, grad| {
            rotation.rotate(grad, heads, -1.0)
        })
    }

    fn rotate(&self, input: &Tensor, heads: usize, sign: f32) -> Result<Vec<f32>> {
        let mut values = to_floats(input)?;
        for (index, row) in values.chunks_exact_mut(input.dim(1)?).enumerate() {
            self.turn_row(index, &mut row[..heads * 2 * self.pairs], sign);
        }
        Ok(values)
    }

    /// Rotates some heads of one row. A `sign` of -1 gives the inverse, for the backward pass.
    #[inline(always)]
    fn turn_row(&self, row: usize, heads: &mut [f32], sign: f32) {
        let sin_cos = &self.sin_cos[row * self.pairs..][..self.pairs];
        for head in heads.chunks_exact_mut(2 * self.pairs) {
            let (first, second) = head.split_at_mut(self.pairs);
            for ((x, y), &(sin, cos)) in first.iter_mut().zip(second).zip(sin_cos) {
                (*x, *y) = (*x * cos - *y * sign * sin, *y * cos + *x * sign * sin);
            }
        }
    }
}

/// Where a checkpoint keeps the query or key row that is `row` once rotary pairs are in halves.
pub fn stored_row(spec: &ModelSpec, row: usize) -> usize {
    let (size, half) = (spec.head_dim, spec.head_dim / 2);
    match spec.rope.pairing {
        Pairing::Halves => row,
        Pairing::Adjacent => row / size * size + row % half * 2 + row % size / half,
    }
}

/// The `active` experts that a router's logits choose, the lowest first among equals.
pub fn choose_experts(logits: &[f32], active: usize) -> Vec<usize> {
    let mut ranked: Vec<usize> = (0..logits.len()).collect();
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    ranked.truncate(active);
    ranked
}

/// The sigmoid's slope, the clamp, and what is added to the up projection.
fn activation_terms(activation: Activation) -> (f32, f32, f32) {
    match activation {
        Activation::SwiGlu => (1.0, f32::INFINITY, 0.0),
        Activation::GeGlu => unreachable!("`Decoder::new` refuses a GELU gate"),
        Activation::ClampedSwiGlu { alpha, limit } => (alpha, limit, 1.0),
    }
}
