//! `POST /v1/messages`: Anthropic's Messages API.

mod content;
mod count;
mod errors;
mod history;
mod request;

use axum::Json;
use axum::response::IntoResponse;
use serde_json::{Value, json};
use ws_core::reply::{Delta, FinishReason};

use self::content::Content;
pub(super) use self::count::count_tokens;
pub(super) use self::errors::reshape_errors;
use self::request::Options;
use super::error::ApiError;
use super::fields::Fields;
use super::pipeline::{
    ChoiceUpdate, Endpoint, Job, ReplyHeader, RequestContext, SseWriter, Summary, Usage,
};

/// The state of a message's reply.
pub struct Messages {
    options: Options,
    header: ReplyHeader,
    content: Content,
    /// `stop_reason` and `stop_sequence`, once the reply has ended.
    ending: (Option<&'static str>, Option<String>),
}

fn send(event: &Value, out: &mut SseWriter) {
    out.named(event["type"].as_str().unwrap_or_default(), event);
}

/// Anthropic counts cached tokens apart from the input.
fn usage(Usage { prompt, cached, completion, .. }: Usage) -> Value {
    json!({
        "input_tokens": prompt.saturating_sub(cached), "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0, "output_tokens": completion,
    })
}

impl Messages {
    /// Returns the events that a stream has for it.
    fn add(&mut self, update: ChoiceUpdate) -> Vec<Value> {
        let is_shown =
            |delta: &Delta| self.options.thinking || !matches!(delta, Delta::Reasoning(_));
        let deltas = update.deltas.into_iter().filter(is_shown);
        let mut events: Vec<Value> = deltas.flat_map(|delta| self.content.add(delta)).collect();
        if let Some(finish) = update.finish {
            events.extend(self.content.closing_events());
            self.ending = match (finish, update.stop_string) {
                (FinishReason::Length, _) => (Some("max_tokens"), None),
                (FinishReason::ToolCalls, _) => (Some("tool_use"), None),
                (FinishReason::Stop, None) => (Some("end_turn"), None),
                (FinishReason::Stop, matched) => (Some("stop_sequence"), matched),
            };
        }
        events
    }

    fn message(&self, counts: Usage) -> Value {
        json!({
            "id": format!("msg_{}", self.header.id), "type": "message", "role": "assistant",
            "model": self.header.model, "content": self.content.blocks(),
            "stop_reason": self.ending.0, "stop_sequence": self.ending.1, "usage": usage(counts),
        })
    }
}

impl Endpoint for Messages {
    const INPUT: &'static str = "messages";
    type Options = Options;

    fn read(body: &mut Fields, context: &RequestContext) -> Result<(Job, Options), ApiError> {
        request::read(body, &context.config.server)
    }

    fn param(chat_field: String) -> String {
        // A message with results became several, so their indexes are not the client's.
        if chat_field.starts_with(Self::INPUT) || chat_field == "continue_final_message" {
            return Self::INPUT.into();
        }
        if chat_field.starts_with("response_format") {
            return "output_config.format".into();
        }
        chat_field.replace(".function.parameters", ".input_schema").replace(".function", "")
    }

    fn new(options: Options, header: ReplyHeader) -> Self {
        Self { options, header, content: Content::default(), ending: (None, None) }
    }

    fn open(&mut self, out: &mut SseWriter) {
        let prompt = self.header.prompts.iter().map(Vec::len).sum();
        let message = self.message(Usage { prompt, ..Usage::default() });
        send(&json!({"type": "message_start", "message": message}), out);
    }

    fn write(&mut self, update: ChoiceUpdate, summary: Option<Summary>, out: &mut SseWriter) {
        self.add(update).iter().for_each(|event| send(event, out));
        if let Some(summary) = summary {
            let delta = json!({"stop_reason": self.ending.0, "stop_sequence": self.ending.1});
            let (usage, extra) = (usage(summary.usage), summary.extra);
            send(
                &json!({"type": "message_delta", "delta": delta, "usage": usage, "extra": extra}),
                out,
            );
            send(&json!({"type": "message_stop"}), out);
        }
    }

    fn fail(&mut self, error: &ApiError, out: &mut SseWriter) {
        send(&errors::body(error), out);
    }

    fn accumulate(&mut self, update: ChoiceUpdate) {
        self.add(update);
    }

    fn whole(self, summary: Summary) -> impl IntoResponse {
        let mut message = self.message(summary.usage);
        message["extra"] = summary.extra;
        Json(message)
    }
}
