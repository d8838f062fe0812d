//! The forward pass: the same for every model family, over all the tokens of a step at once.

use ws_core::{
    BackendError, BackendOptions, BatchEntry, CacheKind, HeadShape, LoraTarget, ModelSpec, Point,
    Site, WorkspaceOutput, step_depth,
};
use ws_model::{DenseBranch, Expert, Layer, Linear, Mixer, Weights};

use crate::attention::{self, Attention, Heads};
use crate::batch::{BatchToken, outputs_of};
use crate::cache::{Pages, State, States};
use crate::device::Device;
use crate::experts::{add_routed, expert};
use crate::hooks::HookRunner;
use crate::layer_embeddings::StepEmbeddings;
use crate::lora::LayerLoras;
use crate::ops::{Rotation, add_scaled, gather, scale, sigmoid};
use crate::recurrence;
use crate::student::{LayerInput, Student};
use crate::taps::TapRunner;

/// A model, its KV, and what it runs on.
pub(crate) struct Decoder {
    pub device: Device,
    attention: Box<dyn Attention>,
    /// A student keeps its factors here instead.
    student: Option<Student>,
    states: States,
    weights: Weights,
    head: Linear,
}

/// What a pass leaves for each of a step's outputs.
#[derive(Default)]
pub(crate) struct ForwardOutput {
    /// `[outputs, vocab]`.
    pub logits: Vec<f32>,
    /// For each hooked layer, `[outputs, hidden]`.
    pub residuals: Vec<Vec<f32>>,
    /// None where the workspace did not run.
    pub workspace_outputs: Vec<Option<WorkspaceOutput>>,
    /// For each tap that reads.
    pub readings: Vec<Vec<f32>>,
}

impl Decoder {
    pub fn new(weights: Weights, device: Device) -> Self {
        let attention = attention::empty(&weights.spec, device.precision);
        let weight = weights.head.as_ref().unwrap_or(&weights.embedding).clone();
        let student = weights.spec.student.map(|sizes| Student::new(&weights.spec, sizes));
        let states = States::new(&weights.spec, CacheKind::State, State);
        Self { device, attention, student, states, weights, head: Linear { weight, bias: None } }
    }

    /// Bytes in one cached number.
    pub fn value_bytes(&self) -> usize {
        self.student.as_ref().map_or(self.attention.value_bytes(), |_| Student::VALUE_BYTES)
    }

    /// One of the pools, and the device to work on it with.
    pub fn pages(&mut self, kind: CacheKind) -> (&mut dyn Pages, &Device) {
        if kind == CacheKind::State {
            return (&mut self.states, &self.device);
        }
        match &mut self.student {
            Some(student) => (student.pages(kind), &self.device),
            None => (self.attention.pages(kind), &self.device),
        }
    }

