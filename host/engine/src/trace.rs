//! The record of a turn that `extra.trace` asks for.

use serde::Serialize;
use ws_core::policy::{Strength, Tick};

/// Bytes of notes that one turn's trace holds.
pub(crate) const MAX_NOTE_BYTES: usize = 4 << 20;

/// What happened in a turn.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Trace {
    /// What guests did before the first step.
    pub start: Vec<Action>,
    /// Every step in order. The rewound ones are included, unless a guest is required.
    pub steps: Vec<TraceStep>,
    /// What guests noted.
    pub notes: Vec<Note>,
}

impl Trace {
    /// Marks the newest `count` steps that stand as undone.
    pub(crate) fn mark_rewound(&mut self, count: usize) {
        let standing = self.steps.iter_mut().rev().filter(|step| !step.rewound);
        standing.take(count).for_each(|step| step.rewound = true);
    }

    /// Removes the steps from `first` on, and their notes.
    pub(crate) fn forget_from(&mut self, first: u32) {
        self.steps.truncate(first as usize);
        self.notes.retain(|note| note.step < Some(first));
    }
}

/// A guest's call to an import that changes something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Action {
    /// The guest's place among those of the request.
    pub guest: usize,
    /// The import's name.
    pub action: &'static str,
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
    /// What controllers did while they handled it.
    pub actions: Vec<Action>,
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
    /// The guest's place among those of the request; none for the memory policy.
    pub guest: Option<usize>,
    /// The guest's name for it.
    pub key: String,
    /// The value.
    pub value: serde_json::Value,
}
