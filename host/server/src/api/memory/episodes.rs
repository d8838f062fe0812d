//! Listing, correcting and forgetting episodes. These routes work while the model loads.

use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use ws_memory::{Correction, ERASURE_PENDING, Scope, Store};

use super::{Namespace, log, refuse_unread, scope, with_body};
use crate::api::error::ApiError;
use crate::api::fields::{Fields, at_most};
use crate::api::middleware::Caller;
use crate::api::{Api, blocking};

const MAX_CORRECTION_BYTES: usize = 16 << 10;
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

/// The query of `PATCH` and `DELETE`. A misspelt key must not erase the whole namespace.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct IdQuery {
    id: Option<i64>,
}

fn read<T>(
    caller: &Caller,
    namespace: Namespace,
    query: Result<Query<T>, QueryRejection>,
) -> Result<(Scope, T), ApiError> {
    let Query(query) = query.map_err(|rejection| ApiError::invalid("query", rejection))?;
    Ok((scope(caller, namespace)?, query))
}

/// `GET /v1/memory`: the caller's namespaces.
pub(super) async fn namespaces(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Value>, ApiError> {
    caller.check_store()?;
    blocking(move || {
        let store = api.app.memories.store().map_err(ApiError::from_memory)?;
        let data = store.namespaces(&caller.owner).map_err(ApiError::from_memory)?;
        Ok(Json(json!({"object": "list", "data": data})))
    })
    .await
}

/// `GET /v1/memory/NAMESPACE`: a page of episodes, newest first.
pub(super) async fn list(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    namespace: Namespace,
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
    namespace: Namespace,
    query: Result<Query<IdQuery>, QueryRejection>,
) -> Result<Json<Value>, ApiError> {
    let (scope, IdQuery { id }) = read(&caller, namespace, query)?;
    blocking(move || {
        let store = api.app.memories.store().map_err(ApiError::from_memory)?;
        let deleted = match id {
            Some(id) => store.forget(&scope, &[id]),
            None => store.forget_namespace(&scope),
        };
        match (deleted.map_err(ApiError::from_memory)?, id) {
            (0, Some(id)) => Err(not_found(&scope, id)),
            (deleted, _) => {
                with_warning(&store, json!({"namespace": scope.namespace(), "deleted": deleted}))
                    .map(Json)
            }
        }
    })
    .await
}

/// `PATCH /v1/memory/NAMESPACE?id=ID`: changes an episode's text or time.
pub(super) async fn correct(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    namespace: Namespace,
    query: Result<Query<IdQuery>, QueryRejection>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let (scope, IdQuery { id }) = read(&caller, namespace, query)?;
    let id = id.ok_or_else(|| ApiError::invalid("id", "expected the id of an episode"))?;
    with_body(api, body, move |api, body| {
        let (correction, store) =
            (correction(body)?, api.app.memories.store().map_err(ApiError::from_memory)?);
        let corrected = match store.correct(&scope, id, correction) {
            Err(ws_memory::Error::Invalid(problem)) => Err(ApiError::invalid("id", problem)),
            other => other.map_err(ApiError::from_memory),
        };
        let (episode, deleted) = corrected?.ok_or_else(|| not_found(&scope, id))?;
        let mut reply = json!(episode);
        reply["deleted"] = json!(deleted);
        with_warning(&store, reply)
    })
    .await
}

fn correction(mut body: Fields) -> Result<Correction, ApiError> {
    // An episode's text is its `outcome` in a list, `text` in a recall and `content` in a message.
    let mut given =
        ["outcome", "text", "content"].into_iter().filter(|name| body.peek(name).is_some());
    let name = given.next().unwrap_or("outcome");
    if let Some(second) = given.next() {
        return Err(body.invalid(second, format!("it means the same as `{name}`; give only one")));
    }
    let mut part = |name: &str| {
        let text: Option<String> = body.take(name)?;
        at_most(name, text.as_ref().map_or(0, String::len), MAX_CORRECTION_BYTES, "bytes")
            .map(|()| text)
    };
    let (goal, decision, outcome) = (part("goal")?, part("decision")?, part(name)?);
    let time = log::time(&mut body, "time")?;
    refuse_unread(body)?;
    let is_empty = [&goal, &decision, &outcome].iter().all(|part| part.is_none()) && time.is_none();
    if is_empty || outcome.as_ref().is_some_and(|text| text.trim().is_empty()) {
        return Err(ApiError::invalid(name, "expected the new text; DELETE forgets an episode"));
    }
    Ok(Correction { goal, decision, outcome, time })
}

fn not_found(scope: &Scope, id: i64) -> ApiError {
    let message = format!("`{}` has no episode {id}", scope.namespace());
    ApiError::new(StatusCode::NOT_FOUND, "episode_not_found", message).with_param("id")
}

/// Adds a warning to a reply if erased text may still be on disk.
fn with_warning(store: &Store, mut reply: Value) -> Result<Value, ApiError> {
    if store.has_pending_erasure().map_err(ApiError::from_memory)? {
        reply["warnings"] = json!([{"code": "erasure_pending", "message": ERASURE_PENDING}]);
    }
    Ok(reply)
}