    /// Runs a batch that has passed [`crate::check::step`].
    pub fn forward(
        &mut self,
        batch: &[BatchEntry<'_>],
        options: &BackendOptions,
    ) -> Result<ForwardOutput, BackendError> {
        let (device, weights) = (&self.device, &self.weights);
        let (spec, width) = (&weights.spec, weights.spec.hidden_size);
        let mut tokens = BatchToken::all(batch);
        let positions = tokens.iter().map(|token| token.seq.position + token.index);
        let window_rotation =
            spec.window_rope.as_ref().map(|rope| Rotation::new(rope, positions.clone()));
        let usual_rotation = Rotation::new(&spec.rope, positions);
        match &mut self.student {
            Some(student) => student.allocate(spec, batch),
            None => self.attention.allocate(spec, batch),
        }
        self.states.allocate(batch);
        let mut hooks = HookRunner::new(device, spec, options);
        hooks.synthesise(batch, self.attention.as_mut());

        let mut hidden = vec![0.0; tokens.len() * width];
        for (token, out) in tokens.iter().zip(hidden.chunks_exact_mut(width)) {
            weights.embedding.dequantize_row(token.seq.tokens[token.index] as usize, out);
            scale(out, spec.embedding_scale);
        }
        let mut embeddings = (weights.layer_embeddings.as_ref())
            .map(|own| StepEmbeddings::new(device, spec, own, &tokens, &hidden));

        let (mut taps, depth) =
            (TapRunner::new(batch, width, device), step_depth(batch, weights.layers.len()));
        for (index, layer) in weights.layers[..depth].iter().enumerate() {
            let at = |site| Point { layer: index, site };
            let input = device.rms_norm(&hidden, &layer.attention_norm, spec.norm_eps);
            let call = LayerInput { device, spec, layer: index, batch, input: &input };
            let slides = spec.layers[index] == CacheKind::Window;
            let rotation = window_rotation.as_ref().filter(|_| slides).unwrap_or(&usual_rotation);
            let sinks = layer.sinks.as_deref();
            let loras = LayerLoras { device, tokens: &tokens, layer: index };
            let projected = project_heads(&layer.mixer, &loras, &input);
            let mut attended = match (projected, &layer.mixer, &mut self.student, spec.delta) {
                (Some([mut queries, mut keys, mut values]), _, None, _) => {
                    let HeadShape { kv_heads, head_dim } = spec.heads_of(spec.layers[index]);
                    let gates = spec.attention_gate.then(|| take_gates(&mut queries, head_dim));
                    if let Some([query_norm, key_norm]) = &layer.head_norms {
                        queries = device.rms_norm(&queries, query_norm, spec.norm_eps);
                        if !spec.shares_kv(index) {
                            keys = device.rms_norm(&keys, key_norm, spec.norm_eps);
                        }
                    }
                    if spec.value_norm {
                        values = device.rms_norm(&values, &vec![1.0; head_dim], spec.norm_eps);
                    }
                    device.rotate(&mut queries, spec.heads, head_dim, rotation);
                    device.rotate(&mut keys, kv_heads, head_dim, rotation);
                    grow_queries(spec, &tokens, &mut queries);
                    let heads = Heads { layer: index, queries, keys, values, sinks };
                    let mut attended = self.attention.attend(device, spec, batch, heads);
                    for (value, &gate) in attended.iter_mut().zip(gates.iter().flatten()) {
                        *value *= sigmoid(gate);
                    }
                    attended
                }
                (_, Mixer::Tpa(tpa), Some(student), _) => student.tpa(call, tpa, sinks, rotation),
                (_, Mixer::Kda(kda), Some(_), _) => recurrence::kda(call, kda, &mut self.states)?,
                (_, Mixer::Delta(delta), None, Some(sizes)) => {
                    recurrence::gated_delta(call, delta, sizes, &mut self.states)?
                }
                _ => {
                    return Err(BackendError::Unsupported(format!(
                        "layer {index} does not fit the model's description"
                    )));
                }
            };

            // Once the last layer has its KV, only the tokens with an output or a tap matter.
            if index + 1 == depth && !taps.any(|point| point.layer == index) {
                attended = outputs_of(&tokens, &attended, layer.output.weight.cols());
                hidden = outputs_of(&tokens, &hidden, width);
                if let Some(embeddings) = &mut embeddings {
                    embeddings.keep_outputs(&tokens);
                }
                tokens.retain(BatchToken::has_output);
            }
            let [mut update] = device.project(&attended, [&layer.output]);
            let loras = LayerLoras { device, tokens: &tokens, layer: index };
            loras.add(LoraTarget::Output, &attended, &mut update);
            if let Some([gains, _]) = &layer.post_norms {
                update = device.rms_norm(&update, gains, spec.norm_eps);
            }
            taps.run(at(Site::AttnOut), &mut update);
            add_scaled(&mut hidden, &update, 1.0);
            // The experts need the most memory, so free these buffers first.
            drop((input, attended, update));
            taps.run(at(Site::ResidMid), &mut hidden);
            hooks.read_and_write(index, &tokens, &mut hidden);

            let input = device.rms_norm(&hidden, &layer.expert_norm, spec.norm_eps);
            let is_tapped = taps.any(|point| point == at(Site::MlpOut));
            if spec.post_norms || layer.dense_branch.is_some() || is_tapped {
                let mut update = vec![0.0; hidden.len()];
                if let (Some(branch), Some(router)) = (&layer.dense_branch, &layer.router) {
                    let router_input = device.rms_norm(&hidden, &branch.router_norm, spec.norm_eps);
                    let [logits] = device.project(&router_input, [router]);
                    add_routed(device, spec, layer, &logits, &input, &mut update);
                    update = self.join_dense_branch(branch, &loras, &hidden, &update);
                } else {
                    self.feed_forward(layer, &loras, input, &mut update);
                }
                if let Some([_, gains]) = &layer.post_norms {
                    update = device.rms_norm(&update, gains, spec.norm_eps);
                }
                taps.run(at(Site::MlpOut), &mut update);
                add_scaled(&mut hidden, &update, 1.0);
            } else {
                self.feed_forward(layer, &loras, input, &mut hidden);
            }
            if let (Some(embeddings), Some(block)) = (&embeddings, &layer.embedding_block) {
                embeddings.add(index, block, &mut hidden);
            }
            if let Some(scalar) = layer.scalar {
                scale(&mut hidden, scalar);
            }
            taps.run(at(Site::ResidPost), &mut hidden);
        }

        let logits = self.unembed(&outputs_of(&tokens, &hidden, width));
        tokens.retain(BatchToken::has_output);
        let workspace_outputs = hooks.workspace_outputs(&tokens);
        let (residuals, readings) = (hooks.residuals, taps.readings);
        Ok(ForwardOutput { logits, residuals, workspace_outputs, readings })
    }

    /// The final norm, the head, and any soft cap.
    pub fn unembed(&self, hidden: &[f32]) -> Vec<f32> {
        let Weights { output_norm, spec, .. } = &self.weights;
        let input = self.device.rms_norm(hidden, output_norm, spec.norm_eps);
        let [mut logits] = self.device.project(&input, [&self.head]);
        if let Some(cap) = spec.logit_cap {
            self.device.soft_cap(&mut logits, cap);
        }
        logits
    }

    /// Adds a layer's experts to `hidden`.
    fn feed_forward(
        &self,
        layer: &Layer,
        loras: &LayerLoras<'_>,
        input: Vec<f32>,
        hidden: &mut [f32],
    ) {
        let (spec, width) = (&self.weights.spec, self.weights.spec.hidden_size);
        if let Some(shared) = &layer.shared_expert {
            let [logits] = self.device.project(&input, [&shared.share]);
            let updates = expert(&self.device, spec, &shared.expert, input.clone());
            let tokens = hidden.chunks_exact_mut(width).zip(updates.chunks_exact(width));
            for ((token, update), logit) in tokens.zip(logits) {
                add_scaled(token, update, sigmoid(logit));
            }
        }
        let Some(router) = &layer.router else {
            add_scaled(hidden, &self.dense(&layer.experts[0], loras, input), 1.0);
            return;
        };
        let [logits] = self.device.project(&input, [router]);
        add_routed(&self.device, spec, layer, &logits, &input, hidden);
    }

    /// The sum of the dense block's result for `hidden` and the `routed` experts', each normed.
    fn join_dense_branch(
        &self,
        branch: &DenseBranch,
        loras: &LayerLoras<'_>,
        hidden: &[f32],
        routed: &[f32],
    ) -> Vec<f32> {
        let (device, epsilon) = (&self.device, self.weights.spec.norm_eps);
        let [dense_gains, routed_gains] = &branch.post_norms;
        let dense =
            self.dense(&branch.expert, loras, device.rms_norm(hidden, &branch.norm, epsilon));
        let mut sum = device.rms_norm(&dense, dense_gains, epsilon);
        add_scaled(&mut sum, &device.rms_norm(routed, routed_gains, epsilon), 1.0);
        sum
    }

    /// A feed-forward block that no router picks.
    fn dense(&self, expert: &Expert, loras: &LayerLoras<'_>, input: Vec<f32>) -> Vec<f32> {
        let (activation, linears) = (self.weights.spec.activation, [&expert.gate, &expert.up]);
        let gated = if loras.touch(LoraTarget::Gate) || loras.touch(LoraTarget::Up) {
            let [mut gate, mut up] = self.device.project(&input, linears);
            loras.add(LoraTarget::Gate, &input, &mut gate);
            loras.add(LoraTarget::Up, &input, &mut up);
            self.device.activate(activation, &mut gate, &up);
            gate
        } else {
            self.device.project_gated(&input, linears, activation)
        };
        drop(input);
        let [mut output] = self.device.project(&gated, [&expert.down]);
        loras.add(LoraTarget::Down, &gated, &mut output);
        output
    }
}

/// The queries, keys and values of plain attention. A layer that shares KV has only queries.
fn project_heads(mixer: &Mixer, loras: &LayerLoras<'_>, input: &[f32]) -> Option<[Vec<f32>; 3]> {
    let device = loras.device;
    let [mut queries, mut keys, mut values] = match mixer {
        Mixer::Attention(projections) => device.project(input, projections.each_ref()),
        Mixer::KeysAsValues(projections) => {
            let [queries, keys] = device.project(input, projections.each_ref());
            [queries, keys, Vec::new()]
        }
        Mixer::SharedKv(query) => {
            let [queries] = device.project(input, [&**query]);
            [queries, Vec::new(), Vec::new()]
        }
        Mixer::Delta(_) | Mixer::Tpa(_) | Mixer::Kda(_) => return None,
    };
    loras.add(LoraTarget::Query, input, &mut queries);
    loras.add(LoraTarget::Key, input, &mut keys);
    loras.add(LoraTarget::Value, input, &mut values);
    if matches!(mixer, Mixer::KeysAsValues(_)) {
        values.clone_from(&keys);
    }
    Some([queries, keys, values])
}

/// Leaves the queries of `[tokens, heads, 2, head_dim]`, and returns their gates.
fn take_gates(projected: &mut Vec<f32>, head_dim: usize) -> Vec<f32> {
    let halves = projected.len() / head_dim;
    let gates = gather(projected, head_dim, (1..halves).step_by(2));
    *projected = gather(projected, head_dim, (0..halves).step_by(2));
    gates
}

/// Applies [`ModelSpec::query_growth`] to `[tokens, heads * head_dim]`.
fn grow_queries(spec: &ModelSpec, tokens: &[BatchToken<'_>], queries: &mut [f32]) {
    let Some(growth) = spec.query_growth else { return };
    for (token, query) in tokens.iter().zip(queries.chunks_exact_mut(spec.heads * spec.head_dim)) {
        scale(query, growth.at(token.seq.position + token.index));
    }
}
