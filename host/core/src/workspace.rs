//! The latent workspace's parameters, and its arithmetic in plain F32.
//!
//! A step starts from the slots that the last one left. From them an [`Adapter`] makes virtual KV
//! and residual deltas for the pass; after the pass, probes of the residuals update the slots.
//! Below, `H` is the hidden size, `P` the probe width, `S` slots of width `D`, `R` the rank, and
//! `KV` is `kv_heads * head_dim`. Matrices are row-major.

use crate::ModelSpec;

/// The epsilon of the workspace's gainless RMSNorms.
pub const WORKSPACE_EPS: f32 = 1e-6;
/// The most candidates that one step can be offered beside its probes.
pub const MAX_OFFERS: usize = 8;
/// The most entries that one step can synthesise.
pub const MAX_NVIRT: usize = 32;

/// The sizes of probes and slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkspaceShape {
    /// `P`: even, from 2 to 512.
    pub probe_dim: usize,
    /// `S`: from 1 to 16.
    pub slots: usize,
    /// `D`: even, from 2 to 512.
    pub slot_dim: usize,
    /// Rounds of slot attention in a step: from 1 to 4.
    pub iterations: usize,
}

impl Default for WorkspaceShape {
    fn default() -> Self {
        Self { probe_dim: 128, slots: 6, slot_dim: 256, iterations: 1 }
    }
}

/// Probes and slot attention over some hooked layers, and perhaps an adapter.
#[derive(Clone, Debug, PartialEq)]
pub struct Workspace {
    /// The sizes.
    pub shape: WorkspaceShape,
    /// The hooked layers, ascending; at least one.
    pub layers: Vec<usize>,
    /// `[hooks, P, H]`.
    pub probes: Vec<f32>,
    /// `[S, D]`: the slots before the first step, and each slot's identity afterwards.
    pub initial: Vec<f32>,
    /// `[P, D]`.
    pub query: Vec<f32>,
    /// `[2 D, P + D]`: how much of each dimension is replaced, then by what.
    pub update: Vec<f32>,
    /// `[2 D]`.
    pub update_bias: Vec<f32>,
    /// Without one, nothing is written to the model.
    pub adapter: Option<Adapter>,
}

/// What turns slots into writes.
#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    /// Entries that it can make in a step; a request may use fewer, the first ones.
    pub nvirt: usize,
    /// `R`: from 1 to 16.
    pub rank: usize,
    /// `[nvirt, S]`: each entry's blend of slots.
    pub mix: Vec<f32>,
    /// `[hooks, 2 KV, D]`, or `[1, 2 KV, D]` if the layers share it. Keys come before values, and
    /// a key's rotary pairs are `i` and `i + head_dim / 2`, whatever the checkpoint's order.
    pub projector: Vec<f32>,
    /// `[hooks, 2 kv_heads]`: multiplies each head of the projection.
    pub head_scale: Vec<f32>,
    /// `[hooks, nvirt, 2 KV]`: added to it.
    pub entry_bias: Vec<f32>,
    /// `[hooks]`: added to the entries' attention scores.
    pub logit_bias: Vec<f32>,
    /// `[hooks, R, H]`: reads the residual.
    pub delta_in: Vec<f32>,
    /// `[hooks, R, D]`: gates each rank by the mean slot.
    pub delta_gate: Vec<f32>,
    /// `[hooks, R]`.
    pub delta_gate_bias: Vec<f32>,
    /// `[hooks, R, H]`: writes the residual.
    pub delta_out: Vec<f32>,
    /// `[hooks]`: multiplies each layer's delta.
    pub layer_gate: Vec<f32>,
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Separate sums let the compiler vectorise.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

fn product<'a>(matrix: &'a [f32], input: &'a [f32]) -> impl Iterator<Item = f32> + 'a {
    matrix.chunks_exact(input.len()).map(|row| dot(row, input))
}

