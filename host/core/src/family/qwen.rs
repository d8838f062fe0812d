//! Qwen2, Qwen3 and Qwen3.5.

use super::llama::LLAMA;
use super::{FeedForward, Traits, Windows};
use crate::Pairing;

pub(super) const QWEN2: Traits = Traits {
    model_types: &["qwen2"],
    architecture: "qwen2",
    export_class: Some("Qwen2ForCausalLM"),
    gguf_pairing: Pairing::Halves,
    attention_bias: Some(true),
    windows: Windows::SwitchedLate,
    window: Some(4096),
    layer_types: true,
    ..LLAMA
};

pub(super) const QWEN3: Traits = Traits {
    model_types: &["qwen3"],
    architecture: "qwen3",
    export_class: None,
    sizes: &[("head_dim", 128)],
    attention_bias: None,
    head_norms: true,
    ..QWEN2
};

pub(super) const QWEN3_MOE: Traits = Traits {
    model_types: &["qwen3_moe"],
    architecture: "qwen3moe",
    sizes: &[],
    windows: Windows::Switched,
    layer_types: false,
    feed_forward: FeedForward::Experts,
    ..QWEN3
};

pub(super) const QWEN35: Traits = Traits {
    model_types: &["qwen3_5_text"],
    multimodal_type: Some("qwen3_5"),
    architecture: "qwen35",
    sizes: &[("head_dim", 256)],
    partial_rotary: true,
    rotary_share: 0.25,
    attention_gate: true,
    delta_layers: true,
    gain_offset: 1.0,
    windows: Windows::Never,
    window: None,
    layer_types: false,
    ..QWEN3
};

pub(super) const QWEN35_MOE: Traits = Traits {
    model_types: &["qwen3_5_moe_text"],
    multimodal_type: Some("qwen3_5_moe"),
    architecture: "qwen35moe",
    shared_expert: true,
    feed_forward: FeedForward::Experts,
    ..QWEN35
};
