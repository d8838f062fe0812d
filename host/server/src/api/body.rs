//! Reads a request's body within limits of size and time.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::error::ApiError;

/// How long the rest of a refused body is read and thrown away. Closing the connection at once
/// would show a client that is still sending a reset in place of the refusal.
const LINGER: Duration = Duration::from_secs(2);

/// The whole body. One that declares itself too large is refused before any of it is read.
pub async fn read(body: Body, limit: usize, patience: Duration) -> Result<Vec<u8>, ApiError> {
    let declared = HttpBody::size_hint(&body).lower();
    let chunks = body.into_data_stream();
    if declared > limit as u64 {
        return Err(refuse(chunks, limit));
    }
    timeout(patience, collect(chunks, limit)).await.unwrap_or_else(|_| {
        let message = format!("the body did not arrive within {patience:?}");
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message))
    })
}

async fn collect(mut chunks: BodyDataStream, limit: usize) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk
            .map_err(|error| ApiError::malformed(format!("the body cannot be read: {error}")))?;
        if bytes.len() + chunk.len() > limit {
            return Err(refuse(chunks, limit));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn refuse(mut rest: BodyDataStream, limit: usize) -> ApiError {
    tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = rest.next().await {} }));
    ApiError::too_large(format!("expected a body of at most {limit} bytes"))
}
