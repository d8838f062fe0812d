//! `POST /v1/completions`.

mod logprobs;
mod request;

use axum::response::IntoResponse;
use serde::Serialize;
use ws_core::Token;
use ws_core::reply::{Delta, FinishReason};

use self::logprobs::{Logprobs, TokenFormatter};
use self::request::Options;
pub use self::request::read_prompt;
use super::envelope::Envelope;
use super::error::ApiError;
use super::fields::Fields;
use super::pipeline::{
    ChoiceUpdate, Endpoint, Job, Prompt, ReplyHeader, RequestContext, SseWriter, Summary,
};

const OBJECT: &str = "text_completion";

/// The state of a text completion's reply.
pub struct Completions {
    options: Options,
    header: ReplyHeader,
    envelope: Envelope,
    /// What each choice has gained since its last chunk.
    choices: Vec<Choice>,
}

#[derive(Default, Serialize)]
struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<FinishReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<Token>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<Token>>,
    /// The characters of text before the next token; none before the first update.
    #[serde(skip)]
    offset: Option<usize>,
}

impl Choice {
    fn new(index: usize, options: &Options) -> Self {
        let logprobs = options.logprobs.then(Logprobs::default);
        Self { index, logprobs, token_ids: options.token_ids.then(Vec::new), ..Self::default() }
    }

    fn is_empty(&self) -> bool {
        self.text.is_empty()
            && self.finish_reason.is_none()
            && self.logprobs.is_none()
            && self.token_ids.is_none()
    }
}

impl Endpoint for Completions {
    const INPUT: &'static str = "prompt";
    type Options = Options;

    fn read(body: &mut Fields, context: &RequestContext) -> Result<(Job, Options), ApiError> {
        request::read(body, &context.config.server)
    }

    fn new(options: Options, header: ReplyHeader) -> Self {
        let envelope = Envelope::new(&header, "cmpl", OBJECT, options.include_usage);
        let choices = (0..header.prompts.len() * header.n)
            .map(|index| Choice::new(index, &options))
            .collect();
        Self { options, header, envelope, choices }
    }

    fn write(&mut self, update: ChoiceUpdate, summary: Option<Summary>, out: &mut SseWriter) {
        let index = update.choice;
        self.accumulate(update);
        let choice = &mut self.choices[index];
        if !choice.is_empty() {
            self.envelope.send(&*choice, summary, out);
            *choice = Choice { offset: choice.offset, ..Choice::new(index, &self.options) };
        }
    }

    fn accumulate(&mut self, update: ChoiceUpdate) {
        let Self { options, header, choices, .. } = self;
        let formatter =
            TokenFormatter { tokenizer: &header.tokenizer, as_ids: options.tokens_as_ids };
        let choice = &mut choices[update.choice];
        if choice.offset.is_none() {
            let prompt = update.choice / header.n;
            let tokens = &header.prompts[prompt];
            choice.prompt_token_ids = options.token_ids.then(|| tokens.clone());
            if let Some(echoed) = options.echoed.get(prompt) {
                choice.text = match echoed {
                    Prompt::Text(text) => text.clone(),
                    Prompt::Tokens(tokens) => header.tokenizer.decode(tokens),
                };
                if let Some(logprobs) = &mut choice.logprobs {
                    logprobs.add_prompt(formatter, tokens, &update.prompt, &choice.text);
                }
            }
        }
        let offset = choice.offset.get_or_insert_with(|| choice.text.chars().count());
        if let Some(scored) = &update.token {
            if let Some(logprobs) = &mut choice.logprobs {
                logprobs.add(formatter, scored.token, Some(scored), *offset);
                *offset += formatter.width(scored.token);
            }
            if let Some(token_ids) = &mut choice.token_ids {
                token_ids.push(scored.token);
            }
        }
        for delta in update.deltas {
            if let Delta::Content(text) = delta {
                choice.text.push_str(&text);
            }
        }
        choice.finish_reason = update.finish;
    }

    fn whole(self, summary: Summary) -> impl IntoResponse {
        self.envelope.whole(OBJECT, &self.choices, None, summary)
    }
}
