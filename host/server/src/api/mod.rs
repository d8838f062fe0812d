//! The HTTP API. `docs/api.md` describes it, and `openapi.json` specifies it.

mod activations;
mod admission;
mod body;
mod chat;
mod completions;
mod conversation;
mod encoders;
mod envelope;
mod error;
mod fields;
mod guests;
mod health;
mod inspector;
mod logprobs;
mod memory;
mod messages;
mod metrics;
mod middleware;
mod models;
mod pipeline;
mod responses;
mod structured;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::IntoResponse;
use axum::routing::{get, post, put};
use ws_runtime::Runtime;

use self::admission::Admission;
pub use self::chat::parse_conversation;
use self::error::ApiError;
use self::metrics::Metrics;
use crate::state::{AppState, ModelState};

/// What the routes share.
#[derive(Clone)]
struct Api {
    app: Arc<AppState>,
    metrics: Arc<Metrics>,
    admission: Arc<Admission>,
}

impl Api {
    fn new(app: Arc<AppState>) -> Self {
        Self { app, metrics: Arc::new(Metrics::new()), admission: Arc::new(Admission::new()) }
    }

    /// The model, or why it cannot take a request.
    fn runtime(&self) -> Result<Arc<Runtime>, ApiError> {
        match self.app.model() {
            _ if self.app.is_draining() => {
                Err(ApiError::unavailable("draining", "the server is stopping"))
            }
            ModelState::Ready(runtime) => {
                if let Some(cause) = runtime.engine.failure() {
                    return Err(ApiError::unavailable("engine_stopped", cause));
                }
                let invalid = |error| ApiError::unavailable("invalid_guest", error);
                self.app.check_default_guests().map(|()| runtime).map_err(invalid)
            }
            ModelState::Loading => {
                Err(ApiError::unavailable("model_loading", "the model is still loading"))
            }
            ModelState::OutOfMemory(message) => Err(ApiError::unavailable("VRAM_OOM", message)),
        }
    }
}

/// Every route, behind the middleware.
pub fn router(state: Arc<AppState>) -> Router {
    let api = Api::new(state);
    Router::new()
        .route("/v1/chat/completions", post(pipeline::generate::<chat::Chat>))
        .route("/v1/completions", post(pipeline::generate::<completions::Completions>))
        .route("/v1/responses", post(pipeline::generate::<responses::Responses>))
        .route(
            "/v1/responses/{id}",
            get(responses::stored::retrieve).delete(responses::stored::delete),
        )
        .route("/v1/messages", post(pipeline::generate::<messages::Messages>))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/activations", post(pipeline::generate::<activations::Activations>))
        .route("/v1/embeddings", post(encoders::embeddings))
        .route("/v1/rerank", post(encoders::rerank))
        .route("/v2/rerank", post(encoders::rerank))
        .route("/rerank", post(encoders::rerank))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/tokenizer_info", get(tokens::info))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .route("/v1/guests", get(guests::list))
        .route("/v1/guests/{name}", put(guests::put).delete(guests::delete))
        .route(
            "/v1/guests/{name}/assets/{asset}",
            put(guests::put_asset).delete(guests::delete_asset),
        )
        .merge(memory::routes())
        .route("/health", get(health::report))
        .route("/healthz", get(health::report))
        .route("/metrics", get(metrics::scrape))
        .route("/openapi.json", get(openapi))
        .merge(inspector::routes())
        .fallback(no_route)
        .method_not_allowed_fallback(no_method)
        // The last layer sees a request first.
        .layer(from_fn_with_state(api.clone(), middleware::authenticate))
        .layer(from_fn_with_state(api.clone(), middleware::check_origin))
        .layer(from_fn(messages::reshape_errors))
        .layer(from_fn_with_state(api.clone(), middleware::observe))
        .layer(from_fn(middleware::close_if_unread))
        .with_state(api)
}

async fn openapi() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"))
}

async fn no_route(uri: Uri) -> ApiError {
    let path = uri.path();
    let hint = if path.starts_with("/v1/") { "" } else { ", and a client's base URL ends in /v1" };
    let message = format!("there is no route {path}; /openapi.json lists them{hint}");
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

async fn no_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}

/// Runs work that may block, in the request's log span.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await.map_err(ApiError::internal)?
}

/// 24 random hexadecimal digits.
fn random_id() -> String {
    format!("{:024x}", rand::random::<u128>() >> 32)
}
