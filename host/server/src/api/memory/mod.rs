//! `/v1/memory`. Each owner has its own namespaces.

mod episodes;
mod log;

use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::routing::{get, post};
use serde_json::Value;
use ws_memory::Scope;

use super::body::JsonBody;
use super::error::ApiError;
use super::fields::Fields;
use super::middleware::Caller;
use super::{Api, blocking, body};

type Namespace = Result<Path<String>, PathRejection>;

pub(super) fn routes() -> Router<Api> {
    let namespace =
        get(episodes::list).post(log::append).patch(episodes::correct).delete(episodes::forget);
    Router::new()
        .route("/v1/memory", get(episodes::namespaces))
        .route("/v1/memory/{namespace}", namespace)
        .route("/v1/memory/{namespace}/search", post(log::search))
}

fn scope(caller: &Caller, namespace: Namespace) -> Result<Scope, ApiError> {
    caller.check_store()?;
    let Path(name) = namespace.map_err(|rejection| ApiError::invalid("namespace", rejection))?;
    Scope::new(&caller.owner, &name).map_err(|error| ApiError::invalid("namespace", error))
}

/// Reads a JSON body within the server's limits, and runs `work` on it off the async threads.
async fn with_body(
    api: Api,
    request_body: Body,
    work: impl FnOnce(&Api, Fields) -> Result<Value, ApiError> + Send + 'static,
) -> Result<axum::Json<Value>, ApiError> {
    let JsonBody { fields, share, permit } = body::read_json(&api, request_body).await?;
    drop(permit);
    blocking(move || {
        let _held = share;
        work(&api, fields).map(axum::Json)
    })
    .await
}

/// A misspelt field must not pass for an absent one.
fn refuse_unread(fields: Fields) -> Result<(), ApiError> {
    match fields.into_unread().next() {
        Some((name, _)) => {
            Err(ApiError::invalid(format!("{name:.64}"), "this route has no such field"))
        }
        None => Ok(()),
    }
}
