//! Gemma 3 and Gemma 4.

use super::llama::LLAMA;
use super::{Traits, Windows};
use crate::{Activation, Pairing};

pub(super) const GEMMA3: Traits = Traits {
    model_types: &["gemma3_text"],
    multimodal_type: Some("gemma3"),
    architecture: "gemma3",
    export_class: None,
    sizes: &[
        ("vocab_size", 262_208),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
        ("max_position_embeddings", 131_072),
        ("query_pre_attn_scalar", 256),
    ],
    tied: true,
    rope_theta: 1_000_000.0,
    window_rope_theta: Some(10_000.0),
    gguf_pairing: Pairing::Halves,
    head_norms: true,
    post_norms: true,
    gain_offset: 1.0,
    scales_embedding: true,
    windows: Windows::Periodic(6),
    window: Some(4096),
    layer_types: true,
    activation: Activation::GeGlu,
    ..LLAMA
};

pub(super) const GEMMA4: Traits = Traits {
    model_types: &["gemma4_text"],
    multimodal_type: Some("gemma4"),
    architecture: "gemma4",
    sizes: &[
        ("vocab_size", 262_144),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
        ("max_position_embeddings", 131_072),
        ("hidden_size_per_layer_input", 256),
    ],
    gemma4_layers: true,
    gain_offset: 0.0,
    window: Some(512),
    ..GEMMA3
};

pub(super) const GEMMA4_UNIFIED: Traits = Traits {
    model_types: &["gemma4_unified_text"],
    multimodal_type: Some("gemma4_unified"),
    sizes: &[
        ("vocab_size", 262_144),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
        ("max_position_embeddings", 262_144),
    ],
    window: Some(1024),
    ..GEMMA4
};
