//! The operations that work on one token at a time. Activations are `[tokens, width]`.

use ws_core::{Activation, Pairing, Rope};

use crate::device::Device;
use crate::simd::{Kernel, LANES, Simd};

/// Tokens in one task.
const TASK_TOKENS: usize = 16;

/// GELU's tanh approximation is `x * sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x^3))`.
const GELU_SLOPE: f32 = 1.595_769;
const GELU_CUBIC: f32 = 0.044_715;

/// Sums in sixteen lanes, which the compiler can keep in vectors.
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// `out += scale * values`.
pub(crate) fn add_scaled(out: &mut [f32], values: &[f32], scale: f32) {
    for (out, value) in out.iter_mut().zip(values) {
        *out += scale * value;
    }
}

/// `values *= factor`.
pub(crate) fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

pub(crate) fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// The Euclidean length.
pub(crate) fn norm(values: &[f32]) -> f64 {
    // Separate sums let the compiler use vectors.
    let mut sums = [0.0f64; 8];
    let (whole, rest) = values.as_chunks::<8>();
    for part in whole {
        for lane in 0..8 {
            sums[lane] += f64::from(part[lane]) * f64::from(part[lane]);
        }
    }
    let rest: f64 = rest.iter().map(|&value| f64::from(value) * f64::from(value)).sum();
    (sums.iter().sum::<f64>() + rest).sqrt()
}

/// The given tokens, in that order.
pub(crate) fn gather(
    values: &[f32],
    width: usize,
    tokens: impl Iterator<Item = usize>,
) -> Vec<f32> {
    tokens.map(|token| &values[token * width..][..width]).collect::<Vec<_>>().concat()
}

/// Rotates a pair of dimensions by the angle with this sine and cosine.
#[inline]
pub(crate) fn rotate_pair(x: f32, y: f32, (sin, cos): (f32, f32)) -> (f32, f32) {
    (x * cos - y * sin, y * cos + x * sin)
}

/// The RoPE angle of each pair of dimensions, for each token of a step.
pub(crate) struct Rotation {
    /// `[tokens, pairs]` of scaled sine and cosine.
    angles: Vec<(f32, f32)>,
    pairs: usize,
    pairing: Pairing,
}

impl Rotation {
    pub fn new(rope: &Rope, positions: impl Iterator<Item = usize>) -> Self {
        Self::scaled(rope, rope.scale, positions.map(|position| position as f32))
    }

    /// The rotation that moves cached keys by `shift` positions. It has no scale, since the keys
    /// already carry it.
    pub fn shift(rope: &Rope, shift: i32) -> Self {
        Self::scaled(rope, 1.0, [shift as f32].into_iter())
    }

    fn scaled(rope: &Rope, scale: f32, positions: impl Iterator<Item = f32>) -> Self {
        let mut angles = Vec::new();
        for position in positions {
            angles.extend(rope.frequencies.iter().map(|frequency| {
                let (sin, cos) = (position * frequency).sin_cos();
                (sin * scale, cos * scale)
            }));
        }
        Self { angles, pairs: rope.frequencies.len(), pairing: rope.pairing }
    }

    /// Each pair's two dimensions in this checkpoint's heads, and its angle for the first token.
    pub fn first_angles(&self) -> impl Iterator<Item = ([usize; 2], (f32, f32))> {
        (0..self.pairs).map(move |pair| match self.pairing {
            Pairing::Halves => ([pair, self.pairs + pair], self.angles[pair]),
            Pairing::Adjacent => ([2 * pair, 2 * pair + 1], self.angles[pair]),
        })
    }

    fn rotate_head(&self, head: &mut [f32], angles: &[(f32, f32)]) {
        match self.pairing {
            Pairing::Halves => {
                let (first, second) = head.split_at_mut(self.pairs);
                for ((x, y), &angle) in first.iter_mut().zip(second).zip(angles) {
                    (*x, *y) = rotate_pair(*x, *y, angle);
                }
            }
            Pairing::Adjacent => {
                for ([x, y], &angle) in head.as_chunks_mut::<2>().0.iter_mut().zip(angles) {
                    (*x, *y) = rotate_pair(*x, *y, angle);
                }
            }
        }
    }
}

impl Device {
    pub fn rms_norm(&self, input: &[f32], weights: &[f32], epsilon: f32) -> Vec<f32> {
        let width = weights.len();
        let mut output = input.to_vec();
        self.thread_pool.for_each(output.chunks_mut(TASK_TOKENS * width), |tokens| {
            for token in tokens.chunks_exact_mut(width) {
                let mean_square = norm(token).powi(2) / width as f64;
                let scale = (mean_square + f64::from(epsilon)).sqrt().recip() as f32;
                for (value, weight) in token.iter_mut().zip(weights) {
                    *value = *value * scale * weight;
                }
            }
        });
        output
    }

