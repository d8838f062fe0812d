//! The families of checkpoints. Each is a [`Traits`], from which the readers of both formats build a
//! [`crate::ModelSpec`].

mod gemma;
mod gpt_oss;
mod llama;
mod mistral;
mod phi;
mod qwen;

pub use self::gpt_oss::SWIGLU_LIMIT;
use crate::{Activation, CacheKind, Pairing};

/// The family a checkpoint came from. It decides tensor names and the chat format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// OpenAI's gpt-oss.
    GptOss,
    /// Llama and its relatives, such as SmolLM2.
    Llama,
    /// Qwen2 and Qwen2.5.
    Qwen2,
    /// Qwen3's dense models.
    Qwen3,
    /// Qwen3's mixtures of experts.
    Qwen3Moe,
    /// The dense models of Qwen3.5 and 3.6.
    Qwen35,
    /// Their mixtures of experts.
    Qwen35Moe,
    /// Mistral and the first Ministral. GGUF calls them Llama.
    Mistral,
    /// Ministral 3.
    Ministral3,
    /// Phi-3, Phi-3.5 and Phi-4.
    Phi3,
    /// Gemma 3.
    Gemma3,
    /// Gemma 4.
    Gemma4,
    /// Gemma 4 Unified, whose text model differs only in its defaults. GGUF calls it Gemma 4.
    Gemma4Unified,
}

/// What a family's checkpoints leave unsaid.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Its values of `model_type`, the usual one first.
    pub model_types: &'static [&'static str],
    /// The `model_type` of a multimodal folder that may hold it under `text_config`.
    pub multimodal_type: Option<&'static str>,
    /// Its `general.architecture` in GGUF.
    pub architecture: &'static str,
    /// Its class in transformers, if it can be exported.
    pub export_class: Option<&'static str>,
    /// The default RoPE base.
    pub rope_theta: f64,
    /// The default epsilon of RMSNorm.
    pub norm_eps: f64,
    /// The default RoPE base of window layers, if they have their own.
    pub window_rope_theta: Option<f64>,
    /// Defaults for sizes in `config.json`, by key.
    pub sizes: &'static [(&'static str, usize)],
    /// The default of `tie_word_embeddings`.
    pub tied: bool,
    /// The order in which llama.cpp's converter leaves query and key rows.
    pub gguf_pairing: Pairing,
    /// Whether RoPE may cover only the start of a head.
    pub partial_rotary: bool,
    /// The default of `partial_rotary_factor`.
    pub rotary_share: f64,
    /// Whether queries, keys and values have biases. None leaves it to `attention_bias`.
    pub attention_bias: Option<bool>,
    /// See [`crate::ModelSpec::head_norms`].
    pub head_norms: bool,
    /// See [`crate::ModelSpec::post_norms`].
    pub post_norms: bool,
    /// See [`crate::ModelSpec::attention_gate`].
    pub attention_gate: bool,
    /// Whether gated delta layers replace attention in some layers.
    pub delta_layers: bool,
    /// Whether its layers are Gemma 4's: scores are not scaled, RoPE is proportional, and the
    /// checkpoint describes each layer's heads and blocks.
    pub gemma4_layers: bool,
    /// Whether every token also visits a shared expert.
    pub shared_expert: bool,
    /// What to add to a folder's norm weights to get their gains. GGUF stores the gains.
    pub gain_offset: f32,
    /// Whether embeddings are multiplied by the square root of their width.
    pub scales_embedding: bool,
    /// Which layers have a sliding window.
    pub windows: Windows,
    /// The window of a configuration that has no `sliding_window`.
    pub window: Option<usize>,
    /// Whether `layer_types` overrides [`Self::windows`].
    pub layer_types: bool,
    /// How the feed-forward block is stored.
    pub feed_forward: FeedForward,
    /// Its nonlinearity.
    pub activation: Activation,
}

impl Traits {
    /// The default of a size in `config.json`.
    pub fn size(&self, key: &str) -> Option<usize> {
        self.sizes.iter().find(|entry| entry.0 == key).map(|entry| entry.1)
    }

    /// [`crate::ModelSpec::embedding_scale`] for a model of this width.
    pub fn embedding_scale(&self, hidden_size: usize) -> f32 {
        if self.scales_embedding { (hidden_size as f32).sqrt() } else { 1.0 }
    }
}

/// Which of a family's layers have a sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Windows {
    /// None.
    Never,
    /// All but the last of every so many.
    Periodic(usize),
    /// All, if the checkpoint has a window.
    Stated,
    /// All, under `use_sliding_window`. GGUF has none.
    Switched,
    /// Those from `max_window_layers` on, under `use_sliding_window`. GGUF has none.
    SwitchedLate,
}

/// How a family stores its feed-forward block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeedForward {
    /// Gate, up and down projections.
    Dense,
    /// The same, with gate and up in one tensor.
    Fused,
    /// A router and experts, without biases.
    Experts,
    /// A router and experts, with biases.
    BiasedExperts,
}

impl Family {
    /// Every family. Of two with one GGUF architecture, a file belongs to the first.
    pub const ALL: &[Self] = &[
        Self::GptOss,
        Self::Llama,
        Self::Qwen2,
        Self::Qwen3,
        Self::Qwen3Moe,
        Self::Qwen35,
        Self::Qwen35Moe,
        Self::Mistral,
        Self::Ministral3,
        Self::Phi3,
        Self::Gemma3,
        Self::Gemma4,
        Self::Gemma4Unified,
    ];

    /// Its names, defaults and layout.
    pub fn traits(self) -> Traits {
        match self {
            Self::GptOss => gpt_oss::GPT_OSS,
            Self::Llama => llama::LLAMA,
            Self::Qwen2 => qwen::QWEN2,
            Self::Qwen3 => qwen::QWEN3,
            Self::Qwen3Moe => qwen::QWEN3_MOE,
            Self::Qwen35 => qwen::QWEN35,
            Self::Qwen35Moe => qwen::QWEN35_MOE,
            Self::Mistral => mistral::MISTRAL,
            Self::Ministral3 => mistral::MINISTRAL3,
            Self::Phi3 => phi::PHI3,
            Self::Gemma3 => gemma::GEMMA3,
            Self::Gemma4 => gemma::GEMMA4,
            Self::Gemma4Unified => gemma::GEMMA4_UNIFIED,
        }
    }

    /// The first family whose traits pass a test.
    pub fn find(test: impl Fn(Traits) -> bool) -> Option<Self> {
        Self::ALL.iter().copied().find(|family| test(family.traits()))
    }

    /// The RoPE base of a checkpoint that states none.
    pub fn default_rope_theta(self) -> f64 {
        self.traits().rope_theta
    }

    /// `limit` matters to gpt-oss only.
    pub fn activation(self, limit: f64) -> Activation {
        match self.traits().activation {
            Activation::ClampedSwiGlu { alpha, .. } => {
                Activation::ClampedSwiGlu { alpha, limit: limit as f32 }
            }
            unclamped => unclamped,
        }
    }

    /// Each layer's cache. Unless the family's windows are periodic, the layers from `first_window`
    /// on have one.
    pub fn caches(self, layers: usize, first_window: Option<usize>) -> Vec<CacheKind> {
        let slides = |layer: usize| match self.traits().windows {
            Windows::Periodic(period) => !(layer + 1).is_multiple_of(period),
            _ => first_window.is_some_and(|first| layer >= first),
        };
        (0..layers)
            .map(|layer| if slides(layer) { CacheKind::Window } else { CacheKind::Full })
            .collect()
    }
}
