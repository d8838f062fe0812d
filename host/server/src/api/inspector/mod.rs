//! The inspector: a page at `/` that uses the API as any client does. Its files are in the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

use super::Api;

/// The page loads only its own files, talks only to this server, and cannot turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HTML: &str = "text/html; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, media type and content.
const FILES: &[(&str, &str, &str)] = &[
    ("/", HTML, include_str!("index.html")),
    ("/inspector/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/inspector/activations.css", STYLE, include_str!("activations.css")),
    ("/inspector/memory.css", STYLE, include_str!("memory.css")),
    ("/inspector/page.css", STYLE, include_str!("page.css")),
    ("/inspector/reply.css", STYLE, include_str!("reply.css")),
    ("/inspector/adding.js", SCRIPT, include_str!("adding.js")),
    ("/inspector/charts.js", SCRIPT, include_str!("charts.js")),
    ("/inspector/chat.js", SCRIPT, include_str!("chat.js")),
    ("/inspector/client.js", SCRIPT, include_str!("client.js")),
    ("/inspector/colouring.js", SCRIPT, include_str!("colouring.js")),
    ("/inspector/connection.js", SCRIPT, include_str!("connection.js")),
    ("/inspector/dom.js", SCRIPT, include_str!("dom.js")),
    ("/inspector/editor.js", SCRIPT, include_str!("editor.js")),
    ("/inspector/episode.js", SCRIPT, include_str!("episode.js")),
    ("/inspector/episodes.js", SCRIPT, include_str!("episodes.js")),
    ("/inspector/errors.js", SCRIPT, include_str!("errors.js")),
    ("/inspector/forms.js", SCRIPT, include_str!("forms.js")),
    ("/inspector/lens.js", SCRIPT, include_str!("lens.js")),
    ("/inspector/main.js", SCRIPT, include_str!("main.js")),
    ("/inspector/memory.js", SCRIPT, include_str!("memory.js")),
    ("/inspector/namespaces.js", SCRIPT, include_str!("namespaces.js")),
    ("/inspector/passages.js", SCRIPT, include_str!("passages.js")),
    ("/inspector/readings.js", SCRIPT, include_str!("readings.js")),
    ("/inspector/reloads.js", SCRIPT, include_str!("reloads.js")),
    ("/inspector/reply.js", SCRIPT, include_str!("reply.js")),
    ("/inspector/scrolling.js", SCRIPT, include_str!("scrolling.js")),
    ("/inspector/search.js", SCRIPT, include_str!("search.js")),
    ("/inspector/settings.js", SCRIPT, include_str!("settings.js")),
    ("/inspector/strength.js", SCRIPT, include_str!("strength.js")),
    ("/inspector/tokens.js", SCRIPT, include_str!("tokens.js")),
];

/// Whether a path is one of the files. They are the same on every server, so they need no key.
pub(super) fn serves(path: &str) -> bool {
    FILES.iter().any(|&(served, ..)| served == path)
}

/// A route for each file.
pub(super) fn routes() -> Router<Api> {
    FILES.iter().fold(Router::new(), |router, &(path, media_type, content)| {
        let serve = move || async move {
            let headers = [
                (header::CONTENT_TYPE, media_type),
                (header::CONTENT_SECURITY_POLICY, POLICY),
                (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
                (header::CACHE_CONTROL, "no-cache"),
            ];
            (headers, content)
        };
        router.route(path, get(serve))
    })
}
