//! Mistral and Ministral.

use super::llama::LLAMA;
use super::{Traits, Windows};

pub(super) const MISTRAL: Traits = Traits {
    model_types: &["mistral", "ministral"],
    multimodal_type: Some("mistral3"),
    export_class: None,
    attention_bias: Some(false),
    windows: Windows::Stated,
    window: Some(4096),
    layer_types: true,
    ..LLAMA
};

pub(super) const MINISTRAL3: Traits = Traits {
    model_types: &["ministral3"],
    architecture: "mistral3",
    rope_theta: 1_000_000.0,
    norm_eps: 1e-5,
    sizes: &[("head_dim", 128)],
    window: None,
    layer_types: false,
    ..MISTRAL
};
