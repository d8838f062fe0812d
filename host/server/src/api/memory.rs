//! `/v1/memory/NAMESPACE`. Each owner has its own namespaces.

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use ws_memory::{ERASURE_PENDING, Scope};

use super::error::ApiError;
use super::middleware::Caller;
use super::{Api, blocking};

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 100;

/// The query of `GET`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ListQuery {
    limit: Option<usize>,
    /// The last id of the page before.
    after: Option<i64>,
}

/// The query of `DELETE`. A misspelt key must not erase the whole namespace.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DeleteQuery {
    id: Option<i64>,
}

fn read<T>(
    caller: &Caller,
    namespace: Result<Path<String>, PathRejection>,
    query: Result<Query<T>, QueryRejection>,
) -> Result<(Scope, T), ApiError> {
    let Path(name) = namespace.map_err(|rejection| ApiError::invalid("namespace", rejection))?;
    let Query(query) = query.map_err(|rejection| ApiError::invalid("query", rejection))?;
    let scope = Scope::new(&caller.owner, &name);
    Ok((scope.map_err(|error| ApiError::invalid("namespace", error))?, query))
}

/// `GET /v1/memory/NAMESPACE`: a page of episodes, newest first.
pub(super) async fn list(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    namespace: Result<Path<String>, PathRejection>,
    query: Result<Query<ListQuery>, QueryRejection>,
) -> Result<Json<Value>, ApiError> {
    let (scope, ListQuery { limit, after }) = read(&caller, namespace, query)?;
    let limit = limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        let problem = format!("expected 1 to {MAX_LIMIT}, found {limit}");
        return Err(ApiError::invalid("limit", problem));
    }
    blocking(move || {
        let store = api.app.memories.store().map_err(ApiError::from_memory)?;
        let held = store.namespace(&scope).map_err(ApiError::from_memory)?;
        let mut episodes = store
            .newest(&scope, after.unwrap_or(i64::MAX), limit + 1)
            .map_err(ApiError::from_memory)?;
        let has_more = episodes.len() > limit;
        episodes.truncate(limit);
        Ok(Json(json!({
            "object": "list",
            "namespace": scope.namespace(),
            "total": held.map_or(0, |held| held.episodes),
            "data": episodes,
            "has_more": has_more,
        })))
    })
    .await
}

/// `DELETE /v1/memory/NAMESPACE`: one episode, or else all.
pub(super) async fn forget(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    namespace: Result<Path<String>, PathRejection>,
    query: Result<Query<DeleteQuery>, QueryRejection>,
) -> Result<Json<Value>, ApiError> {
    let (scope, DeleteQuery { id }) = read(&caller, namespace, query)?;
    blocking(move || {
        let store = api.app.memories.store().map_err(ApiError::from_memory)?;
        let deleted = match id {
            Some(id) => store.forget(&scope, &[id]),
            None => store.forget_namespace(&scope),
        };
        match (deleted.map_err(ApiError::from_memory)?, id) {
            (0, Some(id)) => {
                let message = format!("`{}` has no episode {id}", scope.namespace());
                let error = ApiError::new(StatusCode::NOT_FOUND, "episode_not_found", message);
                Err(error.with_param("id"))
            }
            (deleted, _) => {
                let mut reply = json!({"namespace": scope.namespace(), "deleted": deleted});
                if store.has_pending_erasure().map_err(ApiError::from_memory)? {
                    reply["warnings"] =
                        json!([{"code": "erasure_pending", "message": ERASURE_PENDING}]);
                }
                Ok(Json(reply))
            }
        }
    })
    .await
}
