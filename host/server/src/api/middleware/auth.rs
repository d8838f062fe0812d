//! API keys and the admin key.

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::api::error::ApiError;
use crate::api::{Api, inspector};
use crate::config::ServerConfig;

/// Who sent a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Caller {
    /// Stands for the API key, so that keys share no cached prefix. Empty on an open server.
    pub scope: String,
}

/// Refuses a request without the key that its route needs, and gives the rest a [`Caller`].
pub(in crate::api) async fn authenticate(
    State(api): State<Api>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let config = api.app.config();
    let caller =
        admit(&config.server, request.method(), request.uri().path(), bearer(request.headers()))?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, key) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(key.trim())
}

/// Compares digests, and all of them, so that the time taken shows nothing of any key.
fn is_among(given: &str, keys: &[String]) -> bool {
    let given = Sha256::digest(given);
    let matches = keys.iter().map(|key| Sha256::digest(key)[..].ct_eq(&given[..]));
    matches.fold(Choice::from(0), |found, this| found | this).into()
}

fn admit(
    server: &ServerConfig,
    method: &Method,
    path: &str,
    key: Option<&str>,
) -> Result<Caller, ApiError> {
    let api_key = key.filter(|key| is_among(key, &server.api_keys));
    let is_admin = key.is_some_and(|key| is_among(key, server.admin_key.as_slice()));
    let unknown = |which: &str| {
        let message = format!("expected `Authorization: Bearer KEY` with {which}");
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    };
    let forbidden = |code, message: &str| Err(ApiError::new(StatusCode::FORBIDDEN, code, message));

    if path.starts_with("/v1/guests/") && !method.is_safe() {
        return match (is_admin, &server.admin_key, api_key) {
            (true, ..) => Ok(Caller::default()),
            (_, None, _) => forbidden(
                "admin_disabled",
                "guests cannot be changed over HTTP until server.admin_key is set",
            ),
            (_, _, Some(_)) => forbidden(
                "admin_key_required",
                "an API key cannot change guests; use the admin key",
            ),
            _ => unknown("the admin key"),
        };
    }
    let is_public = matches!(path, "/health" | "/healthz") || inspector::serves(path);
    let is_open = server.api_keys.is_empty() || is_public;
    match api_key {
        Some(key) => Ok(Caller { scope: format!("{:x}", Sha256::digest(key)) }),
        None if is_open || (is_admin && path == "/v1/guests") => Ok(Caller::default()),
        None => unknown("one of the server's API keys"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keyed() -> ServerConfig {
        let api_keys = vec!["one".into(), "two".into()];
        ServerConfig { api_keys, admin_key: Some("boss".into()), ..ServerConfig::default() }
    }

    #[test]
    fn each_key_has_its_own_scope_and_health_needs_none() {
        let post = |key| admit(&keyed(), &Method::POST, "/v1/completions", key);
        assert_ne!(post(Some("one")).unwrap(), post(Some("two")).unwrap());
        for key in [None, Some(""), Some("on"), Some("boss")] {
            assert_eq!(post(key).unwrap_err().code(), "invalid_api_key");
        }
        assert!(admit(&keyed(), &Method::GET, "/health", None).is_ok());
    }

    #[test]
    fn only_the_admin_key_changes_guests() {
        let put = |server: ServerConfig, key| admit(&server, &Method::PUT, "/v1/guests/mine", key);
        assert!(put(keyed(), Some("boss")).is_ok());
        assert_eq!(put(keyed(), Some("one")).unwrap_err().code(), "admin_key_required");
        assert_eq!(put(ServerConfig::default(), None).unwrap_err().code(), "admin_disabled");
    }
}
