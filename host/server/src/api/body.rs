//! Reads a request's body within limits of size and time.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::admission::BudgetShare;
use super::error::ApiError;
use super::fields::Fields;
use super::{Api, blocking};

/// A parsed body, with what it holds of the server's limits.
pub struct JsonBody {
    pub fields: Fields,
    pub share: BudgetShare,
    /// A large body's permit, for work that takes many times its size.
    pub permit: Option<OwnedSemaphorePermit>,
}

/// Reads a JSON body within the server's limits.
pub(super) async fn read_json(api: &Api, body: Body) -> Result<JsonBody, ApiError> {
    let (config, mut share) = (api.app.config(), api.admission.body_share());
    let bytes =
        read(body, config.server.max_body_bytes, config.server.body_timeout, &mut share).await?;
    let permit = api.admission.parse_permit(bytes.len()).await;
    blocking(move || Ok(JsonBody { fields: Fields::parse(&bytes)?, share, permit })).await
}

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
