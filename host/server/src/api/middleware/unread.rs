//! Answers that are ready before their request's body has been read, as most refusals are.
//!
//! Left to itself, hyper then closes the connection without saying so. A client's next request on
//! it is lost, and one that is still sending gets a reset in place of the answer.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use hyper::body::{Frame, SizeHint};
use tokio::time::timeout;

/// How long the rest of a body is read and thrown away before its connection is closed.
const LINGER: Duration = Duration::from_secs(2);

/// What is left of a body, which outlives the route that reads it. None once it has ended.
#[derive(Clone)]
struct UnreadBody(Arc<Mutex<Option<Body>>>);

impl UnreadBody {
    fn lock(&self) -> MutexGuard<'_, Option<Body>> {
        ws_core::lock(&self.0)
    }
}

impl HttpBody for UnreadBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let mut rest = self.lock();
        let Some(body) = rest.as_mut() else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if frame.is_none() {
            *rest = None;
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.lock().as_ref().map_or_else(|| SizeHint::with_exact(0), HttpBody::size_hint)
    }
}

/// Marks such an answer `Connection: close`, and lets the client finish sending.
pub(in crate::api) async fn close_if_unread(request: Request, next: Next) -> Response {
    if request.body().is_end_stream() {
        return next.run(request).await;
    }
    let (head, body) = request.into_parts();
    let version = head.version;
    let rest = UnreadBody(Arc::new(Mutex::new(Some(body))));
    let mut response = next.run(Request::from_parts(head, Body::new(rest.clone()))).await;
    if let Some(mut chunks) = rest.lock().take().map(Body::into_data_stream) {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        // Otherwise hyper adds `keep-alive` for an HTTP/1.0 client that asked for it.
        *response.version_mut() = version;
        tokio::spawn(timeout(
            LINGER,
            async move { while let Some(Ok(_)) = chunks.next().await {} },
        ));
    }
    response
}
