//! `/tokenize`, `/detokenize` and `/tokenizer_info`, with which a client needs no tokenizer.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use serde::Serialize;
use serde_json::{Value, json};
use ws_core::Token;
use ws_runtime::request::encode_prompt;

use super::admission::Cancellation;
use super::body::{JsonBody, read_json};
use super::chat::read_conversation;
use super::error::ApiError;
use super::fields::check_tokens;
use super::{Api, blocking};

#[derive(Serialize)]
pub(super) struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<Token>,
}

/// `POST /tokenize`: the tokens that a completion or a chat completion would read.
pub(super) async fn tokenize(
    State(api): State<Api>,
    body: Body,
) -> Result<Json<Tokenized>, ApiError> {
    let JsonBody { mut fields, share, permit } = read_json(&api, body).await?;
    let (runtime, (cancel, _cancel_on_drop)) = (api.runtime()?, Cancellation::new());
    blocking(move || {
        let (_held, tokenizer, proceed) =
            ((share, permit), &runtime.tokenizer, |_| !cancel.is_cancelled());
        let tokens = match (fields.take::<String>("prompt")?, fields.peek("messages").is_some()) {
            (Some(text), false) => match fields.take("add_special_tokens")?.unwrap_or(true) {
                true => encode_prompt(tokenizer, &text, &proceed),
                false => tokenizer.encode_parts_while(&tokenizer.split_markup(&text), &proceed),
            }
            .map_err(|error| ApiError::invalid("prompt", error))?,
            (None, true) => {
                let conversation =
                    read_conversation(&mut fields, api.app.config().server.max_schema_bytes)?;
                if !conversation.continues && fields.take("add_generation_prompt")? == Some(false) {
                    let problem = "the tokens always end where a reply would begin";
                    return Err(ApiError::unsupported("add_generation_prompt", problem));
                }
                let prompt = runtime.chat.render(&conversation, &proceed);
                prompt.map_err(|error| ApiError::invalid(error.field, error.message))?.tokens
            }
            _ => return Err(fields.invalid("prompt", "expected either this or `messages`")),
        };
        Ok(Json(Tokenized {
            count: tokens.len(),
            max_model_len: runtime.engine.context_length(),
            tokens,
        }))
    })
    .await
}

/// `POST /detokenize`.
pub(super) async fn detokenize(
    State(api): State<Api>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let JsonBody { mut fields, share, permit } = read_json(&api, body).await?;
    let runtime = api.runtime()?;
    blocking(move || {
        let (_held, tokenizer) = ((share, permit), &runtime.tokenizer);
        let tokens: Vec<Token> = fields.require("tokens")?;
        check_tokens("tokens", &tokens, tokenizer.vocab_size())?;
        let text = tokenizer.decode(&tokens);
        let without_added_space = text.strip_prefix(' ').filter(|_| tokenizer.adds_leading_space());
        Ok(Json(json!({"prompt": without_added_space.unwrap_or(&text)})))
    })
    .await
}

/// `GET /tokenizer_info`.
pub(super) async fn info(State(api): State<Api>) -> Result<Json<Value>, ApiError> {
    let tokenizer = &api.runtime()?.tokenizer;
    let name = |token: Option<Token>| token.map(|token| tokenizer.decode(&[token]));
    Ok(Json(json!({
        "bos_token": name(tokenizer.bos()),
        "eos_token": name(tokenizer.eos()),
        "chat_template": tokenizer.chat_template(),
    })))
}
