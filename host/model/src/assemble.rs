//! Builds [`Weights`] from named tensors, for every family and both formats.

use ws_core::{CacheKind, DeltaSpec, Family, FeedForward, HeadShape, ModelSpec, Result};

use crate::names::{Experts, TensorNames};
use crate::tensors::Tensors;
use crate::{
    Delta, DenseBranch, EmbeddingBlock, Expert, Layer, LayerEmbeddings, Linear, Mixer,
    SharedExpert, Weights, student,
};

/// A validated spec, and the optional tensors that it requires. Other optional tensors are used if
/// they are present.
pub(crate) struct ModelConfig {
    pub(crate) spec: ModelSpec,
    pub(crate) needs_head: bool,
    /// Whether the query, key and value projections must have a bias.
    pub(crate) needs_attention_bias: bool,
    /// What to add to a norm's stored weights to get its gains.
    pub(crate) gain_offset: f32,
    /// Scores are divided by the square root of this. Only a model with head norms may have
    /// another number than its head size.
    pub(crate) score_width: usize,
}

/// Takes every tensor, or says which one is missing, misshapen or left over.
pub(crate) fn assemble(
    model_config: ModelConfig,
    names: &TensorNames,
    mut tensors: Tensors,
) -> Result<Weights> {
    let spec = &model_config.spec;
    let table = [spec.vocab_size, spec.hidden_size];
    let embedding = tensors.matrix(names.embedding, &table)?;
    let has_head = model_config.needs_head || tensors.contains(names.head);
    let head = has_head.then(|| tensors.matrix(names.head, &table)).transpose()?;
    let mut output_norm = tensors.vector(names.output_norm, &[spec.hidden_size])?;
    let layer_embeddings = (spec.layer_embedding_size > 0)
        .then(|| layer_embeddings(spec, names, &mut tensors))
        .transpose()?;
    let mut layers = Vec::new();
    for index in 0..spec.layers.len() {
        let mut reader = LayerReader { spec, names, tensors: &mut tensors, index };
        let mut layer = reader.layer(model_config.needs_attention_bias)?;
        settle_gains(&mut layer, &model_config);
        layers.push(layer);
    }
    offset_gains(&mut output_norm, model_config.gain_offset);
    tensors.finish()?;
    Ok(Weights { spec: model_config.spec, embedding, layer_embeddings, layers, output_norm, head })
}

fn layer_embeddings(
    spec: &ModelSpec,
    names: &TensorNames,
    tensors: &mut Tensors,
) -> Result<LayerEmbeddings> {
    let [table, projection, norm] = names.layer_embeddings;
    let width = spec.layers.len() * spec.layer_embedding_size;
    let table = tensors.matrix(table, &[spec.vocab_size, width])?;
    let weight = tensors.matrix(projection, &[width, spec.hidden_size])?;
    let norm = tensors.vector(norm, &[spec.layer_embedding_size])?;
    Ok(LayerEmbeddings { table, projection: Linear { weight, bias: None }, norm })
}

/// Turns stored norm weights into gains. Those of queries take in any unusual scale of scores.
fn settle_gains(layer: &mut Layer, config: &ModelConfig) {
    let optional = layer.head_norms.iter_mut().chain(&mut layer.post_norms).flatten();
    for gains in optional.chain([&mut layer.attention_norm, &mut layer.expert_norm]) {
        offset_gains(gains, config.gain_offset);
    }
    if let Some([query, _]) = &mut layer.head_norms {
        let scale = (query.len() as f32 / config.score_width as f32).sqrt();
        query.iter_mut().for_each(|gain| *gain *= scale);
    }
}

fn offset_gains(gains: &mut [f32], offset: f32) {
    // Adding 0 would change a weight of -0, and with it the model's fingerprint.
    if offset != 0.0 {
        gains.iter_mut().for_each(|gain| *gain += offset);
    }
}

struct LayerReader<'a> {
    spec: &'a ModelSpec,
    names: &'a TensorNames,
    tensors: &'a mut Tensors,
    index: usize,
}

