//! Llama, from which the other families state their differences.

use super::{FeedForward, Traits, Windows};
use crate::{Activation, Pairing};

pub(super) const LLAMA: Traits = Traits {
    model_types: &["llama"],
    multimodal_type: None,
    architecture: "llama",
    export_class: Some("LlamaForCausalLM"),
    rope_theta: 10_000.0,
    norm_eps: 1e-6,
    window_rope_theta: None,
    sizes: &[],
    tied: false,
    gguf_pairing: Pairing::Adjacent,
    partial_rotary: false,
    rotary_share: 1.0,
    attention_bias: None,
    head_norms: false,
    post_norms: false,
    attention_gate: false,
    delta_layers: false,
    gemma4_layers: false,
    shared_expert: false,
    gain_offset: 0.0,
    scales_embedding: false,
    windows: Windows::Never,
    window: None,
    layer_types: false,
    feed_forward: FeedForward::Dense,
    activation: Activation::SwiGlu,
};
