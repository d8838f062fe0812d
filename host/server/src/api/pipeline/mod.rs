//! The path that every generation request takes.
//!
//! A route's [`Format`] reads the body into a [`Job`]. Off the async threads, the job is rendered,
//! given its guests and queued. Its [`Piece`]s then go back through the format, either as events
//! or folded into one reply.

mod guests;
mod job;
mod launch;
mod remembering;
mod render;
mod report;
mod run;
mod sse;
mod unknown_fields;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{FutureExt, stream};
use serde_json::{Value, json};
use tokio::time::{timeout, timeout_at};
use ws_core::Token;
use ws_model::SamplingDefaults;
use ws_runtime::config::{Overflow, ServerConfig};
use ws_runtime::request;
use ws_tokenizer::Tokenizer;

pub use self::job::{Input, Job, MAX_TOP_LOGPROBS, Prompt, include_usage, token_limit};
use self::launch::Setting;
pub use self::render::decode as decode_prompt;
pub use self::report::{Summary, Usage};
pub use self::run::Piece;
use self::run::Run;
pub use self::sse::Events;
use super::admission::Waiter;
use super::error::{ApiError, guest_param};
use super::fields::Fields;
use super::middleware::Caller;
use super::{Api, blocking, body};

/// The longest silence in a stream.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// Events that are ready together go out in one write, up to about this size.
const WRITE_BYTES: usize = 32 << 10;

/// What is known about a reply before its first token.
pub struct Header {
    /// Random, for the route to put its prefix on.
    pub id: String,
    /// Unix time.
    pub created: i64,
    /// The loaded model's name, with the profile if one was picked.
    pub model: String,
    /// Spells tokens.
    pub tokenizer: Arc<Tokenizer>,
    /// The model's own, which the request's fields go over.
    pub sampling: SamplingDefaults,
    /// What the request, its profile or the settings ask for.
    pub overflow: Overflow,
    /// Choice `i` answers prompt `i / n`.
    pub prompts: Vec<Vec<Token>>,
    /// Choices for each prompt.
    pub n: usize,
}

/// One route's way of reading a request and writing its reply.
pub trait Format: Sized + Send + 'static {
    /// The field that holds the prompt.
    const INPUT: &'static str;
    /// What a request says about the form of its reply.
    type Options;

    /// Takes the fields that the route knows from `body`.
    fn read(body: &mut Fields, limits: &ServerConfig) -> Result<(Job, Self::Options), ApiError>;

    /// The route's name for a field of a chat completion request.
    fn param(chat_field: String) -> String {
        chat_field
    }

    /// A reply with nothing in it yet.
    fn new(options: Self::Options, header: Header) -> Self;

    /// Begins a stream.
    fn open(&mut self, _out: &mut Events) {}

    /// Streams a piece. The last one comes with the summary.
    fn write(&mut self, piece: Piece, summary: Option<Summary>, out: &mut Events);

    /// Ends a stream early.
    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        out.data(&json!({"error": error.to_json()}));
        out.done();
    }

    /// Adds a piece to a reply that is not streamed.
    fn fold(&mut self, piece: Piece);

    /// The sum of the folded pieces.
    fn whole(self, summary: Summary) -> Value;
}

/// A request builder's error, under a route's names for its fields.
fn refusal<F: Format>(error: impl Into<request::Error>) -> ApiError {
    match error.into() {
        request::Error::Chat(error) => ApiError::invalid(F::param(error.field), error.message),
        error @ request::Error::NoRoom(_) => ApiError::too_long(error, F::INPUT),
        request::Error::Guest(kind, error) => ApiError::from_guest(error, guest_param(kind)),
        error @ request::Error::GuestsDisabled(kind) => {
            ApiError::unsupported(guest_param(kind), error)
        }
        error @ request::Error::IgnoredEos => ApiError::invalid("ignore_eos", error),
        request::Error::Memory(error) => ApiError::from_memory(error),
    }
}

/// Handles a generation route. Dropping this future, or the stream's body, cancels the request.
pub(super) async fn generate<F: Format>(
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
    let namespace = remembering::header_namespace(&headers);
    let (waiter, _waiting) = Waiter::new();
    let launching = async {
        let turn_to_read = api.admission.turn_to_read(bytes.len()).await;
        let setting =
            Setting { api, config, runtime, caller, namespace, deadline, waiter, turn_to_read };
        blocking(move || {
            let mut fields = Fields::parse(&bytes)?;
            drop(bytes);
            let (job, options) = F::read(&mut fields, &setting.config.server)?;
            let ignored = unknown_fields::ignored(fields)?;
            let streamed = job.stream;
            let (header, launched) = launch::launch::<F>(job, ignored, setting)?;
            Ok((F::new(options, header), launched, streamed, share))
        })
        .await
    };
    let (format, launched, streamed, share) =
        timeout_at(deadline.into(), launching).await.map_err(|_| ApiError::timeout())??;
    let run = Run::new(launched, F::INPUT, arrived, deadline, metrics, share);
    if streamed { Ok(stream_reply(format, run)) } else { fold_reply(format, run).await }
}

async fn fold_reply<F: Format>(mut format: F, mut run: Run) -> Result<Response, ApiError> {
    loop {
        let (piece, summary) = run.next().await?;
        format.fold(piece);
        if let Some(summary) = summary {
            return Ok(Json(format.whole(summary)).into_response());
        }
    }
}

fn stream_reply<F: Format>(mut format: F, run: Run) -> Response {
    let mut out = Events::default();
    format.open(&mut out);
    let writes = stream::unfold(Some((format, run, out)), |state| async move {
        let (mut format, mut run, mut out) = state?;
        let goes_on = fill(&mut format, &mut run, &mut out).await;
        let bytes = out.take();
        Some((Ok::<_, Infallible>(bytes), goes_on.then_some((format, run, out))))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(writes)).into_response()
}

/// Waits until there is something to send, and adds all else that is ready. False ends the stream.
async fn fill<F: Format>(format: &mut F, run: &mut Run, out: &mut Events) -> bool {
    while out.size() < WRITE_BYTES {
        let next = match out.size() {
            0 => timeout(KEEP_ALIVE, run.next()).await.ok(),
            _ => run.next().now_or_never(),
        };
        match next {
            Some(Ok((piece, None))) => format.write(piece, None, out),
            Some(Ok((piece, summary))) => {
                format.write(piece, summary, out);
                return false;
            }
            Some(Err(error)) => {
                format.fail(&error, out);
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