impl LayerReader<'_> {
    fn layer(&mut self, needs_attention_bias: bool) -> Result<Layer> {
        let (spec, names) = (self.spec, self.names);
        let hidden = spec.hidden_size;
        let attention_norm = self.vector(names.attention_norm, hidden)?;
        let delta = spec.delta.filter(|_| spec.layers[self.index] == CacheKind::State);
        let mixer = match (spec.student, delta) {
            (Some(sizes), _) => student::read_mixer(spec, sizes, self.index, self.tensors)?,
            (None, Some(sizes)) => Mixer::Delta(Box::new(self.delta(sizes)?)),
            (None, None) => self.attention(needs_attention_bias)?,
        };
        let (output, mixed) = match delta {
            Some(sizes) => (names.delta.output, sizes.heads * sizes.head_dim),
            None => (names.output, spec.heads * self.heads().head_dim),
        };
        let output = self.linear(output, &[hidden, mixed], false)?;
        let has_head_norms = spec.head_norms && delta.is_none();
        let head_norms = has_head_norms.then(|| self.head_norms()).transpose()?;
        let post_norms =
            spec.post_norms.then(|| self.norms(names.post_norms, hidden)).transpose()?;
        let dense_norm = if spec.post_norms {
            names.norm_between
        } else if spec.delta.is_some() {
            names.routed_norm
        } else {
            names.dense_norm
        };
        let has_sinks =
            spec.family == Family::GptOss && spec.layers[self.index] != CacheKind::State;
        let sinks = has_sinks.then(|| self.vector(names.sinks, spec.heads)).transpose()?;
        let (expert_norm, router, experts) = match spec.family.traits().feed_forward {
            _ if spec.dense_branch_size > 0 => {
                let own = &names.dense_branch;
                (
                    self.vector(own.expert_norm, hidden)?,
                    Some(self.linear(own.router, &[spec.experts, hidden], false)?),
                    self.unbiased_experts(own.experts, own.fused_experts)?,
                )
            }
            FeedForward::BiasedExperts => (
                self.vector(names.routed_norm, hidden)?,
                Some(self.linear(names.router, &[spec.experts, hidden], true)?),
                self.routed_experts(names.experts, true)?,
            ),
            FeedForward::Experts => (
                self.vector(dense_norm, hidden)?,
                Some(self.linear(names.unbiased_router, &[spec.experts, hidden], false)?),
                self.unbiased_experts(names.unbiased_experts, names.fused_experts)?,
            ),
            FeedForward::Dense | FeedForward::Fused => {
                (self.vector(dense_norm, hidden)?, None, vec![self.dense_expert()?])
            }
        };
        let shared_expert =
            (spec.shared_expert_size > 0).then(|| self.shared_expert()).transpose()?;
        let dense_branch =
            (spec.dense_branch_size > 0).then(|| self.dense_branch(dense_norm)).transpose()?;
        let embedding_block =
            (spec.layer_embedding_size > 0).then(|| self.embedding_block()).transpose()?;
        let scalar = spec.layer_scalars.then(|| self.vector(names.scalar, 1)).transpose()?;
        Ok(Layer {
            attention_norm,
            mixer,
            head_norms,
            post_norms,
            output,
            sinks,
            expert_norm,
            router,
            experts,
            shared_expert,
            dense_branch,
            embedding_block,
            scalar: scalar.map(|only| only[0]),
        })
    }

    fn heads(&self) -> HeadShape {
        self.spec.heads_of(self.spec.layers[self.index])
    }

    fn attention(&mut self, needs_bias: bool) -> Result<Mixer> {
        let (spec, names) = (self.spec, self.names);
        let (hidden, HeadShape { kv_heads, head_dim }) = (spec.hidden_size, self.heads());
        let (q_dim, kv_dim) = (spec.heads * head_dim, kv_heads * head_dim);
        let q_dim = if spec.attention_gate { 2 * q_dim } else { q_dim };
        let shares_kv = spec.shares_kv(self.index);
        if self.tensors.contains(&self.name(names.fused_query_key_value, ".weight")) {
            let fused = self.linear(
                names.fused_query_key_value,
                &[q_dim + 2 * kv_dim, hidden],
                needs_bias,
            )?;
            if shares_kv {
                return Ok(Mixer::SharedKv(Box::new(fused.select(0, q_dim, 1))));
            }
            let parts = [(0, q_dim), (q_dim, kv_dim), (q_dim + kv_dim, kv_dim)];
            let parts = parts.map(|(first, count)| fused.select(first, count, 1));
            return Ok(Mixer::Attention(Box::new(parts)));
        }
        let [query, key, value] = names.query_key_value;
        let query = self.linear(query, &[q_dim, hidden], needs_bias)?;
        if shares_kv {
            for suffix in [".weight", ".bias"] {
                self.discard(key, suffix);
                self.discard(value, suffix);
            }
            return Ok(Mixer::SharedKv(Box::new(query)));
        }
        let key = self.linear(key, &[kv_dim, hidden], needs_bias)?;
        if spec.has_keys_as_values(self.index) {
            return Ok(Mixer::KeysAsValues(Box::new([query, key])));
        }
        let value = self.linear(value, &[kv_dim, hidden], needs_bias)?;
        Ok(Mixer::Attention(Box::new([query, key, value])))
    }

    fn head_norms(&mut self) -> Result<[Vec<f32>; 2]> {
        let ([query, key], head_dim) = (self.names.head_norms, self.heads().head_dim);
        if self.spec.shares_kv(self.index) {
            self.discard(key, "");
            return Ok([self.vector(query, head_dim)?, Vec::new()]);
        }
        self.norms([query, key], head_dim)
    }

    /// Released checkpoints hold key and value tensors for the layers that share KV, which
    /// transformers and llama.cpp ignore too.
    fn discard(&mut self, stem: &str, suffix: &str) {
        let name = self.name(stem, suffix);
        self.tensors.discard(&name);
    }

    fn dense_branch(&mut self, norm: &str) -> Result<DenseBranch> {
        let (spec, names) = (self.spec, self.names);
        let (hidden, own) = (spec.hidden_size, &names.dense_branch);
        // The router's input is also divided by the square root of its width.
        let mut router_norm = self.vector(own.router_norm, hidden)?;
        router_norm.iter_mut().for_each(|gain| *gain /= (hidden as f32).sqrt());
        Ok(DenseBranch {
            norm: self.vector(norm, hidden)?,
            expert: self.dense_expert()?,
            router_norm,
            expert_scales: self.vector(own.expert_scales, spec.experts)?,
            post_norms: self.norms(own.post_norms, hidden)?,
        })
    }

    fn embedding_block(&mut self) -> Result<EmbeddingBlock> {
        let (hidden, inner) = (self.spec.hidden_size, self.spec.layer_embedding_size);
        let [gate, down, norm] = self.names.embedding_block;
        Ok(EmbeddingBlock {
            gate: self.linear(gate, &[inner, hidden], false)?,
            down: self.linear(down, &[hidden, inner], false)?,
            norm: self.vector(norm, hidden)?,
        })
    }

    fn delta(&mut self, sizes: DeltaSpec) -> Result<Delta> {
        let names = &self.names.delta;
        let DeltaSpec { heads, head_dim, taps, .. } = sizes;
        let [mixed, gate, strength, forget] = names.inputs;
        let [wide, narrow] = names.joined_inputs.map_or([None; 2], |pair| pair.map(Some));
        let [mixed, gate] = self.pair([mixed, gate], wide, [sizes.channels(), heads * head_dim])?;
        let [strength, forget] = self.pair([strength, forget], narrow, [heads; 2])?;

        let mut shape = vec![sizes.channels()];
        shape.extend(names.convolution_axes);
        shape.push(taps);
        let name = self.name(names.convolution, "");
        let stored = self.tensors.vector(&name, &shape)?;
        let mut convolution = Vec::new();
        for part in 0..3 {
            for head in 0..heads {
                let own = sizes.channels_of(part, head);
                convolution.extend_from_slice(&stored[own.start * taps..own.end * taps]);
            }
        }

        let rates: Vec<f32> =
            self.vector(names.rates, heads)?.into_iter().map(names.rate).collect();
        if let Some(rate) = rates.iter().find(|rate| !rate.is_finite() || **rate < 0.0) {
            let name = self.name(names.rates, "");
            let cause = format!(
                "tensor `{name}` should give finite rates of decay from 0 up, found {rate}"
            );
            return Err(self.tensors.invalid(cause));
        }
        Ok(Delta {
            inputs: [mixed, gate, strength, forget],
            convolution,
            rates,
            forget_bias: self.vector(names.forget_bias, heads)?,
            norm: self.vector(names.norm, head_dim)?,
        })
    }

    /// Two projections of the layer's input, which the checkpoint may hold as one.
    fn pair(
        &mut self,
        stems: [&str; 2],
        joined: Option<&str>,
        [first, second]: [usize; 2],
    ) -> Result<[Linear; 2]> {
        let hidden = self.spec.hidden_size;
        if let Some(stem) = joined
            && self.tensors.contains(&self.name(stem, ".weight"))
        {
            let both = self.linear(stem, &[first + second, hidden], false)?;
            return Ok([both.select(0, first, 1), both.select(first, second, 1)]);
        }
        Ok([
            self.linear(stems[0], &[first, hidden], false)?,
            self.linear(stems[1], &[second, hidden], false)?,
        ])
    }

    fn shared_expert(&mut self) -> Result<SharedExpert> {
        let (hidden, inner) = (self.spec.hidden_size, self.spec.shared_expert_size);
        let [gate, up, down, share] = self.names.shared_expert;
        let expert = Expert {
            gate: self.linear(gate, &[inner, hidden], false)?,
            up: self.linear(up, &[inner, hidden], false)?,
            down: self.linear(down, &[hidden, inner], false)?,
        };
        Ok(SharedExpert { expert, share: self.linear(share, &[1, hidden], false)? })
    }

    fn unbiased_experts(&mut self, apart: Experts, fused: [&str; 2]) -> Result<Vec<Expert>> {
        let spec = self.spec;
        let [gate_up, down] = fused.map(|stem| self.name(stem, ""));
        if !self.tensors.contains(&gate_up) {
            return self.routed_experts(apart, false);
        }
        let (count, hidden, inner) = (spec.experts, spec.hidden_size, spec.intermediate_size);
        let both = Linear {
            weight: self.tensors.matrix(&gate_up, &[count, 2 * inner, hidden])?,
            bias: None,
        };
        let downs =
            Linear { weight: self.tensors.matrix(&down, &[count, hidden, inner])?, bias: None };
        let expert = |index: usize| Expert {
            gate: both.select(2 * index * inner, inner, 1),
            up: both.select((2 * index + 1) * inner, inner, 1),
            down: downs.select(index * hidden, hidden, 1),
        };
        Ok((0..count).map(expert).collect())
    }

    fn norms(&mut self, [first, second]: [&str; 2], len: usize) -> Result<[Vec<f32>; 2]> {
        Ok([self.vector(first, len)?, self.vector(second, len)?])
    }

    fn dense_expert(&mut self) -> Result<Expert> {
        let (names, hidden, inner) =
            (self.names, self.spec.hidden_size, self.spec.dense_size(self.index));
        let (gate, up) = if self.spec.family.traits().feed_forward == FeedForward::Fused {
            let fused = self.linear(names.fused_gate_up, &[2 * inner, hidden], false)?;
            (fused.select(0, inner, 1), fused.select(inner, inner, 1))
        } else {
            let shape = [inner, hidden];
            (self.linear(names.gate, &shape, false)?, self.linear(names.up, &shape, false)?)
        };
        Ok(Expert { gate, up, down: self.linear(names.down, &[hidden, inner], false)? })
    }

    fn routed_experts(&mut self, stored: Experts, needs_bias: bool) -> Result<Vec<Expert>> {
        let spec = self.spec;
        let (count, hidden, inner) = (spec.experts, spec.hidden_size, spec.intermediate_size);
        let (gates, ups, downs) = match stored {
            Experts::Numbered { stem, parts } => return self.numbered_experts(stem, parts),
            Experts::Separate { gate, up, down } => (
                self.linear(gate, &[count, inner, hidden], needs_bias)?,
                self.linear(up, &[count, inner, hidden], needs_bias)?,
                self.linear(down, &[count, hidden, inner], needs_bias)?,
            ),
            Experts::Interleaved { gate_up, down } => {
                let both = self.packed_or_transposed(gate_up, [count, 2 * inner, hidden])?;
                let downs = self.packed_or_transposed(down, [count, hidden, inner])?;
                (both.select(0, count * inner, 2), both.select(1, count * inner, 2), downs)
            }
        };
        let expert = |index: usize| Expert {
            gate: gates.select(index * inner, inner, 1),
            up: ups.select(index * inner, inner, 1),
            down: downs.select(index * hidden, hidden, 1),
        };
        Ok((0..count).map(expert).collect())
    }

    fn numbered_experts(&mut self, stem: &str, parts: [&str; 3]) -> Result<Vec<Expert>> {
        let (hidden, inner) = (self.spec.hidden_size, self.spec.intermediate_size);
        let mut experts = Vec::new();
        for number in 0..self.spec.experts {
            let [gate, up, down] = parts.map(|part| format!("{stem}.{number}.{part}"));
            experts.push(Expert {
                gate: self.linear(&gate, &[inner, hidden], false)?,
                up: self.linear(&up, &[inner, hidden], false)?,
                down: self.linear(&down, &[hidden, inner], false)?,
            });
        }
        let types = |own: &Expert| [&own.gate, &own.up, &own.down].map(|part| part.weight.dtype());
        if let Some(number) = experts.iter().position(|own| types(own) != types(&experts[0])) {
            let name = self.name(stem, "");
            let cause =
                format!("the tensors of `{name}.{number}` should have the types of `{name}.0`");
            return Err(self.tensors.invalid(cause));
        }
        Ok(experts)
    }

    /// One of [`Experts::Interleaved`], as `[experts * outputs, inputs]`.
    fn packed_or_transposed(&mut self, stem: &str, shape: [usize; 3]) -> Result<Linear> {
        let (name, bias) = (self.name(stem, ""), self.name(stem, "_bias"));
        let weight = if self.tensors.contains(&name) {
            self.tensors.transposed_stack(&name, shape)?
        } else {
            self.tensors.mxfp4_stack(&name, shape)?
        };
        Ok(Linear { weight, bias: Some(self.tensors.vector(&bias, &shape[..2])?) })
    }

    /// The last axis of `shape` is the inputs.
    fn linear(&mut self, stem: &str, shape: &[usize], needs_bias: bool) -> Result<Linear> {
        let (weight, bias) = (self.name(stem, ".weight"), self.name(stem, ".bias"));
        let weight = self.tensors.matrix(&weight, shape)?;
        let has_bias = needs_bias || self.tensors.contains(&bias);
        let bias = has_bias.then(|| self.tensors.vector(&bias, &shape[..shape.len() - 1]));
        Ok(Linear { weight, bias: bias.transpose()? })
    }

    fn vector(&mut self, stem: &str, len: usize) -> Result<Vec<f32>> {
        let name = self.name(stem, "");
        self.tensors.vector(&name, &[len])
    }

    fn name(&self, stem: &str, suffix: &str) -> String {
        format!("{}.{}.{stem}{suffix}", self.names.layer, self.index)
    }
}
