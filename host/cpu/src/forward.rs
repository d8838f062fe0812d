//! The forward pass: the same for every model family, over all the tokens of a step at once.

use ws_core::{
    BackendError, BackendOptions, BatchEntry, CacheKind, LoraTarget, ModelSpec, Point, Site,
    WorkspaceOutput, step_depth,
};
use ws_model::{Expert, Layer, Linear, Mixer, Weights};

use crate::attention::{self, Attention, Heads};
use crate::batch::{BatchToken, outputs_of};
use crate::cache::{Pages, States};
use crate::device::Device;
use crate::hooks::HookRunner;
use crate::lora::LayerLoras;
use crate::ops::{Rotation, add_scaled, gather, sigmoid};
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
        let states = States::new(&weights.spec);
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
            out.iter_mut().for_each(|value| *value *= spec.embedding_scale);
        }

        let (mut taps, depth) =
            (TapRunner::new(batch, width, device), step_depth(batch, weights.layers.len()));
        for (index, layer) in weights.layers[..depth].iter().enumerate() {
            let at = |site| Point { layer: index, site };
            let input = device.rms_norm(&hidden, &layer.attention_norm, spec.norm_eps);
            let call = LayerInput { device, spec, layer: index, batch, input: &input };
            let slides = spec.layers[index] == CacheKind::Window;
            let rotation = window_rotation.as_ref().filter(|_| slides).unwrap_or(&usual_rotation);
            let sinks = layer.sinks.as_deref();
            let mut attended = match (&layer.mixer, &mut self.student, spec.delta) {
                (Mixer::Attention(projections), None, _) => {
                    let [mut queries, mut keys, mut values] =
                        device.project(&input, projections.each_ref());
                    let loras = LayerLoras { device, tokens: &tokens, layer: index };
                    loras.add(LoraTarget::Query, &input, &mut queries);
                    loras.add(LoraTarget::Key, &input, &mut keys);
                    loras.add(LoraTarget::Value, &input, &mut values);
                    let gates =
                        spec.attention_gate.then(|| take_gates(&mut queries, spec.head_dim));
                    if let Some([query_norm, key_norm]) = &layer.head_norms {
                        queries = device.rms_norm(&queries, query_norm, spec.norm_eps);
                        keys = device.rms_norm(&keys, key_norm, spec.norm_eps);
                    }
                    device.rotate(&mut queries, spec.heads, spec.head_dim, rotation);
                    device.rotate(&mut keys, spec.kv_heads, spec.head_dim, rotation);
                    grow_queries(spec, &tokens, &mut queries);
                    let heads = Heads { layer: index, queries, keys, values, sinks };
                    let mut attended = self.attention.attend(device, spec, batch, heads);
                    for (value, &gate) in attended.iter_mut().zip(gates.iter().flatten()) {
                        *value *= sigmoid(gate);
                    }
                    attended
                }
                (Mixer::Tpa(tpa), Some(student), _) => student.tpa(call, tpa, sinks, rotation),
                (Mixer::Kda(kda), Some(_), _) => recurrence::kda(call, kda, &mut self.states)?,
                (Mixer::Delta(delta), None, Some(sizes)) => {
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
            if spec.post_norms || taps.any(|point| point == at(Site::MlpOut)) {
                let mut update = vec![0.0; hidden.len()];
                self.feed_forward(layer, &loras, input, &mut update);
                if let Some([_, gains]) = &layer.post_norms {
                    update = device.rms_norm(&update, gains, spec.norm_eps);
                }
                taps.run(at(Site::MlpOut), &mut update);
                add_scaled(&mut hidden, &update, 1.0);
            } else {
                self.feed_forward(layer, &loras, input, &mut hidden);
            }
            taps.run(at(Site::ResidPost), &mut hidden);
        }

        let logits = self.unembed(&outputs_of(&tokens, &hidden, width));
        tokens.retain(BatchToken::has_output);
        let workspace_outputs = hooks.workspace_outputs(&tokens);
        let (residuals, readings) = (hooks.residuals, taps.readings);
        Ok(ForwardOutput { logits, residuals, workspace_outputs, readings })
    }

    /// The final norm and the head.
    pub fn unembed(&self, hidden: &[f32]) -> Vec<f32> {
        let Weights { output_norm, spec, .. } = &self.weights;
        let input = self.device.rms_norm(hidden, output_norm, spec.norm_eps);
        let [logits] = self.device.project(&input, [&self.head]);
        logits
    }

    /// Adds a layer's experts to `hidden`. Each expert runs once, on the tokens that chose it.
    fn feed_forward(
        &self,
        layer: &Layer,
        loras: &LayerLoras<'_>,
        input: Vec<f32>,
        hidden: &mut [f32],
    ) {
        let spec = &self.weights.spec;
        let width = spec.hidden_size;
        if let Some(shared) = &layer.shared_expert {
            let [logits] = self.device.project(&input, [&shared.share]);
            let updates = self.expert(&shared.expert, input.clone());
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
        let mut routed: Vec<Vec<(usize, f32)>> = vec![Vec::new(); spec.experts];
        for (token, logits) in logits.chunks_exact(spec.experts).enumerate() {
            for (expert, share) in route(logits, spec.active_experts) {
                routed[expert].push((token, share));
            }
        }
        for (expert, routed) in layer.experts.iter().zip(&routed) {
            let tokens = routed.iter().map(|&(token, _)| token);
            let updates = self.expert(expert, gather(&input, width, tokens));
            for (&(token, share), update) in routed.iter().zip(updates.chunks_exact(width)) {
                add_scaled(&mut hidden[token * width..][..width], update, share);
            }
        }
    }

    /// The only expert of a layer that has no router.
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

    fn expert(&self, expert: &Expert, input: Vec<f32>) -> Vec<f32> {
        let activation = self.weights.spec.activation;
        let gated = self.device.project_gated(&input, [&expert.gate, &expert.up], activation);
        drop(input);
        let [output] = self.device.project(&gated, [&expert.down]);
        output
    }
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
        let factor = growth.at(token.seq.position + token.index);
        query.iter_mut().for_each(|value| *value *= factor);
    }
}

/// The `count` best experts, the lowest first among equals, with their softmax.
fn route(logits: &[f32], count: usize) -> Vec<(usize, f32)> {
    let mut chosen: Vec<(usize, f32)> = logits.iter().copied().enumerate().collect();
    chosen.sort_by(|a, b| b.1.total_cmp(&a.1));
    chosen.truncate(count);
    let peak = chosen.first().map_or(0.0, |best| best.1);
    let total: f32 = chosen.iter().map(|&(_, logit)| (logit - peak).exp()).sum();
    chosen.into_iter().map(|(expert, logit)| (expert, (logit - peak).exp() / total)).collect()
}
