//! From a job's input to the prompts that the model reads, if they fit.

use std::cell::Cell;
use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use ws_chat::{Conversation, Grammar, Schemas};
use ws_core::Token;
use ws_core::policy::Message;
use ws_runtime::config::{Config, Overflow};
use ws_runtime::recall::Session;
use ws_runtime::request::{RenderedPrompt, RequestBuilder, encode_prompt};
use ws_tokenizer::ShouldContinue;

use super::{Endpoint, Input, Prompt, refusal};
use crate::api::admission::{Admission, BudgetShare, Cancellation};
use crate::api::error::ApiError;
use crate::api::fields::at_most;

/// A prompt is counted to this many tokens past the context, so that most refusals give its length.
const COUNTED_EXCESS: usize = 1 << 16;

/// The most logprobs, alternatives included, that a request's prompts are scored with.
const MAX_SCORES: usize = 1 << 20;
/// About what each takes until the reply is sent.
const SCORE_BYTES: usize = 400;

const MAX_ACTIVATION_BYTES: usize = 256 << 20;

/// One prompt, before memory has added to it.
pub struct PromptInput {
    /// The prompt as guests see it.
    pub messages: Arc<[Message]>,
    body: Body,
}

enum Body {
    Chat(Box<Conversation>),
    Raw(Vec<Token>),
}

/// Renders one request's prompts. All of this blocks.
pub struct Renderer<'a> {
    /// The rest of the request.
    pub builder: &'a RequestBuilder<'a>,
    pub config: &'a Config,
    /// Gives permits to compile schemas.
    pub admission: &'a Admission,
    /// Stops the work if the request is cancelled.
    pub cancel: &'a mut Cancellation,
    /// Choices for each prompt.
    pub n: usize,
    /// The memory that the request's grammar and prompt logprobs take.
    pub share: BudgetShare,
}

