//! One item of a response's output.

use serde_json::{Value, json};

use super::tools::Callee;
use crate::api::logprobs::LogprobEntry;
use crate::api::random_id;

/// What an item holds.
#[derive(PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    /// Visible text.
    Message,
    /// The arguments of a call.
    Call {
        /// What the call's result refers to.
        call_id: String,
        /// The tool.
        callee: Callee,
    },
}

/// An item that is being written.
pub struct Item {
    pub id: String,
    pub kind: Kind,
    /// Its text or arguments so far.
    pub text: String,
    /// The logprobs of a message's tokens, if they are wanted.
    pub logprobs: Vec<LogprobEntry>,
}

impl Item {
    pub fn new(kind: Kind) -> Self {
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call { callee: Callee { is_custom: true, .. }, .. } => "ctc",
            Kind::Call { .. } => "fc",
        };
        Self {
            id: format!("{prefix}_{}", random_id()),
            kind,
            text: String::new(),
            logprobs: Vec::new(),
        }
    }

    /// The name of the event that adds to it.
    pub fn delta_event(&self) -> &'static str {
        match self.kind {
            Kind::Reasoning => "response.reasoning_text.delta",
            Kind::Message => "response.output_text.delta",
            Kind::Call { callee: Callee { is_custom: true, .. }, .. } => {
                "response.custom_tool_call_input.delta"
            }
            Kind::Call { .. } => "response.function_call_arguments.delta",
        }
    }

    /// The name and own fields of the event that gives its whole text.
    pub fn done_event(&self) -> (&'static str, Value) {
        match &self.kind {
            Kind::Reasoning => ("response.reasoning_text.done", json!({"text": self.text})),
            Kind::Message => {
                ("response.output_text.done", json!({"text": self.text, "logprobs": self.logprobs}))
            }
            Kind::Call { callee, .. } if callee.is_custom => {
                ("response.custom_tool_call_input.done", json!({"input": self.text}))
            }
            Kind::Call { callee, .. } => (
                "response.function_call_arguments.done",
                json!({"name": callee.name, "arguments": self.text}),
            ),
        }
    }

    /// Its one content part. A call has none.
    pub fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Message => Some(json!({
                "type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs,
            })),
            Kind::Call { .. } => None,
        }
    }

    /// The item as clients see it, holding `part`.
    pub fn to_json(&self, status: &str, part: Option<Value>) -> Value {
        let (id, content) = (&self.id, Vec::from_iter(part));
        match &self.kind {
            Kind::Reasoning => {
                json!({"id": id, "type": "reasoning", "status": status, "summary": [], "content": content})
            }
            Kind::Message => {
                json!({"id": id, "type": "message", "status": status, "role": "assistant", "content": content})
            }
            Kind::Call { call_id, callee: Callee { namespace, name, is_custom } } => {
                let (kind, field) = if *is_custom {
                    ("custom_tool_call", "input")
                } else {
                    ("function_call", "arguments")
                };
                let mut call = json!({
                    "id": id, "type": kind, "status": status, "call_id": call_id, "name": name, field: self.text,
                });
                if let Some(namespace) = namespace {
                    call["namespace"] = json!(namespace);
                }
                call
            }
        }
    }
}
