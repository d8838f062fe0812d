//! What guests are told, and the traits through which grammars and memory take part in a step.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Token;

/// All that is pushed to a guest each step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tick {
    /// Counts generated tokens from 0.
    pub step: u32,
    /// The token being handled.
    pub token: Token,
    /// In nats, before logit bias, mask and temperature.
    pub logprob: f32,
    /// In nats, before logit bias, mask and temperature.
    pub entropy: f32,
}

/// A gate's answer; each part runs from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Strength {
    /// For virtual KV.
    pub kv: f32,
    /// For the residual delta.
    pub residual: f32,
}

/// A message of the conversation, as guests see it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// `system`, `developer`, `user`, `assistant` or `tool`.
    pub role: String,
    /// The writer's name, if the message gives one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The visible text.
    pub text: String,
    /// The assistant's reasoning.
    pub reasoning: Option<String>,
    /// The name and JSON arguments of each call made; for a tool's result, the call it answers.
    /// They are shared, since any number of results may answer one large call.
    pub calls: Vec<(Arc<str>, Arc<str>)>,
}

/// Why a guest's call failed. The engine adds the guest's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Fault(pub String);

/// Limits a reply to a grammar. Errors are messages for the client.
pub trait Constraint: Send {
    /// The tokens that may come next, in the layout of [`crate::SamplingMetadata::mask`]; none
    /// allows all. Once the grammar is complete, it allows only tokens that end the turn.
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String>;
    /// The usual spelling of any text that must come next, less the last tokens if those could merge
    /// with what follows.
    fn forced(&self) -> Vec<Token>;
    /// Takes a token that the mask allowed. Tokens that end the turn are not passed.
    fn push(&mut self, token: Token) -> Result<(), String>;
    /// Rolls back to the first `length` tokens.
    fn truncate(&mut self, length: usize) -> Result<(), String>;
    /// Whether the reply would have its format if it ended now. With `more_text`, arbitrary text
    /// is added to it first. `has_calls` says whether a call has begun.
    fn is_satisfied(&mut self, more_text: bool, has_calls: bool) -> bool;
    /// A copy, for another branch of the reply.
    fn fork(&self) -> Box<dyn Constraint>;
}

/// Text on its way into virtual KV.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recalled {
    /// What the model reads. Tokens past the retention cap are dropped.
    pub tokens: Vec<Token>,
    /// One entry for each episode in it, which may be empty. Each is offered to slot attention for
    /// one step, folded to a probe's width.
    pub features: Vec<Vec<f32>>,
}

/// Why a recall failed, as a message for the client.
#[derive(Debug)]
pub enum RecallFailure {
    /// The store cannot be reached for now.
    Unavailable(String),
    /// Any other cause.
    Other(String),
}

/// Takes the result of a recall, on any thread. Dropping it counts as a failure.
pub type RecallReply = Box<dyn FnOnce(Result<Recalled, RecallFailure>) + Send>;

/// One sequence's access to memory. Its methods must only hand work to another thread.
pub trait Memory: Send {
    /// Starts a search. The sequence is parked until `reply` is called. An empty cue stands for the
    /// turn that is being answered.
    fn recall(&mut self, cue: String, reply: RecallReply);
    /// Takes consecutive tokens that have left the real KV, so that later searches can find them.
    fn evicted(&mut self, tokens: Vec<Token>);
    /// A copy, for another branch of the reply. No search is under way.
    fn fork(&self) -> Box<dyn Memory>;
}
