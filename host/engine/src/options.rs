//! The engine's settings.

use serde::{Deserialize, Serialize};

/// The scheduler's limits. The backend's options give the sizes of a step.
#[derive(Clone, Copy, Debug)]
pub struct EngineOptions {
    /// The most tokens in a prompt and its reply; none means the model's trained length.
    pub context_length: Option<usize>,
    /// The most requests that may wait to join the batch.
    pub max_queue: usize,
    /// The most prompt tokens in a step that other sequences decode in. It bounds the pause that a
    /// long prompt causes in their streams.
    pub max_mixed_tokens: usize,
    /// The most events that a client may leave unread before its request fails.
    pub max_backlog: usize,
    /// Whether requests reuse each other's KV.
    pub prefix_cache: bool,
    /// What happens when a sequence outgrows the context, unless its request says otherwise.
    pub overflow: Overflow,
    /// The most real tokens to keep under [`Overflow::Slide`]; none keeps as many as the context
    /// and the pool hold.
    pub window: Option<usize>,
    /// The first tokens, which a context shift never evicts: at most a quarter of the window,
    /// rounded up to whole pages.
    pub keep_first: usize,
    /// Host memory for the pages of preempted sequences and of expired texts; 0 spills nothing.
    pub spill_bytes: u64,
    /// Whether steps verify drafts. Forced tokens share a step either way.
    pub drafts: bool,
    /// Whether guests handle a token while its forward pass runs. That gains only on a GPU.
    pub overlap: bool,
}

/// What happens when a sequence outgrows the context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Overflow {
    /// A context shift evicts the oldest tokens after the first ones, and the sequence carries on.
    Slide,
    /// A prompt that does not fit is refused, and a reply ends where the context does.
    #[default]
    Error,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            context_length: None,
            max_queue: 1024,
            max_mixed_tokens: 512,
            max_backlog: 8192,
            prefix_cache: true,
            overflow: Overflow::Error,
            window: None,
            keep_first: 256,
            spill_bytes: 0,
            drafts: true,
            overlap: false,
        }
    }
}
