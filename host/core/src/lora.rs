//! A LoRA as backends read it: low-rank updates of some of a model's matrices.

use std::sync::atomic::{AtomicU64, Ordering};

/// The largest rank that is served.
pub const MAX_LORA_RANK: usize = 1024;

/// A matrix of a layer that a LoRA can update. The last three are those of a layer without experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoraTarget {
    /// Makes the queries.
    Query,
    /// Makes the keys.
    Key,
    /// Makes the values.
    Value,
    /// Follows attention.
    Output,
    /// Makes the activation's gate.
    Gate,
    /// Makes what that gate multiplies.
    Up,
    /// Follows the activation.
    Down,
}

/// What is added to one matrix's product: `input · aᵀ · b`.
#[derive(Debug)]
pub struct LowRank {
    /// The matrix.
    pub target: LoraTarget,
    /// `[rank, inputs]`.
    pub a: Vec<f32>,
    /// `[rank, outputs]`, already scaled, with the outputs in the order of the loaded model's rows.
    pub b: Vec<f32>,
}

/// One version of a LoRA, fitted to one model. It never changes.
#[derive(Debug)]
pub struct Lora {
    id: u64,
    layers: Vec<Vec<LowRank>>,
}

impl Lora {
    /// Takes each layer's updates.
    pub fn new(layers: Vec<Vec<LowRank>>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), layers }
    }

    /// Above 0, and never given to another LoRA or version in this process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The update of one matrix, if it has one.
    pub fn update(&self, layer: usize, target: LoraTarget) -> Option<&LowRank> {
        self.layers.get(layer)?.iter().find(|update| update.target == target)
    }
}
