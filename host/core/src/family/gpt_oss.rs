//! gpt-oss.

use super::llama::LLAMA;
use super::{FeedForward, Traits, Windows};
use crate::{Activation, Pairing, Yarn};

/// gpt-oss's clamp, unless a checkpoint names another.
pub const SWIGLU_LIMIT: f64 = 7.0;

pub(super) const GPT_OSS: Traits = Traits {
    model_types: &["gpt_oss"],
    architecture: "gpt-oss",
    export_class: Some("GptOssForCausalLM"),
    rope_theta: 150_000.0,
    norm_eps: 1e-5,
    sizes: &[("head_dim", 64)],
    gguf_pairing: Pairing::Halves,
    windows: Windows::Periodic(2),
    window: Some(128),
    layer_types: true,
    feed_forward: FeedForward::BiasedExperts,
    activation: Activation::ClampedSwiGlu { alpha: 1.702, limit: SWIGLU_LIMIT as f32 },
    ..LLAMA
};

impl Yarn {
    /// gpt-oss's settings.
    pub const GPT_OSS: Self = Self {
        factor: 32.0,
        original_context: 4096.0,
        beta_fast: 32.0,
        beta_slow: 1.0,
        truncate: false,
    };
}
