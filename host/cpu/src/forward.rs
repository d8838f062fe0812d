//! The forward pass: one for every family, over all the tokens of a step at once.

use ws_core::{BackendError, BackendOptions, BatchEntry, CacheKind, WorkspaceOutput};
use ws_model::{Expert, Layer, Linear, Mixer, Weights};

use crate::attention::{self, Attention, Heads};
use crate::cache::Pages;
use crate::hooks::HookRunner;
use crate::machine::Machine;
use crate::ops::{Rotation, add_scaled, gather};
use crate::site::{Site, outputs_of};
use crate::student::{Call, Student};

/// A model, its KV, and what it runs on.
pub(crate) struct Decoder {
    pub machine: Machine,
    attention: Box<dyn Attention>,
    /// A student keeps its caches here instead.
    student: Option<Student>,
    weights: Weights,
    head: Linear,
}

/// What a pass leaves for each of a step's outputs.
#[derive(Default)]
pub(crate) struct Pass {
    /// `[outputs, vocab]`.
    pub logits: Vec<f32>,
    /// For each hooked layer, `[outputs, hidden]`.
    pub residuals: Vec<Vec<f32>>,
    /// None where the workspace did not run.
    pub readings: Vec<Option<WorkspaceOutput>>,
}

impl Decoder {
    pub fn new(weights: Weights, machine: Machine) -> Self {
        let attention = attention::empty(&weights.spec, machine.precision);
        let weight = weights.head.as_ref().unwrap_or(&weights.embedding).clone();
        let student = weights.spec.student.map(|sizes| Student::new(&weights.spec, sizes));
        Self { machine, attention, student, weights, head: Linear { weight, bias: None } }
    }

    /// Bytes in one cached number.
    pub fn value_bytes(&self) -> usize {
        self.student.as_ref().map_or(self.attention.value_bytes(), |_| Student::VALUE_BYTES)
    }

    /// One of the pools, and the machine to work on it with.
    pub fn pages(&mut self, kind: CacheKind) -> (&mut dyn Pages, &Machine) {
        match &mut self.student {
            Some(student) => (student.pages(kind), &self.machine),
            None => (self.attention.pages(kind), &self.machine),
        }
    }

    /// Runs rows that have passed [`crate::check::step`].
    pub fn forward(
        &mut self,
        rows: &[BatchEntry<'_>],
        options: &BackendOptions,
    ) -> Result<Pass, BackendError> {
        let (machine, weights) = (&self.machine, &self.weights);
        let (spec, width) = (&weights.spec, weights.spec.hidden_size);
        let mut sites = Site::all(rows);
        let positions = sites.iter().map(|site| site.row.position + site.index);
        let rotation = Rotation::new(&spec.rope, positions);
        match &mut self.student {
            Some(student) => student.commit(spec, rows),
            None => self.attention.commit(spec, rows),
        }
        let mut hooks = HookRunner::new(machine, spec, options);
        hooks.synthesise(rows, self.attention.as_mut());

        let mut hidden = vec![0.0; sites.len() * width];
        for (site, out) in sites.iter().zip(hidden.chunks_exact_mut(width)) {
            weights.embedding.dequantize_row(site.row.tokens[site.index] as usize, out);
        }

        for (index, layer) in weights.layers.iter().enumerate() {
            let input = machine.rms_norm(&hidden, &layer.attention_norm, spec.norm_eps);
            let (call, sinks) =
                (Call { machine, spec, layer: index, rows, input: &input }, layer.sinks.as_deref());
            let mut attended = match (&layer.mixer, &mut self.student) {
                (Mixer::Attention(projections), None) => {
                    let [mut queries, mut keys, values] =
                        machine.project(&input, projections.each_ref())?;
                    machine.rotate(&mut queries, spec.heads, &rotation);
                    machine.rotate(&mut keys, spec.kv_heads, &rotation);
                    let heads = Heads { layer: index, queries, keys, values, sinks };
                    self.attention.attend(machine, spec, rows, heads)
                }
                (Mixer::Tpa(tpa), Some(student)) => student.tpa(call, tpa, sinks, &rotation)?,
                (Mixer::Kda(kda), Some(student)) => student.kda(call, kda)?,
                _ => {
                    return Err(BackendError::Unsupported(format!(
                        "layer {index} does not fit the model's description"
                    )));
                }
            };

            // Once the last layer has its KV, only the tokens with an output matter.
            if index + 1 == weights.layers.len() {
                attended = outputs_of(&sites, &attended, spec.heads * spec.head_dim);
                hidden = outputs_of(&sites, &hidden, width);
                sites.retain(Site::has_output);
            }
            let [update] = machine.project(&attended, [&layer.output])?;
            add_scaled(&mut hidden, &update, 1.0);
            // The experts take the most memory, and can reuse this.
            drop((input, attended, update));
            hooks.read_and_write(index, &sites, &mut hidden);
            self.feed_forward(layer, &mut hidden)?;
        }

        let input = machine.rms_norm(&hidden, &weights.output_norm, spec.norm_eps);
        let [logits] = machine.project(&input, [&self.head])?;
        let readings = hooks.readings(&sites);
        Ok(Pass { logits, residuals: hooks.residuals, readings })
    }

    /// Adds a layer's experts to the residual. Each expert runs once, on the tokens that chose it.
    fn feed_forward(&self, layer: &Layer, hidden: &mut [f32]) -> Result<(), BackendError> {
        let spec = &self.weights.spec;
        let width = spec.hidden_size;
        let input = self.machine.rms_norm(hidden, &layer.expert_norm, spec.norm_eps);
        let Some(router) = &layer.router else {
            add_scaled(hidden, &self.expert(&layer.experts[0], input)?, 1.0);
            return Ok(());
        };

        let [logits] = self.machine.project(&input, [router])?;
        let mut visitors: Vec<Vec<(usize, f32)>> = vec![Vec::new(); spec.experts];
        for (token, logits) in logits.chunks_exact(spec.experts).enumerate() {
            for (expert, share) in route(logits, spec.active_experts) {
                visitors[expert].push((token, share));
            }
        }
        for (expert, visitors) in layer.experts.iter().zip(&visitors) {
            let tokens = visitors.iter().map(|&(token, _)| token);
            let updates = self.expert(expert, gather(&input, width, tokens))?;
            for (&(token, share), update) in visitors.iter().zip(updates.chunks_exact(width)) {
                add_scaled(&mut hidden[token * width..][..width], update, share);
            }
        }
        Ok(())
    }

    fn expert(&self, expert: &Expert, input: Vec<f32>) -> Result<Vec<f32>, BackendError> {
        let activation = self.weights.spec.activation;
        let gated = self.machine.project_gated(&input, [&expert.gate, &expert.up], activation)?;
        drop(input);
        let [output] = self.machine.project(&gated, [&expert.down])?;
        Ok(output)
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
