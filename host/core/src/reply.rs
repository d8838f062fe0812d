//! A reply as the client reads it: reasoning, content and calls.

use serde::Serialize;

use crate::Token;
use crate::policy::Message;

/// A piece of a reply. Its text is never empty and never splits a character.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
    /// More reasoning.
    Reasoning(String),
    /// More visible text.
    Content(String),
    /// A call begins.
    CallStart {
        /// Counts this reply's calls from 0.
        index: usize,
        /// The function.
        name: String,
    },
    /// More of a call's arguments.
    CallArguments {
        /// The call.
        index: usize,
        /// The next part of its JSON.
        text: String,
    },
}

/// A part of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    /// The reasoning.
    Reasoning,
    /// The visible text.
    Content,
    /// The arguments of the call with this index.
    Call(usize),
}

/// What one token adds to a reply.
#[derive(Clone, Debug, Default)]
pub struct Parsed {
    /// The text that can now be sent.
    pub deltas: Vec<Delta>,
    /// The part that the token belongs to, even if its text is held back; none for markup.
    pub section: Option<Section>,
    /// Whether the text has ended the turn, as a stop string does.
    pub stopped: bool,
}

/// Detokenises one reply, splits it into its parts and checks for stop strings. It runs on the
/// engine thread.
pub trait OutputParser: Send {
    /// Takes the next token, an end-of-turn token included.
    fn push(&mut self, token: Token) -> Parsed;
    /// Undoes the newest `count` tokens, none of which was committed.
    fn rewind(&mut self, count: usize);
    /// Notes that the oldest `count` tokens that could be rewound no longer can.
    fn commit(&mut self, count: usize);
    /// Ends the reply. Returns the text that was held back, and the whole reply.
    fn finish(&mut self) -> (Parsed, Message);
}

/// OpenAI's `finish_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// The model, a stop string or a guest ended the turn.
    Stop,
    /// A limit cut it short, or a guest ended it before it had its required format.
    Length,
    /// The model ended it with calls to answer.
    ToolCalls,
}
