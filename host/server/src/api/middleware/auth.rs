//! API keys and the admin key.

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use ws_runtime::config::ServerConfig;

use crate::api::error::ApiError;
use crate::api::{Api, inspector};

/// Who sent a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Caller {
    /// Whose memory and cached prefixes it uses; see
    /// [`ApiKey::owner`](ws_runtime::config::ApiKey::owner).
    pub owner: String,
    /// Whether it may see the guests' assets and the profiles' options.
    pub is_operator: bool,
    /// Whether a router picked this replica, and the others cannot see its store.
    pub lacks_store: bool,
}

impl Caller {
    /// Refuses the use of a store that the caller's next request might not reach.
    pub fn check_store(&self) -> Result<(), ApiError> {
        if !self.lacks_store {
            return Ok(());
        }
        let message = "behind the router, namespaces and stored responses need one store for all \
                       replicas: set memory.url to a PostgreSQL database on each, and move their \
                       episodes there with `ws-host memory export` and `import`";
        Err(ApiError::new(StatusCode::BAD_REQUEST, "memory_not_shared", message))
    }
}

/// Refuses a request without the key that its route needs, and gives the rest a [`Caller`].
pub(in crate::api) async fn authenticate(
    State(api): State<Api>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let config = api.app.config();
    let (server, headers) = (&config.server, request.headers());
    let owner = admit(server, request.method(), request.uri().path(), key(server, headers))?;
    let admin_key = headers.get("x-admin-key").and_then(|key| key.to_str().ok());
    let is_operator = admin_key.is_some_and(|key| server.is_admin_key(key))
        || (api.app.loopback && is_private(server, headers));
    let lacks_store = headers.contains_key("x-ws-router") && !api.app.memories.is_shared();
    let caller = Caller { owner, is_operator, lacks_store };
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// Anthropic's clients have a header of their own, and may send a placeholder in the other.
fn key<'a>(server: &ServerConfig, headers: &'a HeaderMap) -> Option<&'a str> {
    let is_known = |key: &&str| server.find_key(key).is_some() || server.is_admin_key(key);
    bearer(headers).filter(is_known).or_else(|| headers.get("x-api-key")?.to_str().ok())
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, key) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(key.trim())
}

/// Whether a loopback server shows no sign of serving anybody but the user who started it.
fn is_private(server: &ServerConfig, headers: &HeaderMap) -> bool {
    let is_proxied = ["forwarded", "x-forwarded-for", "x-real-ip"]
        .iter()
        .any(|name| headers.contains_key(*name));
    server.api_keys.is_empty()
        && server.allowed_hosts.is_empty()
        && server.cors_origins.is_empty()
        && !is_proxied
}

/// The request's owner.
fn admit(
    server: &ServerConfig,
    method: &Method,
    path: &str,
    key: Option<&str>,
) -> Result<String, ApiError> {
    let api_key = key.and_then(|key| server.find_key(key));
    let is_admin = key.is_some_and(|key| server.is_admin_key(key));
    let unknown = |which: &str| {
        let message = format!("expected `Authorization: Bearer KEY` with {which}");
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    };
    let forbidden = |code, message: &str| Err(ApiError::new(StatusCode::FORBIDDEN, code, message));

    if path.starts_with("/v1/guests/") && !method.is_safe() {
        return match (is_admin, &server.admin_key, api_key) {
            (true, ..) => Ok(String::new()),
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
        Some(key) => Ok(key.owner()),
        None if is_open || (is_admin && path == "/v1/guests") => Ok(String::new()),
        None => unknown("one of the server's API keys"),
    }
}

#[cfg(test)]
mod tests {
    use ws_runtime::config::ApiKey;

    use super::*;

    fn keyed() -> ServerConfig {
        let api_keys = ["one", "two"].map(|key| ApiKey::Alone(key.into())).into();
        ServerConfig { api_keys, admin_key: Some("boss".into()), ..ServerConfig::default() }
    }

    #[test]
    fn each_key_has_its_own_owner_and_health_needs_none() {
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
