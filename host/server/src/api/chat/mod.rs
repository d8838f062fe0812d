//! `POST /v1/chat/completions`.

mod draft;
mod request;

use serde::Serialize;
use serde_json::{Value, json};
use ws_core::Token;
use ws_core::reply::FinishReason;
use ws_runtime::config::ServerConfig;

use self::draft::Draft;
use self::request::Options;
pub use self::request::parse_conversation;
use super::envelope::Envelope;
use super::error::ApiError;
use super::fields::Fields;
use super::logprobs::LogprobEntry;
use super::pipeline::{Events, Format, Header, Job, Piece, Summary};

/// A chat completion on its way out.
pub struct Chat {
    options: Options,
    header: Header,
    envelope: Envelope,
    /// The folded choices. A stream leaves them empty.
    drafts: Vec<Draft>,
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

impl Format for Chat {
    const INPUT: &'static str = "messages";
    type Options = Options;

    fn read(body: &mut Fields, limits: &ServerConfig) -> Result<(Job, Options), ApiError> {
        request::read(body, limits)
    }

    fn new(options: Options, header: Header) -> Self {
        let envelope =
            Envelope::new(&header, "chatcmpl", "chat.completion.chunk", options.include_usage);
        let drafts = (0..header.n).map(|_| Draft::default()).collect();
        Self { options, header, envelope, drafts }
    }

    fn open(&mut self, out: &mut Events) {
        for index in 0..self.header.n {
            let choice = Choice::delta(index, json!({"role": "assistant", "content": ""}));
            self.envelope.open(choice, self.prompt_token_ids().filter(|_| index == 0), out);
        }
    }

    fn write(&mut self, piece: Piece, summary: Option<Summary>, out: &mut Events) {
        let (index, mut draft) = (piece.choice, Draft::default());
        draft.add(piece, self.options, &self.header.tokenizer);
        if !draft.is_empty() {
            let logprobs = Logprobs { content: &draft.logprobs, refusal: () };
            let choice = Choice {
                logprobs: (!draft.logprobs.is_empty()).then_some(logprobs),
                token_ids: self.options.token_ids.then_some(draft.token_ids.as_slice()),
                ..Choice::delta(index, &draft.parts)
            };
            self.envelope.send(choice, None, out);
        }
        if draft.finish.is_some() {
            let choice = Choice { finish_reason: draft.finish, ..Choice::delta(index, json!({})) };
            self.envelope.send(choice, summary, out);
        }
    }

    fn fold(&mut self, piece: Piece) {
        let draft = &mut self.drafts[piece.choice];
        draft.add(piece, self.options, &self.header.tokenizer);
    }

    fn whole(self, summary: Summary) -> Value {
        let choices: Vec<_> = (self.drafts.iter().enumerate())
            .map(|(index, draft)| Choice {
                index,
                delta: None,
                message: Some(draft.parts.message()),
                logprobs: self
                    .options
                    .logprobs
                    .then_some(Logprobs { content: &draft.logprobs, refusal: () }),
                finish_reason: draft.finish,
                token_ids: self.options.token_ids.then_some(draft.token_ids.as_slice()),
            })
            .collect();
        self.envelope.whole("chat.completion", &choices, self.prompt_token_ids(), summary)
    }
}
