//! What goes into the engine and what comes back.

use std::time::Instant;

use serde::Serialize;
use ws_core::Token;
use ws_core::policy::{Constraint, Controller, Gate, Memory, Strength, Transcript};

use crate::{Overflow, Turn, Warning};

/// The request's own sampling settings. [`ws_core::Draw`] defines how they combine.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 1 keeps all.
    pub top_p: f32,
    /// 0 keeps all.
    pub top_k: u32,
    /// 0 keeps all.
    pub min_p: f32,
    /// Taken once from the logit of each token already generated.
    pub presence_penalty: f32,
    /// Taken from it once for each time that it was generated.
    pub frequency_penalty: f32,
    /// Added to logits.
    pub logit_bias: Vec<(Token, f32)>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
        }
    }
}

/// One sequence to generate. Start from [`Request::new`].
pub struct Request {
    /// At least one token.
    pub prompt: Vec<Token>,
    /// The state that this request's guests were started on.
    pub turn: Turn,
    /// None runs until the model stops or the context is full; when sliding, for one context's
    /// worth of tokens. 0 only reads the prompt.
    pub max_tokens: Option<usize>,
    /// What happens if the sequence outgrows the context; none is the engine's own setting.
    pub overflow: Option<Overflow>,
    /// The first tokens of the prompt, which sliding never evicts.
    pub pinned: usize,
    /// Tokens that the caller has already cut out of the prompt. They count as evicted.
    pub evicted: usize,
    /// When the sequence fails with [`Error::Timeout`](crate::Error::Timeout), whether or not
    /// anybody reads its events.
    pub deadline: Option<Instant>,
    /// How tokens are picked.
    pub sampling: Sampling,
    /// Tokens that end the turn. They are delivered like any other.
    pub stop_tokens: Vec<Token>,
    /// Alternatives to report with each token.
    pub top_logprobs: usize,
    /// Whether to send [`Event::Prompt`].
    pub score_prompt: bool,
    /// Requests share cached prefixes only within one scope, such as a tenant's name.
    pub cache_scope: String,
    /// None continues at every step.
    pub controller: Option<Box<dyn Controller>>,
    /// None leaves the strength as configured.
    pub gate: Option<Box<dyn Gate>>,
    /// A grammar for the reply.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Finds stop strings, and gives the controller the reply.
    pub transcript: Option<Box<dyn Transcript>>,
    /// The prompt token in front of which text recalled or broadcast before generation sits.
    pub recall_at: usize,
    /// Answers [`Turn::recall`]; without it, that does nothing.
    pub memory: Option<Box<dyn Memory>>,
}

impl Request {
    /// A request with default sampling, no limit and no guests.
    pub fn new(prompt: Vec<Token>, turn: Turn) -> Self {
        Self {
            prompt,
            turn,
            max_tokens: None,
            overflow: None,
            pinned: 0,
            evicted: 0,
            deadline: None,
            sampling: Sampling::default(),
            stop_tokens: Vec::new(),
            top_logprobs: 0,
            score_prompt: false,
            cache_scope: String::new(),
            controller: None,
            gate: None,
            constraint: None,
            transcript: None,
            recall_at: 0,
            memory: None,
        }
    }
}

/// A token with the model's own view of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Scored {
    /// The token.
    pub token: Token,
    /// In nats.
    pub logprob: f32,
    /// In nats.
    pub entropy: f32,
    /// [`Request::top_logprobs`] alternatives, best first.
    pub top: Vec<(Token, f32)>,
}

/// A generation is an optional `Prompt`, any number of `Token`s, then `Finished` or `Failed`.
#[derive(Clone, Debug)]
pub enum Event {
    /// Every prompt token but the first.
    Prompt(Vec<Scored>),
    /// A token that can no longer be rewound.
    Token(Scored),
    /// The turn ended well.
    Finished(Box<Outcome>),
    /// It did not.
    Failed(crate::Error),
}

/// Why a turn ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// A stop token or a stop string.
    Stop,
    /// `max_tokens`, or the end of the context.
    Length,
    /// The controller halted, for this reason.
    Halted(String),
    /// The controller asks the user this; it belongs at the end of the reply's content.
    Asked(String),
}

/// The end of a turn.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Why it ended.
    pub finish: Finish,
    /// Whether the controller ended the turn before the reply had its required format.
    pub malformed: bool,
    /// What the host's limits took from the turn.
    pub warnings: Vec<Warning>,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Empty unless the turn was traced.
    pub trace: Trace,
    /// Real tokens, of the prompt or the reply, that the model stopped seeing.
    pub evicted_tokens: usize,
    /// What the controller asked to have remembered.
    pub proposals: Vec<Proposal>,
    /// The slots at the end; empty without a workspace.
    pub snapshot: Vec<f32>,
}

/// An episode that a controller proposes.
#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    /// What was wanted.
    pub goal: String,
    /// What was done.
    pub decision: String,
    /// What came of it.
    pub outcome: String,
    /// The controller's labels.
    pub tags: Vec<String>,
    /// The slots when it was proposed.
    pub snapshot: Vec<f32>,
}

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
    pub tick: ws_core::policy::Tick,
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