/// `sum(weights[i] * rows[i])`, for rows of `width`.
fn blend(weights: impl IntoIterator<Item = f32>, rows: &[f32], width: usize) -> Vec<f32> {
    let mut sum = vec![0.0; width];
    for (weight, row) in weights.into_iter().zip(rows.chunks_exact(width)) {
        sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
    }
    sum
}

fn rms_norm(values: &[f32]) -> Vec<f32> {
    let inverse = (dot(values, values) / values.len() as f32 + WORKSPACE_EPS).sqrt().recip();
    values.iter().map(|value| value * inverse).collect()
}

fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + (-value).exp())
}

/// Part `index` of a tensor whose parts have `size` numbers.
fn part(tensor: &[f32], index: usize, size: usize) -> &[f32] {
    &tensor[index * size..][..size]
}

impl Workspace {
    /// Each tensor's name in a file, its shape there, and its numbers.
    pub fn tensors(&self, spec: &ModelSpec) -> Vec<(&'static str, Vec<usize>, &[f32])> {
        let WorkspaceShape { probe_dim, slots, slot_dim, .. } = self.shape;
        let (hooks, hidden) = (self.layers.len(), spec.hidden_size);
        let mut tensors = vec![
            ("probes", vec![hooks, probe_dim, hidden], &self.probes),
            ("initial", vec![slots, slot_dim], &self.initial),
            ("query", vec![probe_dim, slot_dim], &self.query),
            ("update", vec![2 * slot_dim, probe_dim + slot_dim], &self.update),
            ("update_bias", vec![2 * slot_dim], &self.update_bias),
        ];
        if let Some(adapter) = &self.adapter {
            let (nvirt, rank) = (adapter.nvirt, adapter.rank);
            let width = 2 * spec.kv_heads * spec.head_dim;
            let projectors = if adapter.projector.len() == width * slot_dim { 1 } else { hooks };
            tensors.extend([
                ("mix", vec![nvirt, slots], &adapter.mix),
                ("projector", vec![projectors, width, slot_dim], &adapter.projector),
                ("head_scale", vec![hooks, 2 * spec.kv_heads], &adapter.head_scale),
                ("entry_bias", vec![hooks, nvirt, width], &adapter.entry_bias),
                ("logit_bias", vec![hooks], &adapter.logit_bias),
                ("delta_in", vec![hooks, rank, hidden], &adapter.delta_in),
                ("delta_gate", vec![hooks, rank, slot_dim], &adapter.delta_gate),
                ("delta_gate_bias", vec![hooks, rank], &adapter.delta_gate_bias),
                ("delta_out", vec![hooks, rank, hidden], &adapter.delta_out),
                ("layer_gate", vec![hooks], &adapter.layer_gate),
            ]);
        }
        tensors.into_iter().map(|(name, shape, values)| (name, shape, values.as_slice())).collect()
    }

    /// `[P]`: a hook's features of its residual, `probes[hook] · rms_norm(residual)`.
    pub fn probe(&self, hook: usize, residual: &[f32]) -> Vec<f32> {
        product(
            part(&self.probes, hook, self.shape.probe_dim * residual.len()),
            &rms_norm(residual),
        )
        .collect()
    }

    /// `[S, D]`: the slots after they have competed for `[candidates, P]`.
    pub fn next_slots(&self, slots: &[f32], candidates: &[f32]) -> Vec<f32> {
        (0..self.shape.iterations).fold(slots.to_vec(), |slots, _| self.iterate(&slots, candidates))
    }

