//! Request ids, the access log and request counts. None of them holds any text of a body.

use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use tracing::Instrument;

use crate::api::error::ApiError;
use crate::api::{Api, random_id};

const REQUEST_ID: &str = "x-request-id";
const MAX_ID_BYTES: usize = 128;

/// The client's own id, if it is safe to log, or else a new one.
fn request_id(request: &Request) -> String {
    let is_plain = |id: &&str| {
        (1..=MAX_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    };
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
    given.map_or_else(|| format!("req_{}", random_id()), str::to_owned)
}

/// Runs a request in a span with its id, and logs it once its headers are ready.
pub(in crate::api) async fn observe(
    State(api): State<Api>,
    request: Request,
    next: Next,
) -> Response {
    let (started, id, method) = (Instant::now(), request_id(&request), request.method().clone());
    let route = request.extensions().get::<MatchedPath>().cloned();
    let route = route.as_ref().map_or("unknown", MatchedPath::as_str);
    let span = tracing::info_span!("request", request_id = %id);
    let mut response = next.run(request).instrument(span.clone()).await;

    let status = response.status().as_u16();
    let code = response.extensions().get::<ApiError>().map(ApiError::code);
    let elapsed_ms = started.elapsed().as_millis() as u64;
    api.metrics.request(route, status);
    span.in_scope(|| match (route, status) {
        // These are polled, and would drown the rest.
        ("/health" | "/healthz" | "/metrics", _) | ("/v1/guests", 200) => {
            tracing::debug!(%method, route, status, "answered")
        }
        _ => tracing::info!(%method, route, status, code, elapsed_ms, "answered"),
    });
    if let Ok(id) = HeaderValue::from_str(&id) {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}
