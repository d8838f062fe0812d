//! `POST /v1/messages/count_tokens`.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use serde_json::{Value, json};

use super::{Messages, request};
use crate::api::admission::Cancellation;
use crate::api::body::JsonBody;
use crate::api::error::ApiError;
use crate::api::pipeline::Endpoint;
use crate::api::{Api, blocking, body};

/// Counts a prompt whether or not it fits the context.
pub(in crate::api) async fn count_tokens(
    State(api): State<Api>,
    request_body: Body,
) -> Result<Json<Value>, ApiError> {
    let JsonBody { mut fields, share, permit } = body::read_json(&api, request_body).await?;
    let (runtime, (cancel, _cancel_on_drop)) = (api.runtime()?, Cancellation::new());
    blocking(move || {
        let _held = (share, permit);
        let (conversation, _) = request::conversation(&mut fields, &api.app.config().server)?;
        let prompt = runtime.chat.render(&conversation, &|_| !cancel.is_cancelled());
        let prompt = prompt
            .map_err(|error| ApiError::invalid(Messages::param(error.field), error.message))?;
        Ok(Json(json!({"input_tokens": prompt.tokens.len()})))
    })
    .await
}
