//! Recurrent layers: a short convolution, the gated delta rule, and a gated norm. A student's KDA
//! and gated delta layers differ in their projections, and in the shape of their decay and gate.

use std::ops::Range;

use ws_core::{BackendError, DeltaSpec};
use ws_model::Delta;
use ws_model::student::delta::{self, Steps, dot};
use ws_model::student::{Kda, UNIT_EPS};

use crate::cache::States;
use crate::ops::sigmoid;
use crate::simd::{Kernel, LANES, Simd};
use crate::student::LayerInput;
use crate::thread_pool::strips;

/// A layer's weights, and its projections for all the tokens of a step.
struct Recurrence<'a> {
    heads: usize,
    head_dim: usize,
    /// `[3, H, D, taps]`.
    convolution: &'a [f32],
    /// `[H]`.
    rates: &'a [f32],
    /// `[H, D]`, or `[H]` if a head decays as a whole.
    forget_bias: &'a [f32],
    /// `[D]`.
    norm: &'a [f32],
    /// Whether the gate goes through SiLU, and not a sigmoid.
    has_silu_gate: bool,
    /// `[tokens, H, D]` each.
    query_key_value: [Vec<f32>; 3],
    /// For each token, the shape of `forget_bias`.
    forget: Vec<f32>,
    /// `[tokens, H, D]`.
    gate: Vec<f32>,
    /// `[tokens, H]`.
    strength: Vec<f32>,
}

/// Runs a student's KDA layer.
pub(crate) fn kda(
    call: LayerInput<'_>,
    kda: &Kda,
    states: &mut States,
) -> Result<Vec<f32>, BackendError> {
    let LayerInput { device, spec, input, .. } = call;
    let [query, key, value, forget, gate, strength] = device.project(input, kda.inputs());
    let [forget] = device.project(&forget, [&kda.forget_out]);
    let [gate] = device.project(&gate, [&kda.gate_out]);
    let rates: Vec<f32> = kda.log_rates.iter().map(|rate| rate.exp()).collect();
    let recurrence = Recurrence {
        heads: spec.heads,
        head_dim: spec.head_dim,
        convolution: &kda.convolution,
        rates: &rates,
        forget_bias: &kda.forget_bias,
        norm: &kda.norm,
        has_silu_gate: false,
        query_key_value: [query, key, value],
        forget,
        gate,
        strength,
    };
    recurrence.advance(call, states)
}

/// Runs a gated delta layer.
pub(crate) fn gated_delta(
    call: LayerInput<'_>,
    weights: &Delta,
    sizes: DeltaSpec,
    states: &mut States,
) -> Result<Vec<f32>, BackendError> {
    let [mixed, gate, strength, forget] =
        call.device.project(call.input, weights.inputs.each_ref());
    let query_key_value = [0, 1, 2].map(|part| {
        let mut own: Vec<f32> = Vec::with_capacity(gate.len());
        for token in mixed.chunks_exact(sizes.channels()) {
            for head in 0..sizes.heads {
                own.extend_from_slice(&token[sizes.channels_of(part, head)]);
            }
        }
        own
    });
    let recurrence = Recurrence {
        heads: sizes.heads,
        head_dim: sizes.head_dim,
        convolution: &weights.convolution,
        rates: &weights.rates,
        forget_bias: &weights.forget_bias,
        norm: &weights.norm,
        has_silu_gate: true,
        query_key_value,
        forget,
        gate,
        strength,
    };
    recurrence.advance(call, states)
}

