//! `POST /v1/responses`.

mod item;
mod output;
mod request;
pub mod stored;
mod tools;

use axum::Json;
use axum::response::IntoResponse;
use serde_json::{Map, Value, json};
use ws_core::reply::FinishReason;
use ws_runtime::config::Overflow;

use self::output::{Output, Sink};
use self::request::Options;
use super::error::ApiError;
use super::fields::Fields;
use super::logprobs::LogprobEntry;
use super::pipeline::{
    ChoiceUpdate, Endpoint, Job, ReplyHeader, RequestContext, SseWriter, Summary,
};

/// The state of a response that is being generated.
pub struct Responses {
    options: Options,
    /// The settings to repeat, as JSON. Parsed, they could take many times their size.
    settings: String,
    header: ReplyHeader,
    output: Output,
    cut_short: bool,
}

impl Responses {
    fn add(&mut self, update: ChoiceUpdate, sink: &mut Sink<'_>) {
        if let Some(scored) = update.token.filter(|_| self.options.logprobs && update.visible) {
            self.output.pending_logprobs.push(LogprobEntry::new(&self.header.tokenizer, &scored));
        }
        for delta in update.deltas {
            self.output.add(delta, sink);
        }
        if let Some(reason) = update.finish {
            self.cut_short = reason == FinishReason::Length;
            let status = self.final_status();
            self.output.finish(status, sink);
        }
    }

    fn final_status(&self) -> &'static str {
        if self.cut_short { "incomplete" } else { "completed" }
    }

    /// The response as it stands.
    fn snapshot(&self, status: &str) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", self.header.id),
            "object": "response",
            "created_at": self.header.created,
            "model": self.header.model,
            "status": status,
            "error": null,
            "incomplete_details": self.cut_short.then(|| json!({"reason": "max_output_tokens"})),
            "output": self.output.items,
            "usage": null,
            "truncation": if self.header.overflow == Overflow::Slide { "auto" } else { "disabled" },
        });
        let settings: Map<String, Value> = serde_json::from_str(&self.settings).unwrap_or_default();
        for (name, value) in settings {
            response[name] = value;
        }
        response
    }

    fn finished(&self, Summary { usage, extra }: Summary) -> Value {
        let mut response = self.snapshot(self.final_status());
        response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        });
        if extra["evicted_tokens"] != 0 {
            response["truncation"] = json!("auto");
        }
        response["extra"] = extra;
        response
    }

    fn announce(&mut self, name: &'static str, response: Value, out: &mut SseWriter) {
        self.output.emit(name, Value::from_iter([("response", response)]), &mut Some(out));
    }
}

impl Endpoint for Responses {
    const INPUT: &'static str = "input";
    type Options = Options;

    fn read(body: &mut Fields, context: &RequestContext) -> Result<(Job, Options), ApiError> {
        request::read(body, context)
    }

    fn param(chat_field: String) -> String {
        // Items are merged into messages, so a message's index says nothing about `input`.
        if chat_field.starts_with("messages") {
            return Self::INPUT.into();
        }
        let flat = chat_field.replace(".function", "").replace(".json_schema", "");
        flat.replace("response_format", "text.format")
    }

    fn new(mut options: Options, header: ReplyHeader) -> Self {
        for (name, default) in
            [("temperature", header.sampling.temperature), ("top_p", header.sampling.top_p)]
        {
            if options.settings[name].is_null() {
                options.settings[name] = json!(default);
            }
        }
        let settings = Value::Object(std::mem::take(&mut options.settings)).to_string();
        let output = Output::new(std::mem::take(&mut options.callees));
        Self { options, settings, header, output, cut_short: false }
    }

    fn open(&mut self, out: &mut SseWriter) {
        let response = self.snapshot("in_progress");
        self.announce("response.created", response.clone(), out);
        self.announce("response.in_progress", response, out);
    }

    fn write(&mut self, update: ChoiceUpdate, _: Option<Summary>, out: &mut SseWriter) {
        self.add(update, &mut Some(out));
    }

    async fn write_last(&mut self, update: ChoiceUpdate, summary: Summary, out: &mut SseWriter) {
        self.write(update, None, out);
        if let Err(error) = self.store(&summary).await {
            return self.fail(&error, out);
        }
        let name = if self.cut_short { "response.incomplete" } else { "response.completed" };
        let response = self.finished(summary);
        self.announce(name, response, out);
    }

    async fn store(&mut self, summary: &Summary) -> Result<(), ApiError> {
        let Some(keeper) = self.options.keeper.take() else { return Ok(()) };
        keeper.keep(self.finished(summary.clone())).await
    }

    fn fail(&mut self, error: &ApiError, out: &mut SseWriter) {
        self.output.close("incomplete", &mut None);
        // The schema has these fields at the top; the SDKs raise when they find an `error`.
        let fields = json!({
            "code": error.code(), "message": error.message(), "param": error.param(),
            "error": error.to_json(),
        });
        self.output.emit("error", fields, &mut Some(&mut *out));
        let mut response = self.snapshot("failed");
        response["error"] = json!({"code": error.code(), "message": error.message()});
        self.announce("response.failed", response, out);
    }

    fn accumulate(&mut self, update: ChoiceUpdate) {
        self.add(update, &mut None);
    }

    fn whole(self, summary: Summary) -> impl IntoResponse {
        Json(self.finished(summary))
    }
}
