//! A reply's content blocks, and the events that build them.

use serde_json::{Map, Value, json};
use ws_core::reply::Delta;

use crate::api::random_id;

#[derive(PartialEq)]
enum Kind {
    Thinking,
    Text,
    ToolUse { id: String, name: String },
}

impl Kind {
    /// Arguments are sent once they are whole, since clients would make do with a part of them.
    fn is_held(&self) -> bool {
        matches!(self, Self::ToolUse { .. })
    }

    /// A block of this kind. A call's `text` is its arguments.
    fn block(&self, text: &str) -> Value {
        match self {
            Self::Thinking => json!({"type": "thinking", "thinking": text, "signature": ""}),
            Self::Text => json!({"type": "text", "text": text}),
            Self::ToolUse { id, name } => {
                json!({"type": "tool_use", "id": id, "name": name, "input": input(text)})
            }
        }
    }

    /// A call's `text` is all of its arguments.
    fn delta(&self, text: &str) -> Value {
        match self {
            Self::Thinking => json!({"type": "thinking_delta", "thinking": text}),
            Self::Text => json!({"type": "text_delta", "text": text}),
            Self::ToolUse { .. } => {
                json!({"type": "input_json_delta", "partial_json": input(text).to_string()})
            }
        }
    }
}

/// An input must be an object. Anything else is wrapped, so that the tool refuses it and does not
/// run without its arguments.
fn input(arguments: &str) -> Value {
    if arguments.trim().is_empty() {
        return json!({});
    }
    let parsed = serde_json::from_str::<Map<String, Value>>(arguments);
    parsed.map_or_else(|_| json!({"INVALID_JSON": arguments}), Value::Object)
}

/// The blocks so far, each with its text. The last is open.
#[derive(Default)]
pub struct Content(Vec<(Kind, String)>);

impl Content {
    /// Returns the events for this delta.
    pub fn add(&mut self, delta: Delta) -> Vec<Value> {
        let (kind, text) = match delta {
            Delta::Reasoning(text) => (Some(Kind::Thinking), text),
            Delta::Content(text) => (Some(Kind::Text), text),
            Delta::CallStart { name, .. } => {
                (Some(Kind::ToolUse { id: format!("toolu_{}", random_id()), name }), String::new())
            }
            Delta::CallArguments { text, .. } => (None, text),
        };
        let mut events = Vec::new();
        if let Some(kind) = kind.filter(|kind| self.0.last().is_none_or(|open| open.0 != *kind)) {
            events = self.closing_events();
            let (index, block) = (self.0.len(), kind.block(""));
            events.push(
                json!({"type": "content_block_start", "index": index, "content_block": block}),
            );
            self.0.push((kind, String::new()));
        }
        let index = self.0.len().saturating_sub(1);
        if let Some((kind, whole)) = self.0.last_mut().filter(|_| !text.is_empty()) {
            whole.push_str(&text);
            if !kind.is_held() {
                events.push(json!({"type": "content_block_delta", "index": index, "delta": kind.delta(&text)}));
            }
        }
        events
    }

    /// What closes the last block, if there is one.
    pub fn closing_events(&self) -> Vec<Value> {
        let Some((index, (kind, text))) = self.0.iter().enumerate().next_back() else {
            return Vec::new();
        };
        let held = kind.is_held().then(
            || json!({"type": "content_block_delta", "index": index, "delta": kind.delta(text)}),
        );
        held.into_iter().chain([json!({"type": "content_block_stop", "index": index})]).collect()
    }

    pub fn blocks(&self) -> Vec<Value> {
        self.0.iter().map(|(kind, text)| kind.block(text)).collect()
    }
}