impl Recurrence<'_> {
    /// Advances each batch entry's new state, and returns `[tokens, H, D]`.
    fn advance(
        &self,
        LayerInput { device, spec, layer, batch, .. }: LayerInput<'_>,
        pool: &mut States,
    ) -> Result<Vec<f32>, BackendError> {
        let (width, layer_values) = (self.heads * self.head_dim, pool.layer_values);
        let own = spec.layer_in_page(layer) * layer_values..;
        let mut pages: Vec<_> = pool.pages.iter_mut().map(Some).collect();
        let mut output = vec![0.0; self.gate.len()];
        let (mut tasks, mut first, mut output_left) = (Vec::new(), 0, output.as_mut_slice());
        for seq in batch {
            let page =
                seq.state.and_then(|state| pages[state.to as usize].take()).ok_or_else(|| {
                    BackendError::Unsupported("each row needs a state page of its own".into())
                })?;
            let tokens = first..first + seq.tokens.len();
            let (out, later) = output_left.split_at_mut(tokens.len() * width);
            (first, output_left) = (tokens.end, later);
            let memories = page[own.clone()].chunks_exact_mut(layer_values / self.heads);
            let heads = strips(out, width, self.head_dim).into_iter().zip(memories).enumerate();
            tasks.extend(heads.map(|(head, (out, memory))| Head {
                layer: self,
                norm_eps: spec.norm_eps,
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
    layer: &'a Recurrence<'a>,
    norm_eps: f32,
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
    /// This head's `[tokens, width]` of a projection.
    #[inline(always)]
    fn own(&self, projection: &[f32], width: usize) -> Vec<f32> {
        let start = |token: usize| (token * self.layer.heads + self.head) * width;
        self.tokens
            .clone()
            .flat_map(|token| &projection[start(token)..][..width])
            .copied()
            .collect()
    }

    /// Convolves the queries (0), keys (1) or values (2), applies SiLU, and keeps the last inputs.
    #[inline(always)]
    fn convolve<S: Simd>(&mut self, simd: S, part: usize) -> Vec<f32> {
        let Recurrence { heads, head_dim: width, convolution, .. } = *self.layer;
        let taps = convolution.len() / (3 * heads * width);
        let weights = &convolution[(part * heads + self.head) * width * taps..];
        let (fresh, kept) =
            (self.own(&self.layer.query_key_value[part], width), (taps - 1) * width);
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
        let layer = self.layer;
        let (width, rate) = (layer.forget_bias.len() / layer.heads, layer.rates[self.head]);
        let biases = layer.forget_bias[self.head * width..][..width].iter().cycle();
        let mut decays = self.own(&layer.forget, width);
        for (decay, bias) in decays.iter_mut().zip(biases) {
            let sum = *decay + bias;
            *decay = (-rate * (sum.max(0.0) + (-sum.abs()).exp().ln_1p())).exp();
        }
        if width == layer.head_dim {
            return decays;
        }
        decays.into_iter().flat_map(|decay| std::iter::repeat_n(decay, layer.head_dim)).collect()
    }
}

impl Kernel for Head<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let Recurrence { heads, head_dim: width, norm, has_silu_gate, .. } = *self.layer;
        let norm_eps = self.norm_eps;
        let (mut queries, mut keys) = (self.convolve(simd, 0), self.convolve(simd, 1));
        let (values, decays) = (self.convolve(simd, 2), self.decays());
        normalise(&mut queries, width, (width as f32).sqrt().recip());
        normalise(&mut keys, width, 1.0);
        let strength = |token: usize| self.layer.strength[token * heads + self.head];
        let strengths: Vec<f32> =
            self.tokens.clone().map(|token| sigmoid(strength(token))).collect();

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

        let gates = self.own(&self.layer.gate, width);
        let tokens = read.chunks_exact(width).zip(gates.chunks_exact(width));
        for (out, (read, gates)) in self.out.iter_mut().zip(tokens) {
            let scale = (dot(read, read) / width as f32 + norm_eps).sqrt().recip();
            for ((out, read), gain) in out.iter_mut().zip(read).zip(norm) {
                *out = read * scale * gain;
            }
            gate_by(simd, out, gates);
            if has_silu_gate {
                out.iter_mut().zip(gates).for_each(|(out, gate)| *out *= gate);
            }
        }
    }
}
