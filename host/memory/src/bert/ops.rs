//! BERT's arithmetic, in F32 on one thread.

use std::f32::consts::FRAC_1_SQRT_2;

/// A matrix inside a slice.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> View<'a> {
    /// Rows that start `stride` values apart.
    pub fn rows(values: &'a [f32], shape: [usize; 2], stride: usize) -> Self {
        assert!(shape[0] > 0 && (shape[0] - 1) * stride + shape[1] <= values.len());
        Self { values, shape, strides: [stride, 1] }
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }
}

/// Adds `scale * a * b` to `out`, whose rows start `stride` values apart.
pub(super) fn add_product(out: &mut [f32], stride: usize, a: View<'_>, b: View<'_>, scale: f32) {
    let ([rows, inner], columns) = (a.shape, b.shape[1]);
    assert!(inner == b.shape[0] && columns <= stride && (rows - 1) * stride + columns <= out.len());
    let ([a_row, a_column], [b_row, b_column]) =
        (a.strides.map(|step| step as isize), b.strides.map(|step| step as isize));
    let (a, b, threads) = (a.values.as_ptr(), b.values.as_ptr(), gemm::Parallelism::None);
    // SAFETY: the assertions above and in `View::rows` keep every index inside its slice, and the
    // rows of `out`, which is borrowed exclusively, do not overlap.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, columns, inner,
            out.as_mut_ptr(), 1, stride as isize, true,
            a, a_column, a_row,
            b, b_column, b_row,
            1.0, scale, false, false, false, threads,
        );
    };
}

pub(super) struct Linear {
    /// `[inputs, outputs]`.
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
}

impl Linear {
    /// From `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn apply(&self, input: &[f32]) -> Vec<f32> {
        let (inputs, outputs) = (self.weight.len() / self.bias.len(), self.bias.len());
        let tokens = input.len() / inputs;
        let mut out = self.bias.repeat(tokens);
        let weight = View::rows(&self.weight, [inputs, outputs], outputs);
        add_product(&mut out, outputs, View::rows(input, [tokens, inputs], inputs), weight, 1.0);
        out
    }
}

pub(super) struct LayerNorm {
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
    pub epsilon: f32,
}

impl LayerNorm {
    /// Normalises each row of `hidden + residual`.
    pub fn apply(&self, mut hidden: Vec<f32>, residual: &[f32]) -> Vec<f32> {
        hidden.iter_mut().zip(residual).for_each(|(value, added)| *value += added);
        let width = self.weight.len();
        for row in hidden.chunks_exact_mut(width) {
            let mean = row.iter().sum::<f32>() / width as f32;
            let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / width as f32;
            let scale = (variance + self.epsilon).sqrt().recip();
            for ((value, weight), bias) in row.iter_mut().zip(&self.weight).zip(&self.bias) {
                *value = (*value - mean) * scale * weight + bias;
            }
        }
        hidden
    }
}

pub(super) fn softmax(row: &mut [f32]) {
    let largest = row.iter().copied().fold(f32::MIN, f32::max);
    row.iter_mut().for_each(|value| *value = (*value - largest).exp());
    let scale = row.iter().sum::<f32>().recip();
    row.iter_mut().for_each(|value| *value *= scale);
}

/// GELU, with erf from Abramowitz and Stegun's formula 7.1.28. It is within about 1e-6, and needs
/// no exponential, so the loop is vectorised.
pub(super) fn gelu(values: &mut [f32]) {
    const SERIES: [f32; 7] =
        [4.30638e-5, 2.765672e-4, 1.520143e-4, 9.270527e-3, 4.228201e-2, 7.052308e-2, 1.0];
    for value in values {
        let x = value.abs() * FRAC_1_SQRT_2;
        let erfc = SERIES.iter().fold(0.0, |sum, term| sum * x + term).powi(16).recip();
        *value = 0.5 * (*value + value.abs() * (1.0 - erfc));
    }
}
