//! The frozen model in F32: one forward pass for every family, which gradients can flow through.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use ws_core::{ModelSpec, Token};
use ws_model::{Linear, Matrix, Mixer, Weights};

use crate::ops::{
    FrozenLinear, Rotation, activate, choose_experts, indices, rms_norm, stored_row, tensor,
    to_floats,
};

/// What differs between the unhooked pass and the hooked one.
pub trait Pass {
    /// Attends with `[tokens, Q + 2 KV]`, after RoPE.
    fn attend(&mut self, layer: usize, sinks: Option<&[f32]>, tokens: &Tensor) -> Result<Tensor>;

    /// Reads a post-attention residual, and returns the one that the layer continues with.
    fn hook(&mut self, layer: usize, residual: Tensor) -> Result<Tensor>;
}

struct Expert {
    gate_and_up: FrozenLinear,
    down: FrozenLinear,
}

struct Layer {
    attention_norm: Arc<[f32]>,
    /// Queries, keys and values. Rotary pairs are in halves, and the queries carry the scores'
    /// scale.
    heads: FrozenLinear,
    output: FrozenLinear,
    sinks: Option<Vec<f32>>,
    expert_norm: Arc<[f32]>,
    router: Option<FrozenLinear>,
    experts: Vec<Expert>,
}

pub struct Decoder {
    pub spec: ModelSpec,
    /// `[vocab, hidden]`.
    pub head: Tensor,
    embedding: Matrix,
    layers: Vec<Layer>,
    output_norm: Arc<[f32]>,
}

/// One output of a projection, and what multiplies it.
type Source<'a> = (&'a Linear, usize, f32);

fn outputs(linear: &Linear) -> impl Iterator<Item = Source<'_>> {
    (0..linear.weight.rows()).map(move |row| (linear, row, 1.0))
}

/// Dequantises outputs that have the same inputs into one projection.
fn freeze<'a>(sources: impl Iterator<Item = Source<'a>>) -> Result<FrozenLinear> {
    let sources: Vec<Source<'a>> = sources.collect();
    let inputs = sources[0].0.weight.cols();
    let (mut weight, mut bias) = (vec![0.0_f32; sources.len() * inputs], Vec::new());
    for (out, &(linear, row, scale)) in weight.chunks_exact_mut(inputs).zip(&sources) {
        linear.weight.dequantize_row(row, out);
        out.iter_mut().for_each(|value| *value *= scale);
        bias.push(linear.bias.as_ref().map_or(0.0, |bias| bias[row] * scale));
    }
    Ok(FrozenLinear { weight: tensor(weight, (sources.len(), inputs))?, bias })
}

impl Layer {
    fn new(spec: &ModelSpec, layer: &ws_model::Layer) -> Result<Self> {
        let Mixer::Attention(projections) = &layer.mixer else {
            candle_core::bail!("expected a layer with plain attention, found a student's");
        };
        let [query, key, value] = &**projections;
        let stored = |row: usize| stored_row(spec, row);
        let scale = (spec.head_dim as f32).sqrt().recip();
        let queries = outputs(query).map(|(linear, row, _)| (linear, stored(row), scale));
        let keys = outputs(key).map(|(linear, row, _)| (linear, stored(row), 1.0));
        let expert = |expert: &ws_model::Expert| -> Result<Expert> {
            Ok(Expert {
                gate_and_up: freeze(outputs(&expert.gate).chain(outputs(&expert.up)))?,
                down: freeze(outputs(&expert.down))?,
            })
        };
        Ok(Self {
            attention_norm: layer.attention_norm.as_slice().into(),
            heads: freeze(queries.chain(keys).chain(outputs(value)))?,
            output: freeze(outputs(&layer.output))?,
            sinks: layer.sinks.clone(),
            expert_norm: layer.expert_norm.as_slice().into(),
            router: layer.router.as_ref().map(|router| freeze(outputs(router))).transpose()?,
            experts: layer.experts.iter().map(expert).collect::<Result<_>>()?,
        })
    }

