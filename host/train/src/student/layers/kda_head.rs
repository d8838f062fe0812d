//! One KDA head over one sequence: the convolution, the gates, the delta rule and the gated norm.

use ws_model::student::UNIT_EPS;
use ws_model::student::delta::Steps;

use super::recurrence::{self, Pulls};
use crate::student::math::{Grid, add_scaled, dot, exp, sigmoid, softplus, wide};

/// A head's columns of a sequence's rows.
#[derive(Clone, Copy)]
pub struct Patch<'a> {
    pub grid: &'a Grid,
    pub row: usize,
    pub col: usize,
    pub size: usize,
}

impl<'a> Patch<'a> {
    #[inline(always)]
    fn at(self, token: usize) -> &'a [f32] {
        &self.grid.row(self.row + token)[self.col..][..self.size]
    }
}

/// A head's inputs and parameters.
pub struct Head<'a> {
    pub len: usize,
    /// Queries, keys and values, before the convolution.
    pub parts: [Patch<'a>; 3],
    pub forget: Patch<'a>,
    pub gate: Patch<'a>,
    /// One column.
    pub strength: Patch<'a>,
    /// `[taps, D]` for each part, the newest token's tap first.
    pub taps: [Grid; 3],
    pub forget_bias: &'a [f32],
    /// `e^A_log`.
    pub rate: f32,
    pub gains: &'a [f32],
    pub epsilon: f32,
}

/// All are `[len, D]`, but for the strengths and the states.
pub struct HeadTrace {
    convolved: [Grid; 3],
    /// After SiLU, and with queries and keys scaled to their lengths.
    parts: [Grid; 3],
    decays: Grid,
    strengths: Vec<f32>,
    starts: Grid,
    /// What the queries read.
    read: Grid,
}

/// The gradients of a [`Head`]'s fields.
pub struct HeadPulls {
    pub parts: [Grid; 3],
    pub forget: Grid,
    pub gate: Grid,
    pub strength: Grid,
    pub taps: [Grid; 3],
    pub forget_bias: Vec<f32>,
    pub log_rate: f32,
    pub gains: Vec<f32>,
}

fn steps<'a>(parts: &'a [Grid; 3], decays: &'a Grid, strengths: &'a [f32]) -> Steps<'a> {
    let [queries, keys, values] = parts.each_ref().map(|part| part.values.as_slice());
    Steps { queries, keys, values, decays: &decays.values, strengths }
}

/// `out += a * b`.
#[inline(always)]
fn add_products(out: &mut [f32], a: &[f32], b: &[f32]) {
    for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
        *out += a * b;
    }
}

#[inline(always)]
fn silu(out: &mut [f32], row: &[f32]) {
    for (out, &value) in out.iter_mut().zip(row) {
        *out = value * sigmoid(value);
    }
}