impl Renderer<'_> {
    /// Each of a job's prompts.
    pub fn split<E: Endpoint>(&self, input: Input) -> Result<Vec<PromptInput>, ApiError> {
        let tokenizer = &self.builder.runtime.tokenizer;
        let raw = |prompt: Prompt| -> Result<PromptInput, ApiError> {
            let (tokens, text) = match prompt {
                Prompt::Text(text) => (
                    self.tokenise::<E, _>(|proceed| {
                        encode_prompt(tokenizer, &text, proceed)
                            .map_err(|error| ApiError::invalid(E::INPUT, error))
                    })?,
                    text,
                ),
                Prompt::Tokens(tokens) => {
                    self.check_length::<E>(tokens.len())?;
                    let text = tokenizer.decode(&tokens);
                    (tokens, text)
                }
            };
            let message = Message { role: "user".into(), text, ..Message::default() };
            Ok(PromptInput { messages: Arc::from([message]), body: Body::Raw(tokens) })
        };
        match input {
            Input::Chat(conversation) => {
                let messages = conversation.engine_messages().into();
                Ok(vec![PromptInput { messages, body: Body::Chat(conversation) }])
            }
            Input::Prompts(prompts) => prompts.into_iter().map(raw).collect(),
            Input::Mixed(inputs) => {
                let split = inputs.into_iter().map(|input| self.split::<E>(input));
                Ok(split.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
            }
        }
    }

    /// Adds any text that the session recalls for the prompt, and applies the chat format.
    pub fn render<E: Endpoint>(
        &mut self,
        prompt: PromptInput,
        session: Option<&Session>,
    ) -> Result<RenderedPrompt, ApiError> {
        match prompt.body {
            Body::Chat(mut conversation) => {
                if let Some(session) = session {
                    session
                        .add_to_conversation(&mut conversation)
                        .map_err(ApiError::from_memory)?;
                }
                self.render_chat::<E>(&conversation, prompt.messages)
            }
            Body::Raw(mut tokens) => {
                if let Some(session) = session {
                    session.add_to_prompt(&mut tokens).map_err(ApiError::from_memory)?;
                }
                self.check_length::<E>(tokens.len())?;
                Ok(self.builder.raw(tokens, prompt.messages))
            }
        }
    }

    fn render_chat<E: Endpoint>(
        &mut self,
        conversation: &Conversation,
        messages: Arc<[Message]>,
    ) -> Result<RenderedPrompt, ApiError> {
        let chat = &self.builder.runtime.chat;
        let prompt = self
            .tokenise::<E, _>(|proceed| chat.render(conversation, proceed).map_err(refusal::<E>))?;
        self.check_length::<E>(prompt.tokens.len())?;
        let (whole, proceed) = (prompt.tokens.clone(), |_| !self.cancel.is_cancelled());
        let truncated =
            self.builder.truncate(conversation, prompt, &proceed).map_err(refusal::<E>)?;
        let _permit =
            self.compile_permit::<E>(chat.schemas(conversation).map_err(refusal::<E>)?)?;
        self.builder.prepare(conversation, whole, truncated, messages).map_err(refusal::<E>)
    }

    /// Makes the replies to raw prompts follow a grammar.
    pub fn constrain<'a, E: Endpoint>(
        &mut self,
        prompts: impl Iterator<Item = &'a mut RenderedPrompt>,
        grammar: &Grammar,
    ) -> Result<(), ApiError> {
        let chat = &self.builder.runtime.chat;
        let _permit =
            self.compile_permit::<E>(chat.completion_schemas(grammar).map_err(refusal::<E>)?)?;
        chat.constrain_completions(prompts.map(|prompt| &mut prompt.prepared), grammar)
            .map_err(refusal::<E>)
    }

    fn compile_permit<E: Endpoint>(
        &mut self,
        schemas: Option<Schemas>,
    ) -> Result<Option<OwnedSemaphorePermit>, ApiError> {
        let Some(schemas) = schemas else { return Ok(None) };
        let param = E::param(schemas.field.clone());
        self.admission.compile_permit(&schemas, param, self.cancel, &mut self.share)
    }

    /// Runs `work`, and has it stop once the prompt is far too long or nobody waits for it.
    fn tokenise<E: Endpoint, T>(
        &self,
        work: impl FnOnce(ShouldContinue<'_>) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let (context, reached) = (self.builder.runtime.engine.context_length(), Cell::new(0));
        let most = match self.builder.overflow {
            Overflow::Slide => usize::MAX,
            Overflow::Error => context + COUNTED_EXCESS,
        };
        let outcome = work(&|tokens| {
            reached.set(tokens);
            tokens <= most && !self.cancel.is_cancelled()
        });
        self.cancel.check()?;
        if reached.get() > most {
            let message = format!(
                "the prompt has over {} tokens, and the context holds {context} with the reply",
                reached.get()
            );
            return Err(ApiError::too_long(message, E::INPUT).with_lengths(reached.get(), context));
        }
        outcome
    }

    /// Refuses a prompt that is too long, before it is copied for `n` choices and their guests
    /// start.
    fn check_length<E: Endpoint>(&self, prompt: usize) -> Result<(), ApiError> {
        let context = self.builder.runtime.engine.context_length();
        let (most, n) = (self.config.server.max_body_bytes, self.n);
        let needed = prompt + usize::from(self.builder.max_tokens != Some(0));
        match self.builder.overflow {
            Overflow::Error if needed > context => {
                let error = ws_engine::Error::ContextLength { prompt, context };
                Err(ApiError::from_engine(error, E::INPUT))
            }
            // Each choice indexes the evicted text anew, so `n` would multiply what a body can
            // cost.
            Overflow::Slide if prompt > context && n > 1 && prompt.saturating_mul(n) > most => {
                let allowed = (most / prompt).max(1);
                let problem = format!(
                    "expected at most {allowed} for a prompt of {prompt} tokens, found {n}"
                );
                Err(ApiError::invalid("n", problem))
            }
            _ => Ok(()),
        }
    }

    /// Makes room for scoring prompts of so many tokens in all, with `alternatives` for each.
    pub fn admit_scores(&mut self, tokens: usize, alternatives: usize) -> Result<(), ApiError> {
        let scores = tokens * self.n * (1 + alternatives);
        let unit = "scores (echoed tokens times `n` times one more than `logprobs`)";
        at_most("logprobs", scores, MAX_SCORES, unit)?;
        self.share.charge(scores * SCORE_BYTES)
    }

    /// Makes room for so many bytes of activations, and for their copy in the reply.
    pub fn admit_activations(&mut self, bytes: usize) -> Result<(), ApiError> {
        at_most("input", bytes, MAX_ACTIVATION_BYTES, "bytes of activations")?;
        self.share.charge(2 * bytes)
    }

    /// Whether a sequence with this prompt can come to lose any of it. It errs toward yes, since
    /// broadcast text takes positions too.
    pub fn may_evict(&self, prompt: usize) -> bool {
        let engine = &self.builder.runtime.engine;
        let held = prompt + self.config.retention.virt_kv_max_tokens_per_layer;
        held.saturating_add(self.builder.max_tokens.unwrap_or(engine.context_length()))
            >= engine.window(0, 0)
    }
}
