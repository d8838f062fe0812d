//! Phi-3, whose architecture Phi-3.5 and Phi-4 share.

use super::llama::LLAMA;
use super::{FeedForward, Traits, Windows};
use crate::Pairing;

pub(super) const PHI3: Traits = Traits {
    model_types: &["phi3"],
    architecture: "phi3",
    export_class: Some("Phi3ForCausalLM"),
    norm_eps: 1e-5,
    gguf_pairing: Pairing::Halves,
    partial_rotary: true,
    attention_bias: Some(false),
    windows: Windows::Stated,
    feed_forward: FeedForward::Fused,
    ..LLAMA
};
