//! The path that every generation request takes.
//!
//! A route's [`Endpoint`] reads the body into a [`Job`]. Off the async threads, the job is
//! rendered, given its guests and queued. Its [`ChoiceUpdate`]s then go back through the endpoint,
//! either as events or gathered into one reply.

mod guests;
mod job;
mod launch;
mod memory;
mod permissions;
mod render;
mod report;
mod run;
mod sse;
mod turn;
mod unknown_fields;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, stream};
use serde_json::json;
use tokio::time::{timeout, timeout_at};
use ws_core::Token;
use ws_model::SamplingDefaults;
use ws_runtime::activations::Selection;
use ws_runtime::config::{Overflow, ServerConfig};
use ws_runtime::request;
use ws_tokenizer::Tokenizer;

pub use self::guests::redact_guest_error;
pub use self::job::{Input, Job, MAX_TOP_LOGPROBS, Prompt, include_usage, stops, token_limit};
pub use self::launch::RequestContext;
pub use self::report::{Summary, Usage};
pub use self::run::ChoiceUpdate;
use self::run::RunningRequest;
pub use self::sse::SseWriter;
use super::admission::Cancellation;
use super::error::{ApiError, guest_param};
use super::fields::Fields;
use super::middleware::Caller;
use super::{Api, blocking, body};

/// The longest silence in a stream.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// Events that are ready together go out in one write, up to about this size.
const WRITE_BYTES: usize = 32 << 10;

/// What is known about a reply before its first token.
pub struct ReplyHeader {
    /// Random, for the route to put its prefix on.
    pub id: String,
    /// Unix time.
    pub created: i64,
    /// The loaded model's name, with the profile if one was picked.
    pub model: String,
    /// Gives the text of tokens.
    pub tokenizer: Arc<Tokenizer>,
    /// The model's defaults, which the request's fields override.
    pub sampling: SamplingDefaults,
    /// What the request, its profile or the settings ask for.
    pub overflow: Overflow,
    /// Choice `i` answers prompt `i / n`.
    pub prompts: Vec<Vec<Token>>,
    /// Choices for each prompt.
    pub n: usize,
    /// The activations that are captured, if any.
    pub selection: Option<Selection>,
}

/// How one route reads a request and writes its reply.
pub trait Endpoint: Sized + Send + 'static {
    /// The field that holds the prompt.
    const INPUT: &'static str;
    /// What a request says about the form of its reply.
    type Options;

    /// Takes the fields that the route knows from `body`. It may block.
    fn read(body: &mut Fields, context: &RequestContext) -> Result<(Job, Self::Options), ApiError>;

    /// The route's name for a field of a chat completion request.
    fn param(chat_field: String) -> String {
        chat_field
    }

    /// A reply with nothing in it yet.
    fn new(options: Self::Options, header: ReplyHeader) -> Self;

    /// Begins a stream.
    fn open(&mut self, _out: &mut SseWriter) {}

    /// Streams an update. The last one comes with the summary.
    fn write(&mut self, update: ChoiceUpdate, summary: Option<Summary>, out: &mut SseWriter);

    /// Streams the last update.
    fn write_last(
        &mut self,
        update: ChoiceUpdate,
        summary: Summary,
        out: &mut SseWriter,
    ) -> impl Future<Output = ()> + Send {
        async { self.write(update, Some(summary), out) }
    }

    /// Stores a reply that is complete, before its client is told so.
    fn store(&mut self, _summary: &Summary) -> impl Future<Output = Result<(), ApiError>> + Send {
        async { Ok(()) }
    }

    /// Ends a stream early.
    fn fail(&mut self, error: &ApiError, out: &mut SseWriter) {
        out.data(&json!({"error": error.to_json()}));
        out.done();
    }

    /// Adds an update to a reply that is not streamed.
    fn accumulate(&mut self, update: ChoiceUpdate);

    /// The whole reply, once every update has been added.
    fn whole(self, summary: Summary) -> impl IntoResponse;
}

