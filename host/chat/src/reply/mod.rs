//! Reads a model's tokens as reasoning, content and calls.

mod calls;
mod parser;
mod stops;
mod transcript;
mod utf8;

pub(crate) use calls::{CALL_CLOSE, CALL_OPEN, CallRules};
pub use parser::ReplyParser;
pub(crate) use parser::Syntax;
pub(crate) use transcript::ReplyTranscript;

use crate::ToolCall;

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

/// What a token is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Section {
    Reasoning,
    Content,
    /// The arguments of the call with this index.
    Call(usize),
}

/// The deltas of one token, with neighbours of one section joined.
#[derive(Default)]
pub(crate) struct Deltas(Vec<Delta>);

impl Deltas {
    pub fn text(&mut self, section: Section, more: &str) {
        if more.is_empty() {
            return;
        }
        match (section, self.0.last_mut()) {
            (Section::Reasoning, Some(Delta::Reasoning(text)))
            | (Section::Content, Some(Delta::Content(text)))
            | (Section::Call(_), Some(Delta::CallArguments { text, .. })) => text.push_str(more),
            (Section::Reasoning, _) => self.0.push(Delta::Reasoning(more.to_owned())),
            (Section::Content, _) => self.0.push(Delta::Content(more.to_owned())),
            (Section::Call(index), _) => {
                self.0.push(Delta::CallArguments { index, text: more.to_owned() });
            }
        }
    }

    pub fn call(&mut self, index: usize, name: String) {
        self.0.push(Delta::CallStart { index, name });
    }
}

/// The sum of a reply's deltas.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// The reasoning.
    pub reasoning: String,
    /// The visible text.
    pub content: String,
    /// The calls, with empty ids.
    pub calls: Vec<ToolCall>,
}

impl Reply {
    fn apply(&mut self, delta: &Delta) {
        match delta {
            Delta::Reasoning(text) => self.reasoning.push_str(text),
            Delta::Content(text) => self.content.push_str(text),
            Delta::CallStart { name, .. } => {
                self.calls.push(ToolCall { name: name.clone(), ..ToolCall::default() });
            }
            Delta::CallArguments { index, text } => {
                if let Some(call) = self.calls.get_mut(*index) {
                    call.arguments.push_str(text);
                }
            }
        }
    }
}

impl From<Reply> for ws_core::policy::Message {
    fn from(reply: Reply) -> Self {
        Self {
            role: "assistant".to_owned(),
            text: reply.content,
            reasoning: Some(reply.reasoning).filter(|reasoning| !reasoning.is_empty()),
            calls: reply
                .calls
                .into_iter()
                .map(|call| (call.name.into(), call.arguments.into()))
                .collect(),
        }
    }
}
