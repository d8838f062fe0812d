//! Errors in OpenAI's shape, and the status that each cause gets.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use ws_core::BackendError;
use ws_runtime::recall;
use ws_wasm::Kind;

/// The most bytes of a message or a `param`, either of which may quote the request.
const MAX_TEXT_BYTES: usize = 2048;

/// A refused or failed request.
#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    param: Option<String>,
    /// The tokens of a prompt that does not fit, and of the context.
    lengths: Option<(usize, usize)>,
}

fn clipped(mut text: String) -> String {
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
    text
}

/// The field that names a guest of this kind.
pub fn guest_param(kind: Kind) -> &'static str {
    match kind {
        Kind::Controller => "extra.controller",
        Kind::Gate => "extra.gate",
        Kind::MemoryPolicy => "extra.memory_policy",
    }
}

impl ApiError {
    /// An error with no `param`.
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: clipped(message.into()), param: None, lengths: None }
    }

    /// A field has a bad value.
    pub fn invalid(param: impl Into<String>, problem: impl Display) -> Self {
        let param = clipped(param.into());
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", format!("{param}: {problem}"))
            .with_param(param)
    }

    /// A field asks for something that this server does not do.
    pub fn unsupported(param: impl Into<String>, problem: impl Display) -> Self {
        Self::invalid(param, problem).with_code("unsupported_parameter")
    }

    /// The body cannot be read.
    pub fn malformed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_body", message)
    }

    /// The body is over a limit.
    pub fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    }

    /// The server has no room now.
    pub fn overloaded(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", message.to_string())
    }

    /// The server cannot generate.
    pub fn unavailable(code: &'static str, message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message.to_string())
    }

    /// The request has outlasted its time.
    pub fn timeout() -> Self {
        let message = "the request did not end within server.request_timeout_s";
        Self::new(StatusCode::GATEWAY_TIMEOUT, "timeout", message)
    }

    /// A prompt does not fit. `input` is the route's name for the field that holds it.
    pub fn too_long(message: impl Display, input: &str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message.to_string())
            .with_param(input)
    }

    /// The server is at fault.
    pub fn internal(cause: impl Display) -> Self {
        tracing::error!(%cause, "a request failed");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause.to_string())
    }

    /// An engine's error. `input` is the route's name for the field that holds the prompt.
    pub fn from_engine(error: ws_engine::Error, input: &str) -> Self {
        use ws_engine::Error;
        let with = |status, code| Self::new(status, code, error.to_string());
        match &error {
            Error::Invalid { field, .. } => with(StatusCode::BAD_REQUEST, "invalid_value")
                .with_param(if *field == "prompt" { input } else { *field }),
            &Error::ContextLength { prompt, context } => {
                Self::too_long(&error, input).with_lengths(prompt, context)
            }
            Error::KvExhausted { .. } | Error::Backend(BackendError::OutOfMemory { .. }) => {
                Self::unavailable("VRAM_OOM", &error)
            }
            Error::Overloaded(_) => Self::overloaded(&error),
            // Not 5xx, which clients retry: the same request would fail in the same way.
            Error::Guest { .. } => with(StatusCode::UNPROCESSABLE_ENTITY, "guest_error"),
            Error::Constraint(_) => with(StatusCode::UNPROCESSABLE_ENTITY, "format_error"),
            Error::Stalled(_) => with(StatusCode::REQUEST_TIMEOUT, "client_stalled"),
            Error::Stopped => Self::unavailable("engine_stopped", &error),
            Error::Memory(_) => Self::internal(&error).with_code("memory_error"),
            Error::MemoryUnavailable(_) => Self::unavailable("memory_unavailable", &error),
            Error::Timeout => Self::timeout(),
            Error::NotFinite | Error::Panic | Error::Backend(_) => Self::internal(&error),
        }
    }

    /// A failure to recall, store, list or forget.
    pub fn from_memory(error: impl Into<recall::Error>) -> Self {
        let policy = guest_param(Kind::MemoryPolicy);
        let error: recall::Error = error.into();
        match error {
            recall::Error::Guest(error) => Self::from_guest(error, policy),
            recall::Error::Store(error @ ws_memory::Error::Policy(_)) => {
                Self::new(StatusCode::UNPROCESSABLE_ENTITY, "guest_error", error.to_string())
                    .with_param(policy)
            }
            recall::Error::Store(error @ ws_memory::Error::OtherEmbedder { .. }) => {
                Self::new(StatusCode::CONFLICT, "other_embedder", error.to_string())
            }
            recall::Error::Store(error) if error.is_unavailable() => {
                tracing::warn!(%error, "a request cannot reach the store");
                Self::unavailable("memory_unavailable", error)
            }
            recall::Error::Store(error) if error.is_no_room() => Self {
                status: StatusCode::INSUFFICIENT_STORAGE,
                ..Self::internal(error).with_code("memory_error")
            },
            error => Self::internal(error).with_code("memory_error"),
        }
    }

    /// A guest's error. `param` is the field that named the guest.
    pub fn from_guest(error: ws_wasm::Error, param: &str) -> Self {
        use ws_wasm::Error;
        let with = |status, code| Self::new(status, code, error.to_string()).with_param(param);
        match &error {
            Error::Unknown { .. } => with(StatusCode::BAD_REQUEST, "guest_not_found"),
            Error::NoFile(_) => with(StatusCode::NOT_FOUND, "guest_not_found"),
            Error::NoAsset(..) => with(StatusCode::NOT_FOUND, "asset_not_found"),
            Error::BadName(_) | Error::Invalid(_) => with(StatusCode::BAD_REQUEST, "invalid_guest"),
            Error::Refused { .. } => with(StatusCode::BAD_REQUEST, "guest_refused"),
            Error::Failed { .. } => with(StatusCode::UNPROCESSABLE_ENTITY, "guest_error"),
            Error::Overloaded(_) => Self::overloaded(&error),
            Error::Host(_) => Self::internal(&error),
        }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    /// Names the field at fault.
    pub fn with_param(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    /// Says how long a prompt is that does not fit, and how long the context.
    pub fn with_lengths(self, prompt: usize, context: usize) -> Self {
        Self { lengths: Some((prompt, context)), ..self }
    }

    pub fn lengths(&self) -> Option<(usize, usize)> {
        self.lengths
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The name of the cause, for programs.
    pub fn code(&self) -> &'static str {
        self.code
    }

    /// The cause, for people.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The field at fault.
    pub fn param(&self) -> Option<&str> {
        self.param.as_deref()
    }

    /// The object that goes under `error`.
    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"message": self.message, "type": kind, "param": self.param, "code": self.code})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(json!({"error": self.to_json()}))).into_response();
        let hint = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        if let Some((name, value)) = hint {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response.extensions_mut().insert(self);
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_says_when_to_retry() {
        let response =
            ApiError::from_engine(ws_engine::Error::Overloaded(3), "prompt").into_response();
        assert_eq!(response.status(), StatusCode::TOO_MANY_REQUESTS);
        assert_eq!(response.headers()[header::RETRY_AFTER], "1");
    }

    #[test]
    fn a_message_that_quotes_a_long_value_is_cut_between_characters() {
        let error = ApiError::invalid("model", "鰯".repeat(MAX_TEXT_BYTES));
        assert!(error.message().len() <= MAX_TEXT_BYTES + '…'.len_utf8());
    }
}
