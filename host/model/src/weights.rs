//! A decoder's tensors under one set of names, whatever file they came from.

use ws_core::ModelSpec;

use crate::Matrix;
use crate::student::{Kda, Tpa};

/// `weight · x + bias`.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Matrix,
    /// `[outputs]`.
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    /// A view of `count` outputs: `first`, `first + step` and so on.
    pub(crate) fn select(&self, first: usize, count: usize, step: usize) -> Self {
        let pick = |bias: &[f32]| bias[first..].iter().step_by(step).take(count).copied().collect();
        Self {
            weight: self.weight.select(first, count, step),
            bias: self.bias.as_deref().map(pick),
        }
    }
}

/// A gated feed-forward block.
#[derive(Clone, Debug)]
pub struct Expert {
    /// `[intermediate, hidden]`.
    pub gate: Linear,
    /// `[intermediate, hidden]`.
    pub up: Linear,
    /// `[hidden, intermediate]`. The routing weight multiplies its result, bias included.
    pub down: Linear,
}

/// An expert that every token visits.
#[derive(Clone, Debug)]
pub struct SharedExpert {
    /// Its width is [`ModelSpec::shared_expert_size`].
    pub expert: Expert,
    /// `[1, hidden]`. Its sigmoid multiplies the expert's result.
    pub share: Linear,
}

/// A dense block beside a layer's experts. The two read the residual through a norm each, as the
/// router does, and their results are added after a norm each.
#[derive(Clone, Debug)]
pub struct DenseBranch {
    /// `[hidden]`.
    pub norm: Vec<f32>,
    /// Its width is [`ModelSpec::dense_size`].
    pub expert: Expert,
    /// `[hidden]`.
    pub router_norm: Vec<f32>,
    /// `[experts]`: multiplies each routed expert's share.
    pub expert_scales: Vec<f32>,
    /// `[hidden]` for the dense block's result and for the experts'.
    pub post_norms: [Vec<f32>; 2],
}

/// What gives each layer an embedding of a token. `E` is [`ModelSpec::layer_embedding_size`].
#[derive(Clone, Debug)]
pub struct LayerEmbeddings {
    /// `[vocab, layers * E]`.
    pub table: Matrix,
    /// `[layers * E, hidden]`, applied to the token's ordinary embedding.
    pub projection: Linear,
    /// `[E]`, for each layer's part of that product.
    pub norm: Vec<f32>,
}

/// `x += norm(down(activation(gate(x), embedding)))`, for a layer's embedding of the token.
#[derive(Clone, Debug)]
pub struct EmbeddingBlock {
    /// `[E, hidden]`.
    pub gate: Linear,
    /// `[hidden, E]`.
    pub down: Linear,
    /// `[hidden]`.
    pub norm: Vec<f32>,
}

/// A gated delta layer. `H` and `D` are the value heads and head size of [`ModelSpec::delta`].
#[derive(Clone, Debug)]
pub struct Delta {
    /// Queries, keys and values together, `[channels, hidden]`; the output's gate,
    /// `[H * D, hidden]`; then the strength of writing and that of forgetting, each `[H, hidden]`.
    pub inputs: [Linear; 4],
    /// `[3, H, D, taps]`, with a key head's repeated for each value head that reads it.
    pub convolution: Vec<f32>,
    /// `[H]`. A state decays by `exp(-rate * softplus(forget + bias))`.
    pub rates: Vec<f32>,
    /// `[H]`.
    pub forget_bias: Vec<f32>,
    /// `[D]`: the gains of each head's output.
    pub norm: Vec<f32>,
}

/// A layer's token mixer: attention, or what replaces it.
#[derive(Clone, Debug)]
pub enum Mixer {
    /// The query projection, `[heads * head_dim, hidden]`, then those of keys and values,
    /// `[kv_heads * head_dim, hidden]`. Under [`ModelSpec::attention_gate`], each head's query rows
    /// are followed by as many for its gate.
    Attention(Box<[Linear; 3]>),
    /// Attention under [`ModelSpec::keys_as_values`]: the query and key projections.
    KeysAsValues(Box<[Linear; 2]>),
    /// Attention in one of [`ModelSpec::shared_kv_layers`]: the query projection.
    SharedKv(Box<Linear>),
    /// A gated delta layer.
    Delta(Box<Delta>),
    /// A student's softmax layer.
    Tpa(Box<Tpa>),
    /// A student's recurrent layer.
    Kda(Box<Kda>),
}

