//! From a job's input to the prompts that the model reads.

use std::sync::Arc;

use ws_chat::{Conversation, Prepared};
use ws_engine::Message;
use ws_model::{PAGE_TOKENS, Token, Tokenizer};

use super::{Format, Input, Prompt};
use crate::api::error::ApiError;
use crate::config::{Config, Overflow};
use crate::recall::Session;
use crate::runtime::Runtime;

/// One prompt, before memory has added to it.
pub struct Unrendered {
    /// The prompt as guests see it.
    pub messages: Arc<[Message]>,
    body: Body,
}

enum Body {
    Chat(Box<Conversation>),
    Raw(Vec<Token>),
}

impl Unrendered {
    /// Each of a job's prompts.
    pub fn all(input: Input, tokenizer: &Tokenizer) -> Result<Vec<Self>, ApiError> {
        let raw = |prompt: Prompt| -> Result<Self, ApiError> {
            let (tokens, text) = match prompt {
                Prompt::Text(text) => (encode(tokenizer, &text)?, text),
                Prompt::Tokens(tokens) => {
                    let text = decode(tokenizer, &tokens);
                    (tokens, text)
                }
            };
            let message = Message { role: "user".into(), text, ..Message::default() };
            Ok(Self { messages: Arc::from([message]), body: Body::Raw(tokens) })
        };
        match input {
            Input::Chat(conversation) => {
                let messages = conversation.engine_messages().into();
                Ok(vec![Self { messages, body: Body::Chat(conversation) }])
            }
            Input::Prompts(prompts) => prompts.into_iter().map(raw).collect(),
        }
    }

    /// Lets in any text that the session recalls for the prompt, and applies the chat format.
    pub fn render<F: Format>(
        self,
        session: Option<&Session>,
        stops: &[String],
        runtime: &Runtime,
    ) -> Result<Prepared, ApiError> {
        let prepared = match self.body {
            Body::Chat(mut conversation) => {
                if let Some(session) = session {
                    session
                        .add_to_conversation(&mut conversation)
                        .map_err(ApiError::from_memory)?;
                }
                runtime.chat.prepare(&conversation, stops)
            }
            Body::Raw(mut tokens) => {
                if let Some(session) = session {
                    session.add_to_prompt(&mut tokens).map_err(ApiError::from_memory)?;
                }
                runtime.chat.prepare_completion(tokens, stops)
            }
        };
        prepared.map_err(|error| ApiError::invalid(F::param(error.field), error.message))
    }
}

/// Refuses a prompt that is too long, before it is copied for `n` choices and their guests start.
pub fn check_length<F: Format>(
    prompt: usize,
    n: usize,
    runtime: &Runtime,
    config: &Config,
) -> Result<(), ApiError> {
    let (context, most) = (runtime.engine.context_length(), config.server.max_body_bytes);
    match config.kv.overflow {
        Overflow::Error if prompt > context => {
            let error = ws_engine::Error::ContextLength { prompt, context };
            Err(ApiError::from_engine(error, F::INPUT))
        }
        // Each choice evicts the prompt's middle anew, so `n` would multiply what a body can cost.
        Overflow::Slide if prompt > context && n > 1 && prompt.saturating_mul(n) > most => {
            let allowed = (most / prompt).max(1);
            let problem =
                format!("expected at most {allowed} for a prompt of {prompt} tokens, found {n}");
            Err(ApiError::invalid("n", problem))
        }
        _ => Ok(()),
    }
}

/// Whether a sequence can come to slide. It errs toward yes: the window is less than the pool, and
/// broadcast text takes positions too.
pub fn may_evict(
    prompt: usize,
    max_tokens: Option<usize>,
    runtime: &Runtime,
    config: &Config,
) -> bool {
    let context = runtime.engine.context_length();
    let pool = Some(runtime.engine.info().pools.full * PAGE_TOKENS / 2).filter(|&half| half > 0);
    let window = [config.kv.window, pool].into_iter().flatten().fold(context, usize::min);
    let held = prompt + config.retention.virt_kv_max_tokens_per_layer;
    held.saturating_add(max_tokens.unwrap_or(context)) >= window
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<Token>, ApiError> {
    let mut tokens =
        tokenizer.encode_markup(text).map_err(|error| ApiError::invalid("prompt", error))?;
    if let Some(bos) =
        tokenizer.bos().filter(|bos| tokenizer.adds_bos() && tokens.first() != Some(bos))
    {
        tokens.insert(0, bos);
    }
    Ok(tokens)
}

/// The text of a prompt that was sent as token ids.
pub fn decode(tokenizer: &Tokenizer, tokens: &[Token]) -> String {
    let bytes: Vec<u8> = tokens.iter().flat_map(|&token| tokenizer.bytes(token)).copied().collect();
    String::from_utf8_lossy(&bytes).into_owned()
}
