//! Reads a request's body within limits of size and time.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::admission::BudgetShare;
use super::error::ApiError;

/// The whole body. One that declares itself too large is refused before any of it is read.
pub async fn read(
    body: Body,
    limit: usize,
    time_limit: Duration,
    share: &mut BudgetShare,
) -> Result<Vec<u8>, ApiError> {
    if HttpBody::size_hint(&body).lower() > limit as u64 {
        return Err(too_large(limit));
    }
    timeout(time_limit, collect(body.into_data_stream(), limit, share)).await.unwrap_or_else(|_| {
        let message = format!("the body did not arrive within {time_limit:?}");
        Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message))
    })
}

async fn collect(
    mut chunks: BodyDataStream,
    limit: usize,
    share: &mut BudgetShare,
) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk
            .map_err(|error| ApiError::malformed(format!("the body cannot be read: {error}")))?;
        if bytes.len() + chunk.len() > limit {
            return Err(too_large(limit));
        }
        share.grow(bytes.len() + chunk.len(), limit)?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn too_large(limit: usize) -> ApiError {
    ApiError::too_large(format!("expected a body of at most {limit} bytes"))
}
