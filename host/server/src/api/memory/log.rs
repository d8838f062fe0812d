//! Adding to a namespace and searching it. Both run the default memory policy, as a request would.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::{Extension, Json};
use serde_json::{Value, json};
use ws_chat::Conversation;
use ws_core::policy::Message;
use ws_memory::time::Timestamp;
use ws_memory::{Scope, Settings};
use ws_runtime::config::extra::{MemoryOptions, MemoryOverrides};
use ws_runtime::recall::{self, Session};
use ws_runtime::request::{RequestBuilder, SelectedGuest};
use ws_wasm::Kind;

use super::{Namespace, refuse_unread, scope, with_body};
use crate::api::Api;
use crate::api::chat::read_messages;
use crate::api::error::ApiError;
use crate::api::fields::Fields;
use crate::api::middleware::Caller;
use crate::api::pipeline::redact_guest_error;

/// The options that a body's `time` and `top_k` ask for.
fn options(api: &Api, body: &mut Fields, top_k: Option<usize>) -> Result<MemoryOptions, ApiError> {
    let defaults =
        MemoryOverrides::default().options(top_k.unwrap_or(api.app.config().memory.top_k));
    Ok(MemoryOptions { time: time(body, "time")?.unwrap_or(defaults.time), ..defaults })
}

pub(super) fn time(body: &mut Fields, name: &str) -> Result<Option<i64>, ApiError> {
    Ok(body.take::<Timestamp>(name)?.map(|time| time.0))
}

fn open(
    api: &Api,
    caller: &Caller,
    scope: Scope,
    options: MemoryOptions,
    messages: Arc<[Message]>,
) -> Result<Session, ApiError> {
    let (runtime, config) = (api.runtime()?, api.app.config());
    let policy = SelectedGuest::find(Kind::MemoryPolicy, None, &api.app.guests, &config)
        .map_err(ApiError::internal)?;
    let builder = RequestBuilder::new(&runtime, &config);
    let context = builder.context(&builder.handle(0), &messages, None);
    Session::open(&api.app.memories, Some(scope), options, &policy.guest, &policy.options, context)
        .map_err(|error| redact_guest_error(&policy, ApiError::from_memory(error), caller))
}

/// `POST /v1/memory/NAMESPACE`: stores messages.
pub(super) async fn append(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    namespace: Namespace,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let scope = scope(&caller, namespace)?;
    with_body(api, body, move |api, mut body| {
        let conversation =
            Conversation { messages: read_messages(&mut body)?, ..Conversation::default() };
        let options = options(api, &mut body, None)?;
        refuse_unread(body)?;
        let remembered =
            match open(api, &caller, scope, options, conversation.engine_messages().into())?
                .append()
            {
                Err(recall::Error::Store(ws_memory::Error::Invalid(problem))) => {
                    Err(ApiError::invalid("messages", problem))
                }
                other => other.map_err(ApiError::from_memory),
            }?;
        api.metrics.memory(0, remembered);
        Ok(json!({"remembered": remembered}))
    })
    .await
}

/// `POST /v1/memory/NAMESPACE/search`: what a request would recall.
pub(super) async fn search(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    namespace: Namespace,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let scope = scope(&caller, namespace)?;
    with_body(api, body, move |api, mut body| {
        let query: String = body.require("query")?;
        if query.trim().is_empty() {
            return Err(body.invalid("query", "expected some text"));
        }
        let top_k = body.within("top_k", 1..=Settings::MAX_TOP_K)?;
        let options = options(api, &mut body, top_k)?;
        let (since, until) = (
            time(&mut body, "since")?.unwrap_or(i64::MIN),
            time(&mut body, "until")?.unwrap_or(i64::MAX),
        );
        if since > until {
            return Err(body.invalid("until", "expected a time that is not before `since`"));
        }
        refuse_unread(body)?;
        let session = open(api, &caller, scope, options, Arc::from([]))?;
        let data = session.search(&query, since..=until).map_err(ApiError::from_memory)?;
        let mut reply = json!({"object": "list", "data": data});
        if let warnings @ [_, ..] = &session.warnings()[..] {
            reply["warnings"] = json!(warnings);
        }
        Ok(reply)
    })
    .await
}
