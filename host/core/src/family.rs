//! Each family's defaults, which GGUF and Hugging Face checkpoints may leave out.

use crate::{Activation, CacheKind, Family, Yarn};

/// gpt-oss's clamp, unless a checkpoint names another.
pub const SWIGLU_LIMIT: f64 = 7.0;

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

impl Family {
    /// The RoPE base of a checkpoint that states none.
    pub fn default_rope_theta(self) -> f64 {
        if self == Self::GptOss { 150_000.0 } else { 10_000.0 }
    }

    /// `limit` matters to gpt-oss only.
    pub fn activation(self, limit: f64) -> Activation {
        match self {
            Self::GptOss => Activation::ClampedSwiGlu { alpha: 1.702, limit: limit as f32 },
            _ => Activation::SwiGlu,
        }
    }

    /// Each layer's cache. In gpt-oss the even layers have the window; in the others, those from
    /// `first_window` on.
    pub fn caches(self, layers: usize, first_window: Option<usize>) -> Vec<CacheKind> {
        let slides = |layer: usize| match self {
            Self::GptOss => layer.is_multiple_of(2),
            _ => first_window.is_some_and(|first| layer >= first),
        };
        (0..layers)
            .map(|layer| if slides(layer) { CacheKind::Window } else { CacheKind::Full })
            .collect()
    }
}
