//! What the reply is, in any model's format. For controllers.

use crate::{Token, imports};

/// A part of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    /// What the client never reads, such as a header or a tag.
    Markup,
    /// The model's reasoning.
    Reasoning,
    /// The visible text.
    Content,
    /// A call's arguments.
    Arguments,
}

/// Tokens to [`force`](crate::decode::force).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReasoningMarkup {
    /// Begins a reply with reasoning.
    pub open: Vec<Token>,
    /// Ends the reasoning, and begins the answer.
    pub close: Vec<Token>,
}

/// A finished call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// Counts the reply's calls from 0.
    pub index: u32,
    /// The function.
    pub name: String,
    /// As the client would get them. A model may write arguments that are not JSON.
    pub arguments: String,
}

impl Call {
    /// Ends the turn as [`halt`](crate::decode::halt) does, without this call. It needs
    /// [`review_calls`], and works only in the step that finishes the call.
    pub fn refuse(&self, reason: &str) {
        imports::refuse(self.index, reason);
    }
}

/// The section of the token being handled.
pub fn section() -> Section {
    imports::token_section()
}

/// The section that text after that token would be part of.
pub fn next_section() -> Section {
    imports::next_section()
}

/// `None` if the model's format has no reasoning.
pub fn reasoning_markup() -> Option<ReasoningMarkup> {
    imports::reasoning_markup().map(|(open, close)| ReasoningMarkup { open, close })
}

/// Keeps each call from the client until this guest has had the step that finishes it. A call that is
/// never finished is never sent. Only in `start`.
pub fn review_calls() {
    imports::review_calls();
}

/// The calls that the token being handled finishes.
pub fn finished_calls() -> Vec<Call> {
    imports::finished_calls()
}