    /// The residual with the experts added. Each runs once, on the tokens that chose it.
    fn feed_forward(&self, spec: &ModelSpec, mut hidden: Tensor) -> Result<Tensor> {
        let run = |expert: &Expert, input: &Tensor| -> Result<Tensor> {
            expert.down.apply(&activate(&expert.gate_and_up.apply(input)?, spec.activation)?)
        };
        let input = rms_norm(&hidden, &self.expert_norm, spec.norm_eps)?;
        let Some(router) = &self.router else {
            return hidden.add(&run(&self.experts[0], &input)?);
        };

        let (logits, active) = (router.apply(&input)?, spec.active_experts);
        // [tokens, active].
        let mut chosen: Vec<usize> = Vec::new();
        for logits in to_floats(&logits)?.chunks_exact(spec.experts) {
            chosen.extend(choose_experts(logits, active));
        }
        let columns = indices(chosen.iter().copied())?.reshape((chosen.len() / active, active))?;
        let shares = candle_nn::ops::softmax(&logits.gather(&columns, 1)?, 1)?;
        let shares = shares.reshape((chosen.len(), 1))?;
        for (index, expert) in self.experts.iter().enumerate() {
            let visits: Vec<usize> = (0..chosen.len()).filter(|&at| chosen[at] == index).collect();
            if !visits.is_empty() {
                let tokens = indices(visits.iter().map(|visit| visit / active))?;
                let updates = run(expert, &input.index_select(&tokens, 0)?)?;
                let updates = updates.broadcast_mul(&shares.index_select(&indices(visits)?, 0)?)?;
                hidden = hidden.index_add(&tokens, &updates, 0)?;
            }
        }
        Ok(hidden)
    }
}

impl Decoder {
    /// The bytes that [`Decoder::new`] takes.
    pub fn bytes(spec: &ModelSpec) -> usize {
        let attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim;
        let layer = attention + 3 * spec.experts * spec.intermediate_size;
        (spec.layers.len() * layer + spec.vocab_size).saturating_mul(4 * spec.hidden_size)
    }

    pub fn new(weights: &Weights) -> Result<Self> {
        let spec = &weights.spec;
        if let Some(feature) = spec.untrainable_feature() {
            candle_core::bail!("an adapter cannot be trained for a model with {feature}");
        }
        let weight = weights.head.as_ref().unwrap_or(&weights.embedding).clone();
        let head = Linear { weight, bias: None };
        Ok(Self {
            spec: spec.clone(),
            head: freeze(outputs(&head))?.weight,
            embedding: weights.embedding.clone(),
            layers: weights
                .layers
                .iter()
                .map(|layer| Layer::new(spec, layer))
                .collect::<Result<_>>()?,
            output_norm: weights.output_norm.as_slice().into(),
        })
    }

    /// `[tokens, hidden]`: what the head reads, for tokens at these positions.
    pub fn forward(&self, tokens: &[(Token, usize)], pass: &mut impl Pass) -> Result<Tensor> {
        let (spec, width) = (&self.spec, self.spec.hidden_size);
        let rotation = Rotation::new(&spec.rope, tokens.iter().map(|&(_, at)| at as f32));
        let mut embedded = vec![0.0_f32; tokens.len() * width];
        for (out, &(token, _)) in embedded.chunks_exact_mut(width).zip(tokens) {
            self.embedding.dequantize_row(token as usize, out);
        }
        let mut hidden = tensor(embedded, (tokens.len(), width))?;
        for (index, layer) in self.layers.iter().enumerate() {
            let input = rms_norm(&hidden, &layer.attention_norm, spec.norm_eps)?;
            let heads = rotation.apply(&layer.heads.apply(&input)?, spec.heads + spec.kv_heads)?;
            let attended = pass.attend(index, layer.sinks.as_deref(), &heads)?;
            let residual = pass.hook(index, hidden.add(&layer.output.apply(&attended)?)?)?;
            hidden = layer.feed_forward(spec, residual)?;
        }
        rms_norm(&hidden, &self.output_norm, spec.norm_eps)
    }

    /// `[tokens, vocab]`, outside the graph.
    pub fn logits(&self, output: &Tensor) -> Result<Vec<f32>> {
        to_floats(&output.detach().matmul(&self.head.t()?)?)
    }
}
