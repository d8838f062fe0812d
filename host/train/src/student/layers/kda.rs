//! KDA, between its layer's input and output projections.
//!
//! It reads `[tokens, 3 W + 2 D + H]`: queries, keys and values, the narrow halves of the forget
//! gate and the output gate, and the strengths.

use super::kda_head::{Head, HeadPulls, HeadTrace, Patch};
use super::{Frame, Projection};
use crate::student::math::{Grid, add_scaled};
use crate::student::parameter::{Kind, Parameter};

/// The fields are those of [`ws_model::student::Kda`].
pub struct Kda {
    forget_out: Projection,
    gate_out: Projection,
    convolution: Parameter,
    forget_bias: Parameter,
    log_rates: Parameter,
    norm: Parameter,
}

pub struct KdaTrace {
    /// The forget gate's and the output gate's logits: `[tokens, W]`.
    gates: [Grid; 2],
    heads: Vec<HeadTrace>,
}

impl Kda {
    pub fn new(name: &str, kda: &ws_model::student::Kda) -> Self {
        let name = |part: &str| format!("{name}.{part}");
        let vector =
            |part: &str, values: &[f32]| Parameter::new(name(part), Kind::Vector, values.to_vec());
        Self {
            forget_out: Projection::new(&name("forget_out"), Kind::Output, &[&kda.forget_out]),
            gate_out: Projection::new(&name("gate_out"), Kind::Output, &[&kda.gate_out]),
            convolution: vector("convolution", &kda.convolution),
            forget_bias: vector("forget_bias", &kda.forget_bias),
            log_rates: vector("log_rates", &kda.log_rates),
            norm: vector("norm", &kda.norm),
        }
    }

    pub fn store(&self, kda: &mut ws_model::student::Kda) {
        self.forget_out.store([&mut kda.forget_out]);
        self.gate_out.store([&mut kda.gate_out]);
        kda.convolution.clone_from(&self.convolution.values);
        kda.forget_bias.clone_from(&self.forget_bias.values);
        kda.log_rates.clone_from(&self.log_rates.values);
        kda.norm.clone_from(&self.norm.values);
    }

    pub fn parameters(&mut self) -> impl Iterator<Item = &mut Parameter> {
        let vectors =
            [&mut self.convolution, &mut self.forget_bias, &mut self.log_rates, &mut self.norm];
        self.forget_out.parameters().chain(self.gate_out.parameters()).chain(vectors)
    }

    fn head<'a>(
        &'a self,
        frame: &Frame<'_>,
        input: &'a Grid,
        gates: &'a [Grid; 2],
        sequence: usize,
        head: usize,
    ) -> Head<'a> {
        let (size, width) = (frame.spec.head_dim, self.forget_bias.values.len());
        let (row, col) = (sequence * frame.shape.len, head * size);
        let count = self.convolution.values.len() / (3 * width);
        let taps = [0, 1, 2].map(|part| {
            let stored = &self.convolution.values[(part * width + col) * count..];
            let tap = |index: usize| stored[index % size * count + count - 1 - index / size];
            Grid { values: (0..count * size).map(tap).collect(), cols: size }
        });
        Head {
            len: frame.shape.len,
            parts: [0, 1, 2].map(|part| Patch { grid: input, row, col: part * width + col, size }),
            forget: Patch { grid: &gates[0], row, col, size },
            gate: Patch { grid: &gates[1], row, col, size },
            strength: Patch { grid: input, row, col: 3 * width + 2 * size + head, size: 1 },
            taps,
            forget_bias: &self.forget_bias.values[col..][..size],
            rate: self.log_rates.values[head].exp(),
            gains: &self.norm.values,
            epsilon: frame.spec.norm_eps,
        }
    }

    /// `[tokens, W]`.
    pub fn forward(&self, frame: &Frame<'_>, input: &Grid) -> (Grid, KdaTrace) {
        let (shape, heads, size) = (frame.shape, frame.spec.heads, frame.spec.head_dim);
        let gates = [
            self.forget_out.forward(input.view().cols(3 * heads * size, size)),
            self.gate_out.forward(input.view().cols((3 * heads + 1) * size, size)),
        ];
        let results = shape.each_head(heads, |sequence, head| {
            self.head(frame, input, &gates, sequence, head).forward()
        });
        let mut output = Grid::zeros(shape.tokens(), heads * size);
        output.place_heads(0, shape, &results, |result| &result.0);
        (output, KdaTrace { gates, heads: results.into_iter().map(|result| result.1).collect() })
    }

    pub fn backward(
        &mut self,
        frame: &Frame<'_>,
        input: &Grid,
        trace: KdaTrace,
        to_output: &Grid,
    ) -> Grid {
        let (shape, heads, size) = (frame.shape, frame.spec.heads, frame.spec.head_dim);
        let width = heads * size;
        let results = shape.each_head(heads, |sequence, head| {
            let pulls =
                Patch { grid: to_output, row: sequence * shape.len, col: head * size, size };
            let own = &trace.heads[sequence * heads + head];
            self.head(frame, input, &trace.gates, sequence, head).backward(own, pulls)
        });
        if self.norm.is_free() {
            self.gather(&results);
        }

        let [mut to_forget, mut to_gate] = trace.gates;
        to_forget.place_heads(0, shape, &results, |result| &result.forget);
        to_gate.place_heads(0, shape, &results, |result| &result.gate);
        let to_forget = self.forget_out.backward(input.view().cols(3 * width, size), &to_forget);
        let to_gate = self.gate_out.backward(input.view().cols(3 * width + size, size), &to_gate);
        let mut to_input = Grid::build(shape.tokens(), input.cols, |index, row| {
            row[3 * width..][..size].copy_from_slice(to_forget.row(index));
            row[3 * width + size..][..size].copy_from_slice(to_gate.row(index));
        });
        for part in 0..3 {
            to_input.place_heads(part * width, shape, &results, |result| &result.parts[part]);
        }
        to_input.place_heads(3 * width + 2 * size, shape, &results, |result| &result.strength);
        to_input
    }

    /// Sums the vectors' gradients over sequences and heads.
    fn gather(&mut self, results: &[HeadPulls]) {
        let Self { convolution, forget_bias, log_rates, norm, .. } = self;
        let [to_taps, to_bias, to_rates, to_gains] = [convolution, forget_bias, log_rates, norm]
            .map(|vector| {
                vector.gradient.fill(0.0);
                &mut vector.gradient
            });
        let (heads, size) = (to_rates.len(), to_gains.len());
        for (index, result) in results.iter().enumerate() {
            let head = index % heads;
            to_rates[head] += result.log_rate;
            add_scaled(to_gains, &result.gains, 1.0);
            add_scaled(&mut to_bias[head * size..][..size], &result.forget_bias, 1.0);
            for (part, taps) in result.taps.iter().enumerate() {
                let count = taps.rows();
                let stored = &mut to_taps[(part * heads + head) * size * count..];
                for (index, pull) in taps.values.iter().enumerate() {
                    stored[index % size * count + count - 1 - index / size] += pull;
                }
            }
        }
    }
}
