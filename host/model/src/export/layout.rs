//! A model's tensors under Hugging Face's names and layouts: the reverse of assembling.

use ws_core::{Family, ModelSpec, Pairing};

use super::entry::Entry;
use crate::names::{Experts, HF};
use crate::{Expert, Layer, Linear, Mixer, Weights};

/// Every tensor of the folder, in the order of the forward pass. Experts must be MXFP4 to be
/// `packed`.
pub(super) fn entries(weights: &Weights, packed: bool) -> Vec<Entry> {
    let Weights { spec, embedding, layers, output_norm, head, .. } = weights;
    let mut entries = vec![Entry::rows(HF.embedding.to_owned(), &[embedding])];
    for (index, layer) in layers.iter().enumerate() {
        LayerWriter { spec, index, packed, entries: &mut entries }.layer(layer);
    }
    entries.push(Entry::values(HF.output_norm.to_owned(), &[output_norm.len()], output_norm));
    entries.extend(head.as_ref().map(|head| Entry::rows(HF.head.to_owned(), &[head])));
    entries
}

pub(super) struct LayerWriter<'a> {
    spec: &'a ModelSpec,
    index: usize,
    packed: bool,
    entries: &'a mut Vec<Entry>,
}

impl LayerWriter<'_> {
    fn layer(&mut self, layer: &Layer) {
        self.vector(HF.attention_norm, &layer.attention_norm);
        match &layer.mixer {
            Mixer::Attention(projections) => self.attention(projections),
            Mixer::KeysAsValues(_) | Mixer::SharedKv(_) | Mixer::Delta(_) => {
                unreachable!("`obstacle` refuses these layers")
            }
            Mixer::Tpa(tpa) => self.tpa(tpa),
            Mixer::Kda(kda) => self.kda(kda),
        }
        self.linear(HF.output, &layer.output);
        if let Some(sinks) = &layer.sinks {
            self.vector(HF.sinks, sinks);
        }
        if let Some(router) = &layer.router {
            self.vector(HF.routed_norm, &layer.expert_norm);
            self.linear(HF.router, router);
            self.routed_experts(&layer.experts);
        } else {
            self.vector(HF.dense_norm, &layer.expert_norm);
            self.dense_expert(&layer.experts[0]);
        }
    }

    fn attention(&mut self, [query, key, value]: &[Linear; 3]) {
        let parts = [self.to_half_pairing(query), self.to_half_pairing(key), vec![value.clone()]];
        if self.spec.family == Family::Phi3 {
            self.fused(HF.fused_query_key_value, &parts.concat());
        } else {
            for (stem, parts) in HF.query_key_value.into_iter().zip(&parts) {
                self.fused(stem, parts);
            }
        }
    }

    /// Views that, when concatenated, put the two rows of each rotary pair half a head apart.
    fn to_half_pairing(&self, linear: &Linear) -> Vec<Linear> {
        if self.spec.rope.pairing == Pairing::Halves {
            return vec![linear.clone()];
        }
        let half = self.spec.head_dim / 2;
        let heads = (0..linear.weight.rows()).step_by(2 * half);
        heads
            .flat_map(|first| [first, first + 1])
            .map(|first| linear.select(first, half, 2))
            .collect()
    }

    fn dense_expert(&mut self, Expert { gate, up, down }: &Expert) {
        if self.spec.family == Family::Phi3 {
            self.fused(HF.fused_gate_up, &[gate.clone(), up.clone()]);
        } else {
            self.linear(HF.gate, gate);
            self.linear(HF.up, up);
        }
        self.linear(HF.down, down);
    }

    fn routed_experts(&mut self, experts: &[Expert]) {
        let Experts::Interleaved { gate_up, down } = HF.experts else {
            unreachable!("Hugging Face interleaves gate and up");
        };
        self.stack(gate_up, experts.iter().map(|expert| [&expert.gate, &expert.up]).collect());
        self.stack(down, experts.iter().map(|expert| [&expert.down]).collect());
    }

    /// One stack for all experts, in which the outputs of an expert's `N` projections alternate.
    fn stack<const N: usize>(&mut self, stem: &str, experts: Vec<[&Linear; N]>) {
        let rows = experts[0][0].weight.rows();
        let mut biases = Vec::new();
        for parts in &experts {
            for row in 0..rows {
                biases.extend(parts.map(|part| part.bias.as_ref().map_or(0.0, |bias| bias[row])));
            }
        }
        let weights = experts.iter().map(|parts| parts.map(|part| part.weight.clone()).to_vec());
        let name = self.name(stem);
        if self.packed {
            self.entries.extend(Entry::mxfp4(&name, weights.collect()));
        } else {
            self.entries.push(Entry::transposed(name, weights.collect()));
        }
        self.values(&format!("{stem}_bias"), &[experts.len(), N * rows], &biases);
    }

    pub(super) fn linear(&mut self, stem: &str, linear: &Linear) {
        self.fused(stem, std::slice::from_ref(linear));
    }

    /// One projection, whose outputs are those of `parts` in turn.
    fn fused(&mut self, stem: &str, parts: &[Linear]) {
        let weights: Vec<_> = parts.iter().map(|part| &part.weight).collect();
        let entry = Entry::rows(self.name(stem) + ".weight", &weights);
        self.entries.push(entry);
        if parts.iter().any(|part| part.bias.is_some()) {
            let bias =
                |part: &Linear| part.bias.clone().unwrap_or_else(|| vec![0.0; part.weight.rows()]);
            let biases: Vec<f32> = parts.iter().flat_map(bias).collect();
            self.vector(&format!("{stem}.bias"), &biases);
        }
    }

    pub(super) fn vector(&mut self, stem: &str, values: &[f32]) {
        self.values(stem, &[values.len()], values);
    }

    pub(super) fn values(&mut self, stem: &str, shape: &[usize], values: &[f32]) {
        let entry = Entry::values(self.name(stem), shape, values);
        self.entries.push(entry);
    }

    fn name(&self, stem: &str) -> String {
        format!("{}.{}.{stem}", HF.layer, self.index)
    }
}
