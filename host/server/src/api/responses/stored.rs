//! Stored responses: keeping one, carrying on from one, and `/v1/responses/ID`.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::{Value, json};
use ws_memory::StoredResponse;
use ws_runtime::recall::Memories;

use crate::api::error::ApiError;
use crate::api::middleware::Caller;
use crate::api::pipeline::RequestContext;
use crate::api::{Api, blocking};

/// What a response is stored with.
pub struct Keeper {
    memories: Memories,
    owner: String,
    seconds: u32,
    /// The conversation before the output, as a JSON array.
    items: String,
}

impl Keeper {
    /// Fails now if the store cannot be used, so that no reply is generated in vain. It blocks.
    pub fn new(context: &RequestContext, items: &[Value]) -> Result<Self, ApiError> {
        let (memories, server) = (context.api.app.memories.clone(), &context.config.server);
        memories.store().and_then(|_| memories.check_available()).map_err(ApiError::from_memory)?;
        let items = serde_json::to_string(items).map_err(ApiError::internal)?;
        if items.len() > server.max_body_bytes {
            let (most, found) = (server.max_body_bytes, items.len());
            let message =
                format!("expected a stored conversation of at most {most} bytes, found {found}");
            return Err(ApiError::too_long(message, "input"));
        }
        Ok(Self {
            memories,
            owner: context.caller.owner.clone(),
            seconds: server.response_ttl,
            items,
        })
    }

    pub async fn keep(self, response: Value) -> Result<(), ApiError> {
        blocking(move || {
            let mut items: Vec<Value> =
                serde_json::from_str(&self.items).map_err(ApiError::internal)?;
            items.extend(response["output"].as_array().into_iter().flatten().cloned());
            let stored = StoredResponse {
                body: response.to_string(),
                items: Value::Array(items).to_string(),
                expires: chrono::Utc::now().timestamp() + i64::from(self.seconds),
            };
            let (store, id) =
                (self.memories.store().map_err(ApiError::from_memory)?, response["id"].as_str());
            store
                .put_response(&self.owner, id.unwrap_or_default(), &stored)
                .map_err(ApiError::from_memory)
        })
        .await
    }
}

/// Whether this server could have made the id. A database refuses some other texts.
fn is_id(id: &str) -> bool {
    id.strip_prefix("resp_").is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn find(api: &Api, caller: &Caller, id: &str) -> Result<StoredResponse, ApiError> {
    caller.check_store()?;
    if !is_id(id) {
        return Err(not_found(id));
    }
    let store = api.app.memories.store().map_err(ApiError::from_memory)?;
    store.response(&caller.owner, id).map_err(ApiError::from_memory)?.ok_or_else(|| not_found(id))
}

fn not_found(id: &str) -> ApiError {
    let message = format!(
        "no response `{id:.64}` is stored for this key; one is kept only if its request had \
         `store: true`, and for server.response_ttl_s"
    );
    ApiError::new(StatusCode::NOT_FOUND, "response_not_found", message)
}

/// The input and output of a response, and of all before it. It blocks.
pub fn earlier_items(context: &RequestContext, id: &str) -> Result<Vec<Value>, ApiError> {
    let stored = find(&context.api, &context.caller, id).map_err(|error| match error.status() {
        StatusCode::NOT_FOUND => ApiError::invalid("previous_response_id", error.message())
            .with_code("previous_response_not_found"),
        _ => error,
    })?;
    serde_json::from_str(&stored.items).map_err(ApiError::internal)
}

/// `GET /v1/responses/ID`.
pub(in crate::api) async fn retrieve(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    id: Result<Path<String>, PathRejection>,
) -> Result<impl IntoResponse, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::invalid("response_id", rejection))?;
    let stored = blocking(move || find(&api, &caller, &id)).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], stored.body))
}

/// `DELETE /v1/responses/ID`.
pub(in crate::api) async fn delete(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::invalid("response_id", rejection))?;
    caller.check_store()?;
    blocking(move || {
        let store = api.app.memories.store().map_err(ApiError::from_memory)?;
        let delete =
            || store.delete_responses(&caller.owner, Some(&id)).map_err(ApiError::from_memory);
        match is_id(&id) && delete()? > 0 {
            true => Ok(Json(json!({"id": id, "object": "response", "deleted": true}))),
            false => Err(not_found(&id)),
        }
    })
    .await
}