/// A request builder's error, under a route's names for its fields.
fn refusal<E: Endpoint>(error: impl Into<request::Error>) -> ApiError {
    match error.into() {
        request::Error::Chat(error) => ApiError::invalid(E::param(error.field), error.message),
        error @ request::Error::NoRoom(_) => ApiError::too_long(error, E::INPUT),
        request::Error::Guest(kind, error) => ApiError::from_guest(error, guest_param(kind)),
        request::Error::Required(_, error @ ws_wasm::Error::Overloaded(_)) => {
            ApiError::overloaded(error)
        }
        // The cause may quote the guest's options.
        request::Error::Required(name, cause) => {
            tracing::error!(guest = name, %cause, "a required guest cannot run");
            let message =
                format!("the required guest `{name}` cannot run; the server's log has the cause");
            ApiError::unavailable("required_guest_unavailable", message)
        }
        error @ request::Error::GuestsDisabled(kind) => {
            ApiError::unsupported(guest_param(kind), error)
        }
        error @ request::Error::TwoSearchers(..) => ApiError::invalid("extra.controller", error),
        error @ request::Error::IgnoredEos => ApiError::invalid("ignore_eos", error),
        request::Error::Memory(error) => ApiError::from_memory(error),
    }
}

/// Handles a generation route. Dropping this future, or the stream's body, cancels the request.
pub(super) async fn generate<E: Endpoint>(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    request_body: Body,
) -> Result<Response, ApiError> {
    let arrived = Instant::now();
    let config = api.app.config();
    let ServerConfig { max_body_bytes, body_timeout, request_timeout, .. } = config.server;
    let (deadline, mut share) = (arrived + request_timeout, api.admission.body_share());
    let bytes = body::read(request_body, max_body_bytes, body_timeout, &mut share).await?;
    let (runtime, metrics) = (api.runtime()?, api.metrics.clone());
    let namespace = memory::header_namespace(&headers);
    let (cancel, _cancel_on_drop) = Cancellation::new();
    let launching = async {
        let permit = api.admission.parse_permit(bytes.len()).await;
        let context =
            RequestContext { api, config, runtime, caller, namespace, deadline, cancel, permit };
        blocking(move || {
            let mut fields = Fields::parse(&bytes)?;
            drop(bytes);
            let (job, options) = E::read(&mut fields, &context)?;
            let ignored = unknown_fields::ignored(fields)?;
            let streamed = job.stream;
            let (header, launched) = launch::launch::<E>(job, ignored, context)?;
            Ok((E::new(options, header), launched, streamed, share))
        })
        .await
    };
    let (endpoint, launched, streamed, share) =
        timeout_at(deadline.into(), launching).await.map_err(|_| ApiError::timeout())??;
    let run = RunningRequest::new(launched, E::INPUT, arrived, deadline, metrics, share);
    if streamed { Ok(stream_reply(endpoint, run)) } else { whole_reply(endpoint, run).await }
}

async fn whole_reply<E: Endpoint>(
    mut endpoint: E,
    mut run: RunningRequest,
) -> Result<Response, ApiError> {
    loop {
        let (update, summary) = run.next().await?;
        endpoint.accumulate(update);
        if let Some(summary) = summary {
            endpoint.store(&summary).await?;
            return Ok(endpoint.whole(summary).into_response());
        }
    }
}

fn stream_reply<E: Endpoint>(mut endpoint: E, run: RunningRequest) -> Response {
    let mut out = SseWriter::default();
    endpoint.open(&mut out);
    let writes = stream::unfold(Some((endpoint, run, out)), |state| async move {
        let (mut endpoint, mut run, mut out) = state?;
        let goes_on = fill(&mut endpoint, &mut run, &mut out).await;
        let bytes = out.take();
        Some((Ok::<_, Infallible>(bytes), goes_on.then_some((endpoint, run, out))))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(writes)).into_response()
}

/// Waits until there is something to send, and adds all else that is ready. False ends the stream.
async fn fill<E: Endpoint>(
    endpoint: &mut E,
    run: &mut RunningRequest,
    out: &mut SseWriter,
) -> bool {
    while out.size() < WRITE_BYTES {
        let next = match out.size() {
            0 => timeout(KEEP_ALIVE, run.next()).await.ok(),
            _ => run.next().now_or_never(),
        };
        match next {
            Some(Ok((update, None))) => endpoint.write(update, None, out),
            Some(Ok((update, Some(summary)))) => {
                endpoint.write_last(update, summary, out).await;
                return false;
            }
            Some(Err(error)) => {
                endpoint.fail(&error, out);
                return false;
            }
            None => break,
        }
    }
    if out.size() == 0 {
        out.keep_alive();
    }
    true
}