impl Head<'_> {
    fn zeros(&self) -> Grid {
        Grid::zeros(self.len, self.gains.len())
    }

    /// The length that a part is scaled to; none for the values.
    fn length(&self, part: usize) -> Option<f32> {
        [Some((self.gains.len() as f32).sqrt().recip()), Some(1.0), None][part]
    }

    #[inline(always)]
    fn norm_scale(&self, row: &[f32]) -> f32 {
        (dot(row, row) / row.len() as f32 + self.epsilon).sqrt().recip()
    }

    /// `[len, D]`.
    pub fn forward(&self) -> (Grid, HeadTrace) {
        let mut convolved = [(); 3].map(|()| self.zeros());
        let mut parts = [(); 3].map(|()| self.zeros());
        for (part, (convolved, out)) in convolved.iter_mut().zip(&mut parts).enumerate() {
            wide!(self.convolve(part, convolved, out));
        }
        let (mut decays, rate) = (self.zeros(), self.rate);
        wide!(for token in 0..self.len {
            let inputs = self.forget.at(token).iter().zip(self.forget_bias);
            for (out, (forget, bias)) in decays.row_mut(token).iter_mut().zip(inputs) {
                *out = exp(-rate * softplus(forget + bias));
            }
        });
        let strengths: Vec<f32> =
            (0..self.len).map(|token| sigmoid(self.strength.at(token)[0])).collect();
        let (read, starts) = recurrence::forward(steps(&parts, &decays, &strengths));

        let mut output = self.zeros();
        wide!(for token in 0..self.len {
            let scale = self.norm_scale(read.row(token));
            let inputs = read.row(token).iter().zip(self.gains).zip(self.gate.at(token));
            for (out, ((value, gain), &gate)) in output.row_mut(token).iter_mut().zip(inputs) {
                *out = value * scale * gain * sigmoid(gate);
            }
        });
        (output, HeadTrace { convolved, parts, decays, strengths, starts, read })
    }

    #[inline(always)]
    fn convolve(&self, part: usize, convolved: &mut Grid, output: &mut Grid) {
        let (input, taps, length) = (self.parts[part], &self.taps[part], self.length(part));
        for token in 0..self.len {
            let (row, out) = (convolved.row_mut(token), output.row_mut(token));
            for back in 0..taps.rows().min(token + 1) {
                add_products(row, input.at(token - back), taps.row(back));
            }
            silu(out, row);
            if let Some(length) = length {
                let scale = length / (dot(out, out) + UNIT_EPS).sqrt();
                for value in out {
                    *value *= scale;
                }
            }
        }
    }

    pub fn backward(&self, trace: &HeadTrace, to_output: Patch<'_>) -> HeadPulls {
        let size = self.gains.len();
        let (mut to_read, mut gate, mut gains) = (self.zeros(), self.zeros(), vec![0.0; size]);
        wide!(for token in 0..self.len {
            let outs = [to_read.row_mut(token), gate.row_mut(token), gains.as_mut_slice()];
            self.undo_norm(token, trace.read.row(token), to_output.at(token), outs);
        });

        let inputs = steps(&trace.parts, &trace.decays, &trace.strengths);
        let Pulls { parts: mut to_parts, log_decays: mut forget, strengths: mut strength } =
            recurrence::backward(inputs, &trace.starts, &to_read);
        for (pull, open) in strength.values.iter_mut().zip(&trace.strengths) {
            *pull *= open * (1.0 - open);
        }
        let (mut forget_bias, mut log_rates) = (vec![0.0_f32; size], vec![0.0_f32; size]);
        wide!(for token in 0..self.len {
            let (pulls, rate) = (forget.row_mut(token), self.rate);
            let inputs = self.forget.at(token).iter().zip(self.forget_bias);
            for ((pull, to_rate), (input, bias)) in pulls.iter_mut().zip(&mut log_rates).zip(inputs)
            {
                *to_rate -= *pull * rate * softplus(input + bias);
                *pull *= -rate * sigmoid(input + bias);
            }
            add_scaled(&mut forget_bias, pulls, 1.0);
        });

        let mut parts = [(); 3].map(|()| self.zeros());
        let mut taps = [(); 3].map(|()| Grid::zeros(self.taps[0].rows(), size));
        for (part, (to_input, to_taps)) in parts.iter_mut().zip(&mut taps).enumerate() {
            let (convolved, pulls) = (&trace.convolved[part], &mut to_parts[part]);
            wide!(self.undo_convolution(part, convolved, pulls, to_input, to_taps));
        }
        let log_rate: f32 = log_rates.iter().sum();
        HeadPulls { parts, forget, gate, strength, taps, forget_bias, log_rate, gains }
    }

    /// Sets the gradients of what was read and of the gate, and adds to that of the gains.
    #[inline(always)]
    fn undo_norm(&self, token: usize, read: &[f32], pulls: &[f32], outs: [&mut [f32]; 3]) {
        let ([to_read, to_gate, to_gains], scale) = (outs, self.norm_scale(read));
        let gates = pulls.iter().zip(self.gate.at(token));
        for ((to_read, to_gate), (pull, &gate)) in to_read.iter_mut().zip(&mut *to_gate).zip(gates)
        {
            let open = sigmoid(gate);
            (*to_read, *to_gate) = (pull * open * scale, 1.0 - open);
        }
        add_products(to_gains, to_read, read);
        let inputs = read.iter().zip(self.gains);
        for ((to_read, to_gate), (value, gain)) in to_read.iter_mut().zip(to_gate).zip(inputs) {
            *to_read *= gain;
            *to_gate *= *to_read * value;
        }
        let along = dot(to_read, read) * scale * scale / read.len() as f32;
        add_scaled(to_read, read, -along);
    }

    #[inline(always)]
    fn undo_convolution(
        &self,
        part: usize,
        convolved: &Grid,
        to_output: &mut Grid,
        to_input: &mut Grid,
        to_taps: &mut Grid,
    ) {
        let (input, taps, length) = (self.parts[part], &self.taps[part], self.length(part));
        let mut unscaled = vec![0.0_f32; self.gains.len()];
        for token in 0..self.len {
            let (row, pulls) = (convolved.row(token), to_output.row_mut(token));
            let mut scale = 1.0;
            if let Some(length) = length {
                silu(&mut unscaled, row);
                let square = dot(&unscaled, &unscaled) + UNIT_EPS;
                let along = dot(pulls, &unscaled) / square;
                add_scaled(pulls, &unscaled, -along);
                scale = length / square.sqrt();
            }
            for (pull, &value) in pulls.iter_mut().zip(row) {
                let open = sigmoid(value);
                *pull *= scale * open * (1.0 + value * (1.0 - open));
            }
            for back in 0..taps.rows().min(token + 1) {
                add_products(to_input.row_mut(token - back), pulls, taps.row(back));
                add_products(to_taps.row_mut(back), pulls, input.at(token - back));
            }
        }
    }
}
