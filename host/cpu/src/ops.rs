//! The operations that work on one token at a time. Activations are `[tokens, width]`.

use ws_core::{Activation, Pairing, Rope};

use crate::machine::Machine;
use crate::simd::{Kernel, LANES, Simd};

/// Tokens in one task.
const TASK_TOKENS: usize = 16;

/// `out += scale * values`.
pub(crate) fn add_scaled(out: &mut [f32], values: &[f32], scale: f32) {
    for (out, value) in out.iter_mut().zip(values) {
        *out += scale * value;
    }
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

/// A pair of dimensions, turned by a sine and a cosine.
#[inline]
pub(crate) fn turn(x: f32, y: f32, (sin, cos): (f32, f32)) -> (f32, f32) {
    (x * cos - y * sin, y * cos + x * sin)
}

/// The turn of each pair of dimensions, for each token of a step.
pub(crate) struct Rotation {
    /// `[tokens, pairs]` of scaled sine and cosine.
    turns: Vec<(f32, f32)>,
    pairs: usize,
    pairing: Pairing,
}

impl Rotation {
    pub fn new(rope: &Rope, positions: impl Iterator<Item = usize>) -> Self {
        Self::scaled(rope, rope.scale, positions.map(|position| position as f32))
    }

    /// What moves keys by `shift` positions. They already carry the scale.
    pub fn shift(rope: &Rope, shift: i32) -> Self {
        Self::scaled(rope, 1.0, [shift as f32].into_iter())
    }

    fn scaled(rope: &Rope, scale: f32, positions: impl Iterator<Item = f32>) -> Self {
        let mut turns = Vec::new();
        for position in positions {
            turns.extend(rope.frequencies.iter().map(|frequency| {
                let (sin, cos) = (position * frequency).sin_cos();
                (sin * scale, cos * scale)
            }));
        }
        Self { turns, pairs: rope.frequencies.len(), pairing: rope.pairing }
    }

    /// Each pair's two dimensions in this checkpoint's heads, and its turn for the first token.
    pub fn first_turns(&self) -> impl Iterator<Item = ([usize; 2], (f32, f32))> {
        (0..self.pairs).map(move |pair| match self.pairing {
            Pairing::Halves => ([pair, self.pairs + pair], self.turns[pair]),
            Pairing::Adjacent => ([2 * pair, 2 * pair + 1], self.turns[pair]),
        })
    }

    fn turn_head(&self, head: &mut [f32], turns: &[(f32, f32)]) {
        match self.pairing {
            Pairing::Halves => {
                let (first, second) = head.split_at_mut(self.pairs);
                for ((x, y), &by) in first.iter_mut().zip(second).zip(turns) {
                    (*x, *y) = turn(*x, *y, by);
                }
            }
            Pairing::Adjacent => {
                for ([x, y], &by) in head.as_chunks_mut::<2>().0.iter_mut().zip(turns) {
                    (*x, *y) = turn(*x, *y, by);
                }
            }
        }
    }
}

impl Machine {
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
    pub fn rotate(&self, values: &mut [f32], heads: usize, rotation: &Rotation) {
        let (pairs, width) = (rotation.pairs, heads * 2 * rotation.pairs);
        let turns = rotation.turns.chunks(TASK_TOKENS * pairs);
        self.thread_pool.for_each(
            values.chunks_mut(TASK_TOKENS * width).zip(turns),
            |(tokens, turns)| {
                for (token, turns) in tokens.chunks_exact_mut(width).zip(turns.chunks_exact(pairs))
                {
                    for head in token.chunks_exact_mut(2 * pairs) {
                        rotation.turn_head(head, turns);
                    }
                }
            },
        );
    }

    /// Joins `up` into `gate`, on the calling thread.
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
            Activation::ClampedSwiGlu { alpha, limit } => (alpha, limit, 1.0),
        };
        for (out, up) in self.gate.chunks_mut(LANES).zip(self.up.chunks(LANES)) {
            let gate = simd.min(simd.splat(limit), simd.load_part(out, 0.0));
            let up = simd.min(simd.splat(limit), simd.load_part(up, 0.0));
            let up = simd.add(simd.max(simd.splat(-limit), up), simd.splat(shift));
            let decay = simd.exp(simd.mul(gate, simd.splat(-slope)));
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
    fn both_activations_follow_their_formulas() {
        let gate: Vec<f32> = (0..203).map(|i| (i as f32 - 101.0).powi(3) / 9000.0).collect();
        let up: Vec<f32> = (0..203).map(|i| (i % 23) as f32 - 11.0).collect();
        let clamped = Activation::ClampedSwiGlu { alpha: 1.5, limit: 7.0 };
        for machine in Machine::each(Precision::Fast) {
            for activation in [Activation::SwiGlu, clamped] {
                let mut found = gate.clone();
                machine.activate(activation, &mut found, &up);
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