    fn iterate(&self, slots: &[f32], candidates: &[f32]) -> Vec<f32> {
        let WorkspaceShape { probe_dim, slot_dim, .. } = self.shape;
        let marked: Vec<f32> =
            slots.iter().zip(&self.initial).map(|(slot, own)| slot + own).collect();
        let states: Vec<_> = marked.chunks_exact(slot_dim).map(rms_norm).collect();
        let queries: Vec<f32> =
            states.iter().flat_map(|state| product(&self.query, state)).collect();
        // [candidates][S]. The softmax runs over slots, which is what makes them compete.
        let shares: Vec<Vec<f32>> = candidates
            .chunks_exact(probe_dim)
            .map(|candidate| {
                let scores: Vec<_> = product(&queries, candidate)
                    .map(|score| score / (probe_dim as f32).sqrt())
                    .collect();
                let peak = scores.iter().copied().fold(f32::MIN, f32::max);
                let total: f32 = scores.iter().map(|score| (score - peak).exp()).sum();
                scores.iter().map(|score| (score - peak).exp() / total).collect()
            })
            .collect();

        let mut next = Vec::with_capacity(slots.len());
        for (index, (slot, state)) in slots.chunks_exact(slot_dim).zip(states).enumerate() {
            let total = shares.iter().map(|shares| shares[index]).sum::<f32>() + WORKSPACE_EPS;
            let input = [
                blend(shares.iter().map(|shares| shares[index] / total), candidates, probe_dim),
                state,
            ]
            .concat();
            let sums: Vec<_> = product(&self.update, &input)
                .zip(&self.update_bias)
                .map(|(sum, bias)| sum + bias)
                .collect();
            next.extend(
                slot.iter().enumerate().map(|(dim, old)| {
                    old + sigmoid(sums[dim]) * (sums[slot_dim + dim].tanh() - old)
                }),
            );
        }
        next
    }
}

impl Adapter {
    fn slot_dim(&self) -> usize {
        self.delta_gate.len() / self.delta_gate_bias.len()
    }

    /// `2 KV`.
    pub fn entry_width(&self) -> usize {
        self.entry_bias.len() / (self.logit_bias.len() * self.nvirt)
    }

    /// How many projectors there are: 1, or one for each hook.
    pub fn projectors(&self) -> usize {
        self.projector.len() / (self.entry_width() * self.slot_dim())
    }

    /// `[2 KV]`: a projector's product with an entry's blend of the slots.
    pub fn projection(&self, projector: usize, entry: usize, slots: &[f32]) -> Vec<f32> {
        let slot_dim = self.slot_dim();
        let mixed =
            blend(part(&self.mix, entry, slots.len() / slot_dim).iter().copied(), slots, slot_dim);
        product(part(&self.projector, projector, self.entry_width() * slot_dim), &mixed).collect()
    }

    /// `[2 KV]`: a synthesised key, before RoPE, and its value.
    pub fn entry(&self, hook: usize, entry: usize, slots: &[f32]) -> Vec<f32> {
        let (width, heads) = (self.entry_width(), self.head_scale.len() / self.logit_bias.len());
        let (scales, bias) = (
            part(&self.head_scale, hook, heads),
            part(&self.entry_bias, hook * self.nvirt + entry, width),
        );
        let projection = self.projection(hook % self.projectors(), entry, slots);
        (0..width).map(|at| projection[at] * scales[at / (width / heads)] + bias[at]).collect()
    }

    /// `[R]`: how open each rank of a hook's delta is, the layer's gate included.
    pub fn delta_gates(&self, hook: usize, slots: &[f32]) -> Vec<f32> {
        let slot_dim = self.slot_dim();
        let mean = blend(std::iter::repeat(slot_dim as f32 / slots.len() as f32), slots, slot_dim);
        let sums = product(part(&self.delta_gate, hook, self.rank * slot_dim), &mean);
        sums.zip(part(&self.delta_gate_bias, hook, self.rank))
            .map(|(sum, bias)| sigmoid(sum + bias) * self.layer_gate[hook])
            .collect()
    }

    /// `[H]`: `delta_outᵀ · (gates * (delta_in · residual))`, at full strength and unclipped.
    pub fn delta(&self, hook: usize, slots: &[f32], residual: &[f32]) -> Vec<f32> {
        let size = self.rank * residual.len();
        let reads = product(part(&self.delta_in, hook, size), residual);
        let weights = reads.zip(self.delta_gates(hook, slots)).map(|(read, gate)| read * gate);
        blend(weights, part(&self.delta_out, hook, size), residual.len())
    }
}
