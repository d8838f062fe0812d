//! A reply as the client reads it: reasoning, content and calls.

use serde::{Deserialize, Serialize};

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

impl Delta {
    /// The index of the call that it is part of.
    pub fn call(&self) -> Option<usize> {
        match self {
            Self::CallStart { index, .. } | Self::CallArguments { index, .. } => Some(*index),
            Self::Reasoning(_) | Self::Content(_) => None,
        }
    }
}

/// A part of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Section {
    /// The reasoning.
    Reasoning,
    /// The visible text.
    Content,
    /// The arguments of the call with this index.
    Call(usize),
}

/// Where a reply stands, as guests are told it. None is markup.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The newest token's part.
    pub token: Option<Section>,
    /// The part that text would go to next.
    pub next: Option<Section>,
}

/// The tokens that move a reply into its reasoning and out of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReasoningMarkup {
    /// Begins a reply with reasoning.
    pub open: Vec<Token>,
    /// Ends the reasoning, and begins the answer.
    pub close: Vec<Token>,
}

/// A call whose arguments are complete.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FinishedCall {
    /// Counts this reply's calls from 0.
    pub index: usize,
    /// The function.
    pub name: String,
    /// As the client would get them. A model may write JSON that is not valid.
    pub arguments: String,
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
    /// At the reply's end, the stop string that ended it.
    pub stop_string: Option<String>,
    /// The calls that the token finishes.
    pub finished_calls: Vec<FinishedCall>,
    /// Whether it leaves a call open.
    pub in_call: bool,
}

/// Detokenises one reply, splits it into its parts and checks for stop strings.
pub trait OutputParser: Send {
    /// Takes the next token, an end-of-turn token included.
    fn push(&mut self, token: Token) -> Parsed;
    /// Undoes the newest `count` tokens, none of which was committed.
    fn rewind(&mut self, count: usize);
    /// Notes that the oldest `count` tokens that could be rewound no longer can.
    fn commit(&mut self, count: usize);
    /// Where the reply stands. After a rewind, only `next` holds.
    fn place(&self) -> Place;
    /// A copy, for another branch of the reply.
    fn fork(&self) -> Box<dyn OutputParser>;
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

impl FinishReason {
    /// Its name in the API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}
