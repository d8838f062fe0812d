//! What the reader of a checkpoint format returns.

use std::path::PathBuf;

use ws_core::Yarn;
use ws_tokenizer::Tokenizer;

use crate::inventory::QuantLabel;
use crate::{SamplingDefaults, Weights};

/// A checkpoint, before any quantisation.
pub(crate) struct Loaded {
    pub(crate) weights: Weights,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) sampling: SamplingDefaults,
    /// What the file claims to hold.
    pub(crate) label: Option<QuantLabel>,
    pub(crate) format: Format,
}

/// The format that a checkpoint was read from, with what an export needs beyond the spec.
pub(crate) enum Format {
    Folder(PathBuf),
    Gguf(RopeSettings),
}

/// RoPE as GGUF metadata states it, before any stated scale or divisors.
#[derive(Clone, Copy)]
pub(crate) struct RopeSettings {
    pub(crate) theta: f64,
    pub(crate) scaling: Scaling,
}

#[derive(Clone, Copy)]
pub(crate) enum Scaling {
    /// Every frequency is divided by this, which may be 1.
    Linear(f64),
    Yarn(Yarn),
}
