//! Turns a conversation into a prompt, and a model's tokens back into a reply.
//!
//! Make one [`ChatFormat`] for a model. For each request, [`ChatFormat::prepare`] (or
//! [`ChatFormat::prepare_completion`]) gives a [`Prepared`]: the prompt, and for each choice a
//! parser and perhaps a constraint.

mod conversation;
mod deltas;
mod error;
mod format;
mod grammar;
mod harmony;
mod prepared;
mod reply;
mod slide;
mod template;

pub use conversation::{
    Conversation, Message, ReasoningEffort, ResponseFormat, Role, Tool, ToolCall, ToolChoice,
    ToolInput,
};
pub use error::Error;
pub use format::{ChatFormat, FormatOptions, Prompt};
pub use grammar::{Grammar, Schemas};
pub use prepared::Prepared;
pub use reply::{Reply, ReplyParser};
pub use slide::{TruncatedPrompt, Truncation};
