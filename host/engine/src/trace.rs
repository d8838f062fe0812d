//! The record of a turn that `extra.trace` asks for.

use serde::Serialize;
use ws_core::policy::{Strength, Tick};

/// Bytes of notes that one turn's trace holds.
pub(crate) const MAX_NOTE_BYTES: usize = 4 << 20;

/// What happened in a turn.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Trace {
    /// Every step in order, the rewound ones included.
    pub steps: Vec<TraceStep>,
    /// What guests noted.
    pub notes: Vec<Note>,
}

/// One traced step.
#[derive(Clone, Debug, Serialize)]
pub struct TraceStep {
    /// The tick's fields.
    #[serde(flatten)]
    pub tick: Tick,
    /// Whether a controller forced the token.
    pub forced: bool,
    /// Whether it was undone later.
    pub rewound: bool,
    /// The gate's answer.
    pub gate: Option<Strength>,
    /// For each hooked layer, the norm of what was added to its residual.
    pub write_norms: Vec<f32>,
    /// For each hooked layer, the norm of the KV synthesised in this step.
    pub kv_norms: Vec<f32>,
    /// How far each slot moved, as a root mean square.
    pub slot_drift: Vec<f32>,
    /// Entries of recalled text that this step saw.
    pub recalled_entries: usize,
    /// Synthesised entries that it saw.
    pub synthesised_entries: usize,
    /// Picks of the latest search.
    pub memory_hits: usize,
}

/// A value that a guest added to the trace.
#[derive(Clone, Debug, Serialize)]
pub struct Note {
    /// The step being handled; none outside a step.
    pub step: Option<u32>,
    /// The guest's name for it.
    pub key: String,
    /// The value.
    pub value: serde_json::Value,
}
