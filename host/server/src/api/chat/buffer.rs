//! Accumulates a choice's updates: one for a streamed chunk, or all for a whole reply.

use serde::Serialize;
use serde_json::{Value, json};
use ws_core::Token;
use ws_core::reply::{Delta, FinishReason};
use ws_runtime::config::ReasoningField;
use ws_tokenizer::Tokenizer;

use super::request::Options;
use crate::api::logprobs::LogprobEntry;
use crate::api::pipeline::ChoiceUpdate;
use crate::api::random_id;

/// Part or all of a choice.
#[derive(Default)]
pub struct ChoiceBuffer {
    /// What the assistant said.
    pub parts: Parts,
    /// The logprobs of the content's tokens, if they are wanted.
    pub logprobs: Vec<LogprobEntry>,
    /// Every generated token, if they are wanted.
    pub token_ids: Vec<Token>,
    /// Why the choice ended, if it has.
    pub finish: Option<FinishReason>,
}

/// Serialises as a chunk's `delta`.
#[derive(Default, Serialize)]
pub struct Parts {
    #[serde(skip_serializing_if = "String::is_empty")]
    content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

/// Only the part in which a call begins has its id, type and name.
#[derive(Default, Serialize)]
struct Call {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

#[derive(Default, Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl ChoiceBuffer {
    /// Adds the choice's next update.
    pub fn add(&mut self, update: ChoiceUpdate, options: Options, tokenizer: &Tokenizer) {
        if let Some(scored) = &update.token {
            if options.logprobs && update.visible {
                self.logprobs.push(LogprobEntry::new(tokenizer, scored));
            }
            if options.token_ids {
                self.token_ids.push(scored.token);
            }
        }
        update.deltas.into_iter().for_each(|delta| self.parts.add(delta, options.reasoning_field));
        self.finish = update.finish;
    }

    /// Whether there is nothing to send, apart from the finish.
    pub fn is_empty(&self) -> bool {
        self.parts.content.is_empty()
            && !self.parts.has_more_than_content()
            && self.logprobs.is_empty()
            && self.token_ids.is_empty()
    }
}

impl Parts {
    fn add(&mut self, delta: Delta, field: ReasoningField) {
        match delta {
            Delta::Content(text) => self.content.push_str(&text),
            Delta::Reasoning(text) => {
                if field != ReasoningField::ReasoningContent {
                    self.reasoning.push_str(&text);
                }
                if field != ReasoningField::Reasoning {
                    self.reasoning_content.push_str(&text);
                }
            }
            Delta::CallStart { index, name } => self.tool_calls.push(Call {
                index,
                id: Some(format!("call_{}", random_id())),
                kind: Some("function"),
                function: Function { name: Some(name), arguments: String::new() },
            }),
            Delta::CallArguments { index, text } => {
                match self.tool_calls.iter_mut().rfind(|call| call.index == index) {
                    Some(call) => call.function.arguments.push_str(&text),
                    None => {
                        let function = Function { name: None, arguments: text };
                        self.tool_calls.push(Call { index, function, ..Call::default() });
                    }
                }
            }
        }
    }

    fn has_more_than_content(&self) -> bool {
        !(self.reasoning.is_empty()
            && self.reasoning_content.is_empty()
            && self.tool_calls.is_empty())
    }

    /// A whole reply's `message`.
    pub fn message(&self) -> Value {
        let content =
            Some(&self.content).filter(|text| !text.is_empty() || !self.has_more_than_content());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        for (name, text) in
            [("reasoning", &self.reasoning), ("reasoning_content", &self.reasoning_content)]
        {
            if !text.is_empty() {
                message[name] = json!(text);
            }
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] = (self.tool_calls.iter())
                .map(|call| json!({"id": call.id, "type": call.kind, "function": call.function}))
                .collect();
        }
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(deltas: Vec<Delta>) -> Parts {
        let mut parts = Parts::default();
        deltas.into_iter().for_each(|delta| parts.add(delta, ReasoningField::Both));
        parts
    }

    fn arguments(text: &str) -> Delta {
        Delta::CallArguments { index: 0, text: text.into() }
    }

    #[test]
    fn a_later_part_of_a_call_has_only_its_index_and_arguments() {
        let expected = json!({"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]});
        assert_eq!(json!(parts(vec![arguments("}")])), expected);
    }

    #[test]
    fn a_message_of_calls_alone_has_null_content() {
        let start = Delta::CallStart { index: 0, name: "tide".into() };
        let message = parts(vec![start, arguments("{"), arguments("}")]).message();
        assert_eq!(message["content"], Value::Null);
        assert_eq!(
            message["tool_calls"][0]["function"],
            json!({"name": "tide", "arguments": "{}"})
        );
    }
}
