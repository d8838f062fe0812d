//! Reads and edits any site of any layer, in the prompt and the reply. For controllers.
//!
//! Edits and readouts are registered once, and then run on the device within each pass.

use serde::Deserialize;

use crate::{Result, Token, imports};

/// A place in a layer, under TransformerLens's name for it, in the order of the pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Site {
    /// What attention adds to the residual.
    AttnOut,
    /// The residual after that.
    ResidMid,
    /// What the feed-forward block adds.
    MlpOut,
    /// The layer's output, before any final norm.
    ResidPost,
}

/// One site of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    /// Counted from 0.
    pub layer: u32,
    /// Where in it.
    pub site: Site,
}

/// The tokens whose passes an edit is part of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Positions {
    /// The prompt's last token and the reply's: the passes that choose the reply.
    Reply,
    /// Every token.
    All,
    /// These, counted from the prompt's first token on into the reply. -1 is the prompt's last.
    Only(Vec<i32>),
}

/// What an edit does to an activation.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// Adds a vector.
    Add(Vec<f32>),
    /// Sets the component along a direction, taken at unit length. A value of 0 ablates it.
    Clamp(Vec<f32>, f32),
    /// Overwrites it.
    Replace(Vec<f32>),
    /// Sets features of an SAE, and keeps what the SAE fails to reconstruct.
    Features(Sae, Vec<(u32, f32)>),
}

/// One change to the model's activations.
#[derive(Clone, Debug, PartialEq)]
pub struct Edit {
    /// Where in the model.
    pub at: Point,
    /// At which tokens.
    pub positions: Positions,
    /// What.
    pub change: Change,
}

/// How many layers the model has.
pub fn layers() -> u32 {
    imports::layers()
}

/// Replaces this guest's edits. They run in order, and are never clipped.
pub fn set_edits(edits: Vec<Edit>) {
    imports::set_edits(edits);
}

/// The prompt's tokens, without any that slid out; empty in `start`.
pub fn prompt_tokens() -> Vec<Token> {
    imports::prompt_tokens()
}

/// An activation's dot product with a direction, after all edits.
#[derive(Clone, Copy, Debug)]
pub struct Projection(u32);

impl Projection {
    /// Has it computed in each step, and with `prompt` at each of the prompt's tokens. Only in `start`.
    pub fn watch(at: Point, direction: &[f32], prompt: bool) -> Self {
        Self(imports::watch(at, Some(direction), prompt))
    }

    /// In the pass that chose the token; `None` outside a step.
    pub fn now(self) -> Option<f32> {
        imports::reading(self.0).pop()
    }

    /// At each of [`prompt_tokens`], from the first step on.
    pub fn of_prompt(self) -> Vec<f32> {
        imports::prompt_reading(self.0, 0, u32::MAX)
    }
}

/// A whole activation, after all edits.
#[derive(Clone, Copy, Debug)]
pub struct Activation(u32);

impl Activation {
    /// Has it kept in each step, and with `prompt` at each of the prompt's tokens. Only in `start`.
    pub fn watch(at: Point, prompt: bool) -> Self {
        Self(imports::watch(at, None, prompt))
    }

    /// In the pass that chose the token; empty outside a step.
    pub fn now(self) -> Vec<f32> {
        imports::reading(self.0)
    }

    /// At one of [`prompt_tokens`], from the first step on; empty past their end.
    pub fn of_prompt(self, index: u32) -> Vec<f32> {
        imports::prompt_reading(self.0, index, 1)
    }
}

/// The logit lens: the likeliest tokens and their logprobs, if each of these were the model's last
/// activation in this step.
pub fn lens(activations: &[Activation], count: u8) -> Vec<Vec<(Token, f32)>> {
    imports::lens(&activations.iter().map(|activation| activation.0).collect::<Vec<_>>(), count)
}

/// A sparse autoencoder, which stays with the host.
#[derive(Clone, Debug, PartialEq)]
pub struct Sae {
    pub(crate) asset: String,
    /// Where it was trained, if its files say.
    pub at: Option<Point>,
    /// How many features it has.
    pub features: u32,
}

impl Sae {
    /// Opens a folder among the guest's assets, as SAELens, sparsify or dictionary_learning saved it.
    pub fn open(asset: &str) -> Result<Self> {
        let (at, features) = imports::open_sae(asset)?;
        Ok(Self { asset: asset.into(), at, features })
    }

    /// The largest `count` active features in this step.
    pub fn encode(&self, activation: Activation, count: u8) -> Vec<(u32, f32)> {
        imports::features(&self.asset, activation.0, false, count).pop().unwrap_or_default()
    }

    /// The same for each of [`prompt_tokens`].
    pub fn encode_prompt(&self, activation: Activation, count: u8) -> Vec<Vec<(u32, f32)>> {
        imports::features(&self.asset, activation.0, true, count)
    }
}
