//! Kimi delta attention: a short convolution, the gated delta rule, and a gated norm.

use std::ops::Range;

use ws_core::{BackendError, CacheKind, ModelSpec};
use ws_model::student::delta::{self, Steps, dot};
use ws_model::student::{Kda, UNIT_EPS};

use super::{LayerInput, Student};
use crate::simd::{Kernel, LANES, Simd};
use crate::thread_pool::strips;

/// A layer's projections, for all the tokens of a step.
struct Projected {
    /// `[tokens, W]` each.
    query_key_value: [Vec<f32>; 3],
    forget: Vec<f32>,
    gate: Vec<f32>,
    /// `[tokens, H]`.
    strength: Vec<f32>,
}

impl Student {
    /// Advances each batch entry's new state, and returns `[tokens, H, D]`.
    pub fn kda(
        &mut self,
        LayerInput { device, spec, layer, batch, input }: LayerInput<'_>,
        kda: &Kda,
    ) -> Result<Vec<f32>, BackendError> {
        let [query, key, value, forget, gate, strength] = device.project(input, kda.inputs());
        let [forget] = device.project(&forget, [&kda.forget_out]);
        let [gate] = device.project(&gate, [&kda.gate_out]);
        let projected = &Projected { query_key_value: [query, key, value], forget, gate, strength };

        let (pool, width) =
            (&mut self.pools[CacheKind::State as usize], spec.heads * spec.head_dim);
        let own = spec.layer_in_page(layer) * pool.layer_values..;
        let mut pages: Vec<_> = pool.pages.iter_mut().map(Some).collect();
        let mut output = vec![0.0; projected.gate.len()];
        let (mut tasks, mut first, mut output_left) = (Vec::new(), 0, output.as_mut_slice());
        for seq in batch {
            let page =
                seq.state.and_then(|state| pages[state.to as usize].take()).ok_or_else(|| {
                    BackendError::Unsupported("each row needs a state page of its own".into())
                })?;
            let tokens = first..first + seq.tokens.len();
            let (out, later) = output_left.split_at_mut(tokens.len() * width);
            (first, output_left) = (tokens.end, later);
            let memories = page[own.clone()].chunks_exact_mut(pool.layer_values / spec.heads);
            let heads = strips(out, width, spec.head_dim).into_iter().zip(memories).enumerate();
            tasks.extend(heads.map(|(head, (out, memory))| Head {
                spec,
                kda,
                projected,
                tokens: tokens.clone(),
                head,
                memory,
                out,
            }));
        }
        device.thread_pool.for_each(tasks.into_iter(), |task| device.isa.run(task));
        Ok(output)
    }
}

/// One head of one batch entry.
struct Head<'a> {
    spec: &'a ModelSpec,
    kda: &'a Kda,
    projected: &'a Projected,
    tokens: Range<usize>,
    head: usize,
    /// `[D, D]` of state, then the convolution's last inputs: `[3, taps - 1, D]`.
    memory: &'a mut [f32],
    /// `[tokens][D]`.
    out: Vec<&'a mut [f32]>,
}

/// `values *= sigmoid(gates)`.
#[inline(always)]
fn gate_by<S: Simd>(simd: S, values: &mut [f32], gates: &[f32]) {
    for (values, gates) in values.chunks_mut(LANES).zip(gates.chunks(LANES)) {
        let odds = simd.exp(simd.mul(simd.load_part(gates, 0.0), simd.splat(-1.0)));
        let gated = simd.div(simd.load_part(values, 0.0), simd.add(simd.splat(1.0), odds));
        simd.store_part(gated, values);
    }
}

/// Scales each `[width]` to `length`.
#[inline(always)]
fn normalise(values: &mut [f32], width: usize, length: f32) {
    for vector in values.chunks_exact_mut(width) {
        let scale = length / (dot(vector, vector) + UNIT_EPS).sqrt();
        vector.iter_mut().for_each(|value| *value *= scale);
    }
}

