//! A decoder's tensors under one set of names, whatever file they came from.

use crate::{Matrix, ModelSpec};

/// `weight · x + bias`.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Matrix,
    /// `[outputs]`.
    pub bias: Option<Vec<f32>>,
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

/// `x += attention(norm(x)); x += experts(norm(x))`.
#[derive(Clone, Debug)]
pub struct Layer {
    /// `[hidden]`.
    pub attention_norm: Vec<f32>,
    /// `[heads * head_dim, hidden]`.
    pub query: Linear,
    /// `[kv_heads * head_dim, hidden]`.
    pub key: Linear,
    /// `[kv_heads * head_dim, hidden]`.
    pub value: Linear,
    /// `[hidden, heads * head_dim]`.
    pub output: Linear,
    /// `[heads]`: an unscaled logit that joins each softmax and has no value.
    pub sinks: Option<Vec<f32>>,
    /// `[hidden]`.
    pub expert_norm: Vec<f32>,
    /// `[experts, hidden]`; the softmax runs over the chosen experts only. None in a dense model.
    pub router: Option<Linear>,
    /// A dense model has one. Within a layer, all experts' matrices of one role share a type.
    pub experts: Vec<Expert>,
}

/// A decoder whose shapes have been checked against its description.
#[derive(Clone, Debug)]
pub struct Weights {
    /// The description.
    pub spec: ModelSpec,
    /// `[vocab, hidden]`.
    pub embedding: Matrix,
    /// In order.
    pub layers: Vec<Layer>,
    /// `[hidden]`.
    pub output_norm: Vec<f32>,
    /// `[vocab, hidden]`; none if the head is tied to the embedding.
    pub head: Option<Matrix>,
}
