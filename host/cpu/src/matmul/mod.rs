//! Products of activations with weight matrices, which are read in place from the file.
//!
//! In decoding, each of the rows read at once walks through its own part of the strip. Hardware
//! prefetchers follow such long runs, and lose track of neighbouring rows read side by side.

mod exact;
mod float;
mod formats;
mod integer;
mod low_bit;
mod quantize;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::ops::Range;

use ws_core::Activation;
use ws_model::{DType, Linear, Matrix};

use self::quantize::{Quantized, UNIT};
use crate::device::{Device, Precision};
use crate::simd::LANES;
use crate::thread_pool::strips;

/// Strips of outputs are a multiple of this wide, which every kernel's tile divides.
const STRIP_STEP: usize = 32;
/// Bytes to prefetch ahead in a run of rows.
const PREFETCH: usize = 1024;
/// Multiplications that make a further task for each thread worthwhile.
const TASK_WORK: usize = 1 << 19;
const MAX_TASKS_PER_THREAD: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Exact,
    Float,
    Integer,
}

/// Activations, in the forms that a product's kernels take.
struct Input<'a> {
    /// Each token's are whole vectors, unless no kernel reads them.
    floats: Cow<'a, [f32]>,
    bytes: Vec<Quantized>,
}

/// One task's share of a product. Kernels add to `out`.
struct Strip<'a> {
    matrix: &'a Matrix,
    /// The matrix row behind the first column of `out`.
    first_row: usize,
    /// `[tokens, width]`.
    out: Vec<&'a mut [f32]>,
}

impl Strip<'_> {
    fn width(&self) -> usize {
        self.out[0].len()
    }

    /// The matrix row behind a column. A tile that overhangs the strip repeats the last one.
    fn row(&self, column: usize) -> usize {
        self.first_row + column.min(self.width() - 1)
    }

    /// Adds a tile's results for one token, less those that overhang.
    #[inline(always)]
    fn add(&mut self, token: usize, column: usize, results: &[f32]) {
        if let Some(out) = self.out.get_mut(token).and_then(|out| out.get_mut(column..)) {
            for (out, result) in out.iter_mut().zip(results) {
                *out += result;
            }
        }
    }

    /// How many bytes ahead to prefetch when reading `tile_rows` rows side by side: whole tiles,
    /// and enough of them to cover the memory's latency.
    fn lookahead(&self, tile_rows: usize) -> usize {
        let (first, second) = (self.matrix.row(self.row(0)), self.matrix.row(self.row(1)));
        let stride = second.as_ptr().addr().saturating_sub(first.as_ptr().addr());
        stride * 4096usize.div_ceil(first.len()).next_multiple_of(tile_rows)
    }
}

impl Device {
    /// Applies each of `linears` to the same `[tokens, inputs]`, giving `[tokens, outputs]` each.
    pub fn project<const N: usize>(&self, input: &[f32], linears: [&Linear; N]) -> [Vec<f32>; N] {
        let tokens = input.len() / linears[0].weight.cols();
        let mut outputs = linears.map(|linear| biases(linear, 0..linear.weight.rows(), tokens));
        if tokens == 0 {
            return outputs;
        }
        let mut tasks = Vec::new();
        for (linear, output) in linears.into_iter().zip(&mut outputs) {
            let matrix = &linear.weight;
            let method = self.method(matrix);
            let width = self.strip_width(matrix, tokens);
            for (index, out) in strips(output, matrix.rows(), width).into_iter().enumerate() {
                tasks.push((method, Strip { matrix, first_row: index * width, out }));
            }
        }
        let input = self.prepare(input, &linears);
        self.thread_pool.for_each(tasks.into_iter(), |(method, strip)| {
            self.multiply(method, strip, &input);
        });
        outputs
    }

    /// The activation of an expert's `[gate, up]` products. A task takes the same
    /// strip of both and activates it, so the whole of `up` is never held.
    pub fn project_gated(
        &self,
        input: &[f32],
        [gate, up]: [&Linear; 2],
        activation: Activation,
    ) -> Vec<f32> {
        let (rows, tokens) = (gate.weight.rows(), input.len() / gate.weight.cols());
        let methods = [gate, up].map(|linear| self.method(&linear.weight));
        if tokens == 0 {
            return Vec::new();
        }
        let mut output = biases(gate, 0..rows, tokens);
        let input = self.prepare(input, &[gate, up]);
        let width = self.strip_width(&gate.weight, tokens);
        let tasks = strips(&mut output, rows, width).into_iter().zip((0..rows).step_by(width));
        self.thread_pool.for_each(tasks, |(mut gates, first_row)| {
            let width = gates[0].len();
            let mut ups = biases(up, first_row..first_row + width, tokens);
            let out = gates.iter_mut().map(|token| &mut **token).collect();
            let strip = Strip { matrix: &gate.weight, first_row, out };
            self.multiply(methods[0], strip, &input);
            let strip =
                Strip { matrix: &up.weight, first_row, out: ups.chunks_mut(width).collect() };
            self.multiply(methods[1], strip, &input);
            for (gates, ups) in gates.into_iter().zip(ups.chunks(width)) {
                self.activate(activation, gates, ups);
            }
        });
        output
    }

    fn prepare<'a>(&self, plain: &'a [f32], linears: &[&Linear]) -> Input<'a> {
        let uses = |method| linears.iter().any(|linear| self.method(&linear.weight) == method);
        let width = linears[0].weight.cols();
        let needs_padding = uses(Method::Exact) && !width.is_multiple_of(LANES);
        Input {
            floats: if needs_padding { exact::pad(plain, width).into() } else { plain.into() },
            bytes: if uses(Method::Integer) { quantize::quantize(self, plain) } else { Vec::new() },
        }
    }

    fn multiply(&self, method: Method, strip: Strip<'_>, input: &Input<'_>) {
        match method {
            Method::Exact => exact::multiply(self.isa, strip, &input.floats),
            Method::Float => float::multiply(self.isa, strip, &input.floats),
            Method::Integer => integer::multiply(self.isa, strip, &input.bytes),
        }
    }

    /// The fast kernels need rows of whole vectors; other widths take the exact path.
    fn method(&self, matrix: &Matrix) -> Method {
        let is_fast = self.precision == Precision::Fast;
        match matrix.dtype() {
            DType::F32 | DType::F16 | DType::BF16 if matrix.cols().is_multiple_of(LANES) => {
                Method::Float
            }
            DType::F32 | DType::F16 | DType::BF16 | DType::Fp8 => Method::Exact,
            _ if is_fast && matrix.cols().is_multiple_of(UNIT) => Method::Integer,
            _ => Method::Exact,
        }
    }

    fn strip_width(&self, matrix: &Matrix, tokens: usize) -> usize {
        let threads = self.thread_pool.threads();
        let work = matrix.rows() * matrix.cols() * tokens;
        let tasks = threads * (work / threads / TASK_WORK).clamp(1, MAX_TASKS_PER_THREAD);
        matrix.rows().div_ceil(tasks).next_multiple_of(STRIP_STEP)
    }
}

/// What the products of these rows are added to: `[tokens, rows]`.
fn biases(linear: &Linear, rows: Range<usize>, tokens: usize) -> Vec<f32> {
    match &linear.bias {
        Some(bias) => bias[rows].repeat(tokens),
        None => vec![0.0; tokens * rows.len()],
    }
}