impl Head<'_> {
    /// This head's `[tokens, D]` of a projection.
    #[inline(always)]
    fn own(&self, projection: &[f32]) -> Vec<f32> {
        let ModelSpec { heads, head_dim, .. } = *self.spec;
        let start = |token: usize| (token * heads + self.head) * head_dim;
        self.tokens
            .clone()
            .flat_map(|token| &projection[start(token)..][..head_dim])
            .copied()
            .collect()
    }

    /// Convolves the queries (0), keys (1) or values (2), applies SiLU, and keeps the last inputs.
    #[inline(always)]
    fn convolve<S: Simd>(&mut self, simd: S, part: usize) -> Vec<f32> {
        let ModelSpec { heads, head_dim: width, .. } = *self.spec;
        let taps = self.kda.convolution.len() / (3 * heads * width);
        let weights = &self.kda.convolution[(part * heads + self.head) * width * taps..];
        let (fresh, kept) = (self.own(&self.projected.query_key_value[part]), (taps - 1) * width);
        let past = &mut self.memory[width * width + part * kept..][..kept];
        let inputs = [&*past, fresh.as_slice()].concat();
        past.copy_from_slice(&inputs[fresh.len()..]);

        let mut sums = vec![0.0; fresh.len()];
        for tap in 0..taps {
            let weights: Vec<f32> = (0..width).map(|dim| weights[dim * taps + tap]).collect();
            let inputs = inputs[tap * width..].chunks_exact(width);
            for (sums, inputs) in sums.chunks_exact_mut(width).zip(inputs) {
                for ((sum, input), weight) in sums.iter_mut().zip(inputs).zip(&weights) {
                    *sum += input * weight;
                }
            }
        }
        let gates = sums.clone();
        gate_by(simd, &mut sums, &gates);
        sums
    }

    /// `exp(-rate * softplus(forget + bias))`.
    #[inline(always)]
    fn decays(&self) -> Vec<f32> {
        let (width, rate) = (self.spec.head_dim, self.kda.log_rates[self.head].exp());
        let biases = self.kda.forget_bias[self.head * width..][..width].iter().cycle();
        let mut decays = self.own(&self.projected.forget);
        for (decay, bias) in decays.iter_mut().zip(biases) {
            let sum = *decay + bias;
            *decay = (-rate * (sum.max(0.0) + (-sum.abs()).exp().ln_1p())).exp();
        }
        decays
    }
}

impl Kernel for Head<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let ModelSpec { heads, head_dim: width, norm_eps, .. } = *self.spec;
        let (mut queries, mut keys) = (self.convolve(simd, 0), self.convolve(simd, 1));
        let (values, decays) = (self.convolve(simd, 2), self.decays());
        normalise(&mut queries, width, (width as f32).sqrt().recip());
        normalise(&mut keys, width, 1.0);
        let strength = |token: usize| self.projected.strength[token * heads + self.head];
        let strengths: Vec<f32> =
            self.tokens.clone().map(|token| 1.0 / (1.0 + (-strength(token)).exp())).collect();

        let steps = Steps {
            queries: &queries,
            keys: &keys,
            values: &values,
            decays: &decays,
            strengths: &strengths,
        };
        let (state, mut read) = (&mut self.memory[..width * width], vec![0.0; values.len()]);
        // Chunks would round by where a step happens to begin.
        delta::recurrent(steps, state, &mut read);

        let gates = self.own(&self.projected.gate);
        let tokens = read.chunks_exact(width).zip(gates.chunks_exact(width));
        for (out, (read, gates)) in self.out.iter_mut().zip(tokens) {
            let scale = (dot(read, read) / width as f32 + norm_eps).sqrt().recip();
            for ((out, read), gain) in out.iter_mut().zip(read).zip(&self.kda.norm) {
                *out = read * scale * gain;
            }
            gate_by(simd, out, gates);
        }
    }
}
