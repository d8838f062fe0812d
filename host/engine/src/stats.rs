//! The engine's load and totals, for other threads to read.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Mutex, OnceLock};

use serde::Serialize;
use ws_core::BackendError;

/// The engine's load after its last step, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Stats {
    /// Sequences in the batch. A search counts once.
    pub running: usize,
    /// Sequences waiting to join the batch.
    pub queued: usize,
    /// KV pages held by running sequences, in all pools.
    pub pages_used: usize,
    /// Their size.
    pub cache_bytes: u64,
    /// KV pages in all pools.
    pub pages_total: usize,
    /// The share of the fullest pool that is held.
    pub kv_pressure: f32,
    /// Times that a sequence gave up its pages, to resume later.
    pub preemptions: u64,
    /// Those of them in which the pages went to host memory instead of being recomputed.
    pub spills: u64,
    /// Bytes of pages in host memory now.
    pub spilled_bytes: u64,
    /// Times that a sequence gave up virtual KV in order not to fail.
    pub squeezes: u64,
    /// Real tokens that ended sequences had evicted.
    pub evicted_tokens: u64,
    /// Times that the device clamped a sequence's values to F16's range in a step.
    pub clamps: u64,
    /// Steps run.
    pub steps: u64,
    /// Time that the backend took over them.
    pub device_seconds: f64,
    /// Prompt tokens of admitted requests.
    pub prompt_tokens: u64,
    /// Those of them that came from the prefix cache.
    pub cached_tokens: u64,
    /// Tokens sampled, the rewound ones included.
    pub generated_tokens: u64,
    /// Drafted and forced tokens that a step ran before they were sampled.
    pub guessed_tokens: u64,
    /// Those of them that saved a step.
    pub verified_tokens: u64,
}

/// What the scheduler publishes.
#[derive(Default)]
pub(crate) struct SharedStats {
    pub stats: Mutex<Stats>,
    /// Sequences that have a queue slot reserved, or were submitted and have not ended.
    pub live: AtomicUsize,
    /// How often each required guest has taken each action.
    pub interventions: Mutex<BTreeMap<(String, &'static str), u64>>,
    /// What stopped the engine.
    pub failure: OnceLock<BackendError>,
}