    /// Applies RoPE to `[tokens, heads, head_dim]`.
    pub fn rotate(&self, values: &mut [f32], heads: usize, head_dim: usize, rotation: &Rotation) {
        let (pairs, width) = (rotation.pairs, heads * head_dim);
        let angles = rotation.angles.chunks(TASK_TOKENS * pairs);
        let tasks = values.chunks_mut(TASK_TOKENS * width).zip(angles);
        self.thread_pool.for_each(tasks, |(tokens, angles)| {
            for (token, angles) in tokens.chunks_exact_mut(width).zip(angles.chunks_exact(pairs)) {
                for head in token.chunks_exact_mut(head_dim) {
                    rotation.rotate_head(head, angles);
                }
            }
        });
    }

    /// Turns each value into `cap * tanh(value / cap)`.
    pub fn soft_cap(&self, values: &mut [f32], cap: f32) {
        const TASK_VALUES: usize = 4096;
        self.thread_pool.for_each(values.chunks_mut(TASK_VALUES), |part| {
            part.iter_mut().for_each(|value| *value = cap * (*value / cap).tanh());
        });
    }

    /// Overwrites `gate` with the gated activation of `gate` and `up`, on the calling thread.
    pub fn activate(&self, activation: Activation, gate: &mut [f32], up: &[f32]) {
        self.isa.run(Gating { activation, gate, up });
    }
}

struct Gating<'a> {
    activation: Activation,
    gate: &'a mut [f32],
    up: &'a [f32],
}

impl Kernel for Gating<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (slope, limit, shift) = match self.activation {
            Activation::SwiGlu => (1.0, f32::INFINITY, 0.0),
            Activation::GeGlu => (GELU_SLOPE, f32::INFINITY, 0.0),
            Activation::ClampedSwiGlu { alpha, limit } => (alpha, limit, 1.0),
        };
        for (out, up) in self.gate.chunks_mut(LANES).zip(self.up.chunks(LANES)) {
            let gate = simd.min(simd.splat(limit), simd.load_part(out, 0.0));
            let up = simd.min(simd.splat(limit), simd.load_part(up, 0.0));
            let up = simd.add(simd.max(simd.splat(-limit), up), simd.splat(shift));
            let mut logit = gate;
            if self.activation == Activation::GeGlu {
                let cube = simd.mul(simd.mul(gate, gate), gate);
                logit = simd.add(gate, simd.mul(cube, simd.splat(GELU_CUBIC)));
            }
            let decay = simd.exp(simd.mul(logit, simd.splat(-slope)));
            let gated = simd.div(gate, simd.add(simd.splat(1.0), decay));
            simd.store_part(simd.mul(gated, up), out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Precision;

    #[test]
    fn the_gelu_gate_follows_the_tanh_approximation() {
        let gate: Vec<f32> = (0..203).map(|i| (i as f32 - 101.0).powi(3) / 9000.0).collect();
        for device in Device::each(Precision::Fast) {
            let mut found = gate.clone();
            device.activate(Activation::GeGlu, &mut found, &[2.0; 203]);
            for (&g, &found) in gate.iter().zip(&found) {
                let g = f64::from(g);
                let inner = std::f64::consts::FRAC_2_PI.sqrt() * (g + 0.044_715 * g.powi(3));
                let expected = g * (1.0 + inner.tanh());
                assert!((f64::from(found) - expected).abs() < 1e-5 * expected.abs() + 1e-6, "{g}");
            }
        }
    }

    #[test]
    fn both_activations_follow_their_formulas() {
        let gate: Vec<f32> = (0..203).map(|i| (i as f32 - 101.0).powi(3) / 9000.0).collect();
        let up: Vec<f32> = (0..203).map(|i| (i % 23) as f32 - 11.0).collect();
        let clamped = Activation::ClampedSwiGlu { alpha: 1.5, limit: 7.0 };
        for device in Device::each(Precision::Fast) {
            for activation in [Activation::SwiGlu, clamped] {
                let mut found = gate.clone();
                device.activate(activation, &mut found, &up);
                for i in 0..found.len() {
                    let (g, u) = (f64::from(gate[i]), f64::from(up[i]));
                    let expected = if activation == clamped {
                        g.min(7.0) / (1.0 + (-1.5 * g.min(7.0)).exp()) * (u.clamp(-7.0, 7.0) + 1.0)
                    } else {
                        g / (1.0 + (-g).exp()) * u
                    };
                    let error = (f64::from(found[i]) - expected).abs();
                    assert!(error < 3e-6 * expected.abs() + 1e-9, "{activation:?} of {g} and {u}");
                }
            }
        }
    }
}
