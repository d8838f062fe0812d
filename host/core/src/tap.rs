//! Reads and edits of a pass's activations, at any layer and token.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Sae;

/// The most taps in one batch entry.
pub const MAX_TAPS: usize = 2048;
/// The most rows that a backend unembeds or encodes at once.
pub const MAX_ROWS: usize = 8;

/// `[hidden]`. A backend may keep its copy for as long as the pointer is the same.
pub type Vector = Arc<[f32]>;

/// A place in a layer, under TransformerLens's name for it, in the order of the pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

impl Site {
    /// Every site.
    pub const ALL: [Self; 4] = [Self::AttnOut, Self::ResidMid, Self::MlpOut, Self::ResidPost];

    /// Its name in requests and files.
    pub fn name(self) -> &'static str {
        ["attn_out", "resid_mid", "mlp_out", "resid_post"][self as usize]
    }
}

/// One site of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Point {
    /// Counted from 0.
    pub layer: usize,
    /// Where in it.
    pub site: Site,
}

impl fmt::Display for Point {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} of layer {}", self.site.name(), self.layer)
    }
}

/// Sets a feature of an activation `x` to `value`, by `x += (value - feature) * write`. The feature
/// is `read · x + bias` where that is over `floor`, and 0 elsewhere.
#[derive(Clone, Debug, PartialEq)]
pub struct Clamp {
    /// Measures the feature.
    pub read: Vector,
    /// Is added to that.
    pub bias: f32,
    /// Minus infinity for a plain projection.
    pub floor: f32,
    /// What one unit of the feature adds.
    pub write: Vector,
    /// The feature's new value.
    pub value: f32,
    /// Whether it measures `x` as the clamp just before it did, as the features of one SAE are
    /// measured. False for the first of them.
    pub is_joint: bool,
    /// Raises the floor, at each token, to that of this SAE's top k.
    pub top_k: Option<TopK>,
}

/// An SAE that keeps only its largest features. It is compared by identity.
#[derive(Clone)]
pub struct TopK(pub Arc<Sae>);

impl PartialEq for TopK {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for TopK {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "TopK({})", self.0.top_k)
    }
}

/// What a tap does to each of its tokens' activations.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// Adds a vector.
    Add(Vector),
    /// Sets a feature.
    Clamp(Clamp),
    /// Overwrites it.
    Replace(Vector),
    /// Reads its dot product with a direction.
    Project(Vector),
    /// Reads all of it.
    Capture,
}

impl Op {
    /// The numbers that it reads of each token; 0 for an edit.
    pub fn reading_width(&self, hidden: usize) -> usize {
        match self {
            Self::Project(_) => 1,
            Self::Capture => hidden,
            Self::Add(_) | Self::Clamp(_) | Self::Replace(_) => 0,
        }
    }

    /// What it reads with, and what it writes.
    pub fn vectors(&self) -> [Option<&Vector>; 2] {
        match self {
            Self::Add(vector) | Self::Replace(vector) => [None, Some(vector)],
            Self::Clamp(clamp) => [Some(&clamp.read), Some(&clamp.write)],
            Self::Project(direction) => [Some(direction), None],
            Self::Capture => [None, None],
        }
    }
}

/// One read or edit in a batch entry.
#[derive(Clone, Debug, PartialEq)]
pub struct Tap {
    /// Where.
    pub point: Point,
    /// Indexes the entry's tokens.
    pub tokens: Range<usize>,
    /// What.
    pub op: Op,
}
