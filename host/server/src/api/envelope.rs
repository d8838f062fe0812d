//! What chat and text completions put around their choices.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};
use ws_core::Token;

use super::pipeline::{ReplyHeader, SseWriter, Summary, Usage};

/// The fields that every chunk of a completion repeats.
pub struct Envelope {
    id: String,
    created: i64,
    model: String,
    chunk_object: &'static str,
    include_usage: bool,
}

#[derive(Serialize)]
struct Chunk<'a, C> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [Token]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra: Option<Value>,
}

impl Envelope {
    /// `prefix` begins the id, and `chunk_object` is the `object` of a stream's chunks.
    pub fn new(
        header: &ReplyHeader,
        prefix: &str,
        chunk_object: &'static str,
        include_usage: bool,
    ) -> Self {
        Self {
            id: format!("{prefix}-{}", header.id),
            created: header.created,
            model: header.model.clone(),
            chunk_object,
            include_usage,
        }
    }

    fn chunk<'a, C>(&'a self, choices: &'a [C]) -> Chunk<'a, C> {
        Chunk {
            id: &self.id,
            object: self.chunk_object,
            created: self.created,
            model: &self.model,
            choices,
            prompt_token_ids: None,
            usage: self.include_usage.then_some(Value::Null),
            extra: None,
        }
    }

    /// Sends a choice's first chunk.
    pub fn open(
        &self,
        choice: impl Serialize,
        prompt_token_ids: Option<&[Token]>,
        out: &mut SseWriter,
    ) {
        out.data(&Chunk { prompt_token_ids, ..self.chunk(&[choice]) });
    }

    /// Sends a chunk. With a summary, it ends the stream, whose last chunk holds `extra`.
    pub fn send<C: Serialize>(&self, choice: C, summary: Option<Summary>, out: &mut SseWriter) {
        let choices = [choice];
        let mut chunk = self.chunk(&choices);
        let Some(summary) = summary else { return out.data(&chunk) };
        if self.include_usage {
            out.data(&chunk);
            chunk.choices = &[];
            chunk.usage = Some(usage(summary.usage));
        }
        chunk.extra = Some(summary.extra);
        out.data(&chunk);
        out.done();
    }

    /// A reply that is not streamed.
    pub fn whole<C: Serialize>(
        &self,
        object: &'static str,
        choices: &[C],
        prompt_token_ids: Option<&[Token]>,
        summary: Summary,
    ) -> Response {
        let (usage, extra) = (Some(usage(summary.usage)), Some(summary.extra));
        let reply = Chunk { object, prompt_token_ids, usage, extra, ..self.chunk(choices) };
        Json(reply).into_response()
    }
}

fn usage(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning,
            "accepted_prediction_tokens": usage.accepted,
            "rejected_prediction_tokens": usage.rejected,
        },
    })
}
