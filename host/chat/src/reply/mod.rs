//! Reads a model's tokens as reasoning, content and calls.

mod calls;
mod parser;
mod reasoning;
mod rewind;
mod stops;
mod tagged;
mod utf8;

pub(crate) use calls::{
    ARGUMENTS_MARKER, CALL_CLOSE, CALL_OPEN, CALLS_MARKER, CallFormat, CallRules, FUNCTION,
    FUNCTION_END, GEMMA_CALL_CLOSE, GEMMA_CALL_HEAD, GEMMA_CALL_OPEN, GEMMA_QUOTE, ID_MARKER,
    PARAMETER, PARAMETER_END, Types, text_call_head,
};
pub use parser::ReplyParser;
pub(crate) use parser::Syntax;
pub(crate) use reasoning::{ReasoningRules, ReasoningStart, ReasoningTags};
pub(crate) use rewind::RewindableParser;
pub(crate) use tagged::TaggedRules;
use ws_core::reply::Delta;

use crate::ToolCall;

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
        let calls = reply.calls.into_iter().map(|call| (call.name.into(), call.arguments.into()));
        Self {
            name: None,
            role: "assistant".to_owned(),
            text: reply.content,
            reasoning: Some(reply.reasoning).filter(|reasoning| !reasoning.is_empty()),
            calls: calls.collect(),
        }
    }
}

impl From<&ws_core::policy::Message> for Reply {
    fn from(message: &ws_core::policy::Message) -> Self {
        let calls = message.calls.iter().map(|(name, arguments)| ToolCall {
            name: name.to_string(),
            arguments: arguments.to_string(),
            ..ToolCall::default()
        });
        let reasoning = message.reasoning.clone().unwrap_or_default();
        Self { reasoning, content: message.text.clone(), calls: calls.collect() }
    }
}
