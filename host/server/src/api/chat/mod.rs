//! `POST /v1/chat/completions`.

mod buffer;
mod request;

use axum::response::IntoResponse;
use serde::Serialize;
use serde_json::json;
use ws_core::Token;
use ws_core::reply::FinishReason;

use self::buffer::ChoiceBuffer;
use self::request::Options;
pub use self::request::{parse_conversation, read_conversation, read_messages};
use super::envelope::Envelope;
use super::error::ApiError;
use super::fields::Fields;
use super::logprobs::LogprobEntry;
use super::pipeline::{
    ChoiceUpdate, Endpoint, Job, ReplyHeader, RequestContext, SseWriter, Summary,
};

/// The state of a chat completion's reply.
pub struct Chat {
    options: Options,
    header: ReplyHeader,
    envelope: Envelope,
    /// The choices so far. A stream leaves them empty.
    buffers: Vec<ChoiceBuffer>,
}

#[derive(Serialize)]
struct Choice<'a, M> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<M>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<M>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<FinishReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [Token]>,
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: &'a [LogprobEntry],
    refusal: (),
}

impl<M> Choice<'_, M> {
    fn delta(index: usize, delta: M) -> Self {
        Self {
            index,
            delta: Some(delta),
            message: None,
            logprobs: None,
            finish_reason: None,
            token_ids: None,
        }
    }
}

impl Chat {
    fn prompt_token_ids(&self) -> Option<&[Token]> {
        self.header.prompts.first().filter(|_| self.options.token_ids).map(Vec::as_slice)
    }
}

impl Endpoint for Chat {
    const INPUT: &'static str = "messages";
    type Options = Options;

    fn read(body: &mut Fields, context: &RequestContext) -> Result<(Job, Options), ApiError> {
        request::read(body, &context.config.server)
    }

    fn new(options: Options, header: ReplyHeader) -> Self {
        let envelope =
            Envelope::new(&header, "chatcmpl", "chat.completion.chunk", options.include_usage);
        let buffers = (0..header.n).map(|_| ChoiceBuffer::default()).collect();
        Self { options, header, envelope, buffers }
    }

    fn open(&mut self, out: &mut SseWriter) {
        for index in 0..self.header.n {
            let choice = Choice::delta(index, json!({"role": "assistant", "content": ""}));
            self.envelope.open(choice, self.prompt_token_ids().filter(|_| index == 0), out);
        }
    }

    fn write(&mut self, update: ChoiceUpdate, summary: Option<Summary>, out: &mut SseWriter) {
        let (index, mut buffer) = (update.choice, ChoiceBuffer::default());
        buffer.add(update, self.options, &self.header.tokenizer);
        if !buffer.is_empty() {
            let logprobs = Logprobs { content: &buffer.logprobs, refusal: () };
            let choice = Choice {
                logprobs: (!buffer.logprobs.is_empty()).then_some(logprobs),
                token_ids: self.options.token_ids.then_some(buffer.token_ids.as_slice()),
                ..Choice::delta(index, &buffer.parts)
            };
            self.envelope.send(choice, None, out);
        }
        if buffer.finish.is_some() {
            let choice = Choice { finish_reason: buffer.finish, ..Choice::delta(index, json!({})) };
            self.envelope.send(choice, summary, out);
        }
    }

    fn accumulate(&mut self, update: ChoiceUpdate) {
        let buffer = &mut self.buffers[update.choice];
        buffer.add(update, self.options, &self.header.tokenizer);
    }

    fn whole(self, summary: Summary) -> impl IntoResponse {
        let choices: Vec<_> = (self.buffers.iter().enumerate())
            .map(|(index, buffer)| Choice {
                index,
                delta: None,
                message: Some(buffer.parts.message()),
                logprobs: self
                    .options
                    .logprobs
                    .then_some(Logprobs { content: &buffer.logprobs, refusal: () }),
                finish_reason: buffer.finish,
                token_ids: self.options.token_ids.then_some(buffer.token_ids.as_slice()),
            })
            .collect();
        self.envelope.whole("chat.completion", &choices, self.prompt_token_ids(), summary)
    }
}
