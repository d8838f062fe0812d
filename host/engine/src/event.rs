//! What the engine sends back.

use ws_core::Token;
use ws_core::policy::Message;
use ws_core::reply::{Delta, FinishReason, Parsed};

use crate::{Trace, Warning};

/// A token with its logprob, before logit bias, mask and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprob {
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
    Prompt(Vec<TokenLogprob>),
    /// A token that can no longer be rewound, and what it adds to the reply.
    Token(TokenLogprob, Parsed),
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
    /// That reason in OpenAI's terms.
    pub reason: FinishReason,
    /// The stop string that ended it.
    pub stop_string: Option<String>,
    /// The text that the parser held back until the end.
    pub deltas: Vec<Delta>,
    /// The whole reply.
    pub reply: Message,
    /// Its tokens.
    pub tokens: Vec<Token>,
    /// Tokens that were generated and left out: those of other branches, and of refused calls.
    pub discarded_tokens: usize,
    /// The prediction's tokens that the reply holds, and those that it does not. Both are 0 if the
    /// prediction was not used.
    pub predicted_tokens: (usize, usize),
    /// The host's limits that affected the turn.
    pub warnings: Vec<Warning>,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Empty unless the turn was traced.
    pub trace: Trace,
    /// Real tokens, of the prompt or the reply, that the model stopped seeing.
    pub evicted_tokens: usize,
    /// What the controllers asked to have remembered.
    pub proposals: Vec<Proposal>,
    /// For each call of [`ControlHandle::capture`](crate::ControlHandle::capture), `[rows, hidden]`. It
    /// is empty if a guest ended the turn in `start`.
    pub activations: Vec<Vec<f32>>,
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
