//! Which web pages may use the server: the `Host` and `Origin` checks, and CORS.
//!
//! A loopback server usually has no key, and any page that its user opens can send it requests,
//! either directly or under a name that the page's owner points at 127.0.0.1.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ws_runtime::config::ServerConfig;

use crate::api::Api;
use crate::api::error::ApiError;

/// Refuses foreign requests to a loopback server, and answers CORS for the listed origins alone.
pub(in crate::api) async fn check_origin(
    State(api): State<Api>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let config = api.app.config();
    let listed = listed_origin(&config.server, request.headers());
    if api.app.loopback {
        refuse_foreign(&config.server, request.headers(), listed.is_some())?;
    }
    let mut response = match listed {
        Some(_) if request.method() == Method::OPTIONS => preflight(request.headers()),
        _ => next.run(request).await,
    };
    let headers = response.headers_mut();
    if !config.server.cors_origins.is_empty() {
        headers.append(header::VARY, HeaderValue::from_static("origin"));
    }
    if let Some(origin) = listed {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        let exposed = HeaderValue::from_static("x-request-id, retry-after");
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
    }
    Ok(response)
}

fn listed_origin(server: &ServerConfig, headers: &HeaderMap) -> Option<HeaderValue> {
    let origin = headers.get(header::ORIGIN)?;
    let admits = |listed: &String| {
        listed == "*" || listed.as_bytes().eq_ignore_ascii_case(origin.as_bytes())
    };
    server.cors_origins.iter().any(admits).then(|| origin.clone())
}

fn preflight(request: &HeaderMap) -> Response {
    let fixed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, PUT, PATCH, DELETE"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    let mut response = (StatusCode::OK, fixed).into_response();
    if let Some(wanted) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    response
}

fn refuse_foreign(
    server: &ServerConfig,
    headers: &HeaderMap,
    origin_is_listed: bool,
) -> Result<(), ApiError> {
    let text =
        |name: HeaderName| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let host = text(header::HOST);
    if let Some(host) = host.as_deref().filter(|host| !is_own_host(server, host)) {
        let message = format!("the Host `{host}` is not this server's; see server.allowed_hosts");
        return Err(ApiError::new(StatusCode::FORBIDDEN, "foreign_host", message));
    }
    let Some(origin) = text(header::ORIGIN) else { return Ok(()) };
    let is_own = origin.split_once("://").is_some_and(|(_, page)| Some(page) == host.as_deref());
    if is_own || origin_is_listed {
        return Ok(());
    }
    let message = format!("pages from `{origin}` may not use this server; see server.cors_origins");
    Err(ApiError::new(StatusCode::FORBIDDEN, "foreign_origin", message))
}

fn is_own_host(server: &ServerConfig, host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    let mut known =
        server.allowed_hosts.iter().map(String::as_str).chain(["localhost", server.host.as_str()]);
    name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
        || known.any(|known| known.eq_ignore_ascii_case(name) || known.eq_ignore_ascii_case(host))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(host: &'static str, origin: Option<&'static str>) -> Option<&'static str> {
        let mut headers = HeaderMap::new();
        headers.insert(header::HOST, HeaderValue::from_static(host));
        if let Some(origin) = origin {
            headers.insert(header::ORIGIN, HeaderValue::from_static(origin));
        }
        refuse_foreign(&ServerConfig::default(), &headers, false).err().map(|error| error.code())
    }

    #[test]
    fn only_names_of_this_machine_are_accepted_as_the_host() {
        for host in ["localhost:8000", "127.0.0.1", "[::1]:8000"] {
            assert_eq!(refusal(host, None), None);
        }
        for host in ["example.test", "localhost.example.test:8000", "127.0.0.1.example.test"] {
            assert_eq!(refusal(host, None), Some("foreign_host"));
        }
    }

    #[test]
    fn only_the_servers_own_pages_are_accepted_as_the_origin() {
        assert_eq!(refusal("localhost:8000", Some("http://localhost:8000")), None);
        for origin in ["http://localhost:3000", "https://example.test", "null"] {
            assert_eq!(refusal("localhost:8000", Some(origin)), Some("foreign_origin"));
        }
    }
}
