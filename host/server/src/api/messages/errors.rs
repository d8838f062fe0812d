//! Errors in Anthropic's shape.

use axum::Json;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::api::error::ApiError;

pub(super) fn body(error: &ApiError) -> Value {
    let mut details = error.to_json();
    match error.status() {
        StatusCode::NOT_FOUND => details["type"] = json!("not_found_error"),
        StatusCode::PAYLOAD_TOO_LARGE => details["type"] = json!("request_too_large"),
        status if status.is_server_error() => details["type"] = json!("api_error"),
        _ => {}
    }
    // Clients shorten a conversation when they read these words. A reply needs one token of the context.
    if let Some((prompt, context)) = error.lengths() {
        let message = format!("prompt is too long: {prompt} tokens > {} maximum", context - 1);
        details["message"] = json!(message);
    }
    json!({"type": "error", "error": details})
}

/// Gives that shape to every error under `/v1/messages`, those of other middleware included.
pub(in crate::api) async fn reshape_errors(request: Request, next: Next) -> Response {
    let is_own = request.uri().path().starts_with("/v1/messages");
    let response = next.run(request).await;
    let Some(body) = response.extensions().get::<ApiError>().filter(|_| is_own).map(body) else {
        return response;
    };
    let (mut parts, _) = response.into_parts();
    parts.headers.remove(header::CONTENT_LENGTH);
    (parts, Json(body)).into_response()
}