impl Mixer {
    /// The projections of the layer's input.
    pub fn inputs(&self) -> Vec<&Linear> {
        match self {
            Self::Attention(projections) => projections.iter().collect(),
            Self::KeysAsValues(projections) => projections.iter().collect(),
            Self::SharedKv(query) => vec![&**query],
            Self::Delta(delta) => delta.inputs.iter().collect(),
            Self::Tpa(tpa) => tpa.inputs().into(),
            Self::Kda(kda) => kda.inputs().into(),
        }
    }

    /// The projections of the layer's input, mutably.
    pub fn inputs_mut(&mut self) -> Vec<&mut Linear> {
        match self {
            Self::Attention(projections) => projections.iter_mut().collect(),
            Self::KeysAsValues(projections) => projections.iter_mut().collect(),
            Self::SharedKv(query) => vec![&mut **query],
            Self::Delta(delta) => delta.inputs.iter_mut().collect(),
            Self::Tpa(tpa) => {
                tpa.factors.iter_mut().flat_map(|pair| [&mut pair.heads, &mut pair.dims]).collect()
            }
            Self::Kda(kda) => {
                let small = [&mut kda.forget_in, &mut kda.gate_in, &mut kda.strength];
                kda.query_key_value.iter_mut().chain(small).collect()
            }
        }
    }
}

/// `x += output(mixer(norm(x))); x += experts(norm(x))`.
#[derive(Clone, Debug)]
pub struct Layer {
    /// `[hidden]`.
    pub attention_norm: Vec<f32>,
    /// Gives each token its heads' outputs, from itself and those before it.
    pub mixer: Mixer,
    /// `[head_dim]` for queries and for keys, under [`ModelSpec::head_norms`]. The second is empty
    /// in a layer that shares KV.
    pub head_norms: Option<[Vec<f32>; 2]>,
    /// `[hidden]` for attention's output and the experts', under [`ModelSpec::post_norms`].
    pub post_norms: Option<[Vec<f32>; 2]>,
    /// From the mixer's outputs to `[hidden]`.
    pub output: Linear,
    /// `[heads]`: an unscaled logit that joins each softmax and has no value.
    pub sinks: Option<Vec<f32>>,
    /// `[hidden]`.
    pub expert_norm: Vec<f32>,
    /// `[experts, hidden]`; the softmax runs over the chosen experts only. None in a dense model.
    pub router: Option<Linear>,
    /// A dense model has one. Within a layer, all experts' matrices of one role share a type.
    pub experts: Vec<Expert>,
    /// Adds to the routed experts.
    pub shared_expert: Option<SharedExpert>,
    /// Under [`ModelSpec::dense_branch_size`].
    pub dense_branch: Option<DenseBranch>,
    /// Follows the feed-forward block, under [`ModelSpec::layer_embedding_size`].
    pub embedding_block: Option<EmbeddingBlock>,
    /// Multiplies the layer's output, under [`ModelSpec::layer_scalars`].
    pub scalar: Option<f32>,
}

/// A decoder's weights, whose shapes have been checked against its spec.
#[derive(Clone, Debug)]
pub struct Weights {
    /// The architecture and sizes.
    pub spec: ModelSpec,
    /// `[vocab, hidden]`.
    pub embedding: Matrix,
    /// Under [`ModelSpec::layer_embedding_size`].
    pub layer_embeddings: Option<LayerEmbeddings>,
    /// The decoder layers, first to last.
    pub layers: Vec<Layer>,
    /// `[hidden]`.
    pub output_norm: Vec<f32>,
    /// `[vocab, hidden]`; none if the head is tied to the embedding.
    pub head: Option<Matrix>,
}
