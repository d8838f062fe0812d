//! `/v1/embeddings` and `/v1/rerank`, on the models of the memory.

use std::path::Path;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use ws_memory::{Encoded, Error};

use super::admission::Cancellation;
use super::body::{JsonBody, read_json};
use super::error::ApiError;
use super::fields::{Fields, at_most, kind};
use super::{Api, blocking, random_id};

const MAX_TEXTS: usize = 2048;
/// The texts that are encoded between two looks at whether the client still waits.
const BATCH: usize = 32;

/// Runs a route's work in its turn, off the async threads and within the request's time.
async fn serve(
    api: Api,
    body: Body,
    work: impl FnOnce(&Api, &mut Fields, &Cancellation) -> Result<Value, ApiError> + Send + 'static,
) -> Result<Json<Value>, ApiError> {
    let JsonBody { mut fields, share, permit } = read_json(&api, body).await?;
    drop(permit);
    let (patience, (cancel, _cancel_on_drop)) =
        (api.app.config().server.request_timeout, Cancellation::new());
    let working = async {
        let held = (share, api.admission.encoder_permit().await);
        blocking(move || work(&api, &mut fields, &cancel).map(Json).inspect(|_| drop(held))).await
    };
    tokio::time::timeout(patience, working).await.map_err(|_| ApiError::timeout())?
}

/// Reads a text, or a list of texts or of objects with a `text`.
fn texts(body: &mut Fields, name: &str) -> Result<Vec<String>, ApiError> {
    let items = match body.value(name).ok_or_else(|| body.missing(name))? {
        Value::Array(items) => items,
        one => vec![one],
    };
    at_most(name, items.len(), MAX_TEXTS, "texts")?;
    if items.is_empty() {
        return Err(body.invalid(name, "expected at least one text, found none"));
    }
    let read = |(index, item)| match (format!("{name}[{index}]"), item) {
        (_, Value::String(text)) => Ok(text),
        (path, object @ Value::Object(_)) => Fields::at(&path, object)?.require("text"),
        (path, Value::Number(_) | Value::Array(_)) => Err(ApiError::unsupported(
            path,
            "expected text, found token ids; in LangChain, set check_embedding_ctx_length=False",
        )),
        (path, other) => {
            Err(ApiError::invalid(path, format!("expected text, found {}", kind(&other))))
        }
    };
    items.into_iter().enumerate().map(read).collect()
}

/// Encodes the texts that were read from the field `name`.
fn encode<T>(
    body: &mut Fields,
    name: &str,
    texts: &[String],
    cancel: &Cancellation,
    model: impl Fn(&[String], bool) -> Result<Encoded<T>, Error>,
) -> Result<(Vec<T>, Value), ApiError> {
    let truncates = match body.take::<i64>("truncate_prompt_tokens")? {
        Some(count) if count != -1 => {
            let problem =
                format!("expected -1, which cuts a text at the model's limit, found {count}");
            return Err(ApiError::unsupported("truncate_prompt_tokens", problem));
        }
        count => count.is_some(),
    };
    let counted = if name == "documents" { ", the query's included" } else { "" };
    let (mut results, mut tokens) = (Vec::new(), 0);
    for batch in texts.chunks(BATCH) {
        cancel.check()?;
        let encoded = model(batch, truncates).map_err(|error| match error {
            Error::TooLong { index, .. } => {
                let path = format!("{name}[{}]", results.len() + index);
                let message = format!(
                    "{path}: {error}{counted}; shorten it, or send `truncate_prompt_tokens: -1`"
                );
                ApiError::too_long(message, &path)
            }
            other => ApiError::from_memory(other),
        })?;
        results.extend(encoded.results);
        tokens += encoded.tokens;
    }
    Ok((results, json!({"prompt_tokens": tokens, "total_tokens": tokens})))
}

/// A hub id, or a folder's name without its place.
fn model_name(source: &str) -> &str {
    let folder = Path::new(source).file_name().filter(|_| Path::new(source).is_absolute());
    folder.and_then(|name| name.to_str()).unwrap_or(source)
}

/// `POST /v1/embeddings`.
pub(super) async fn embeddings(
    State(api): State<Api>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    serve(api, body, |api, body, cancel| {
        let texts = texts(body, "input")?;
        let as_base64 = match body.take::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(other) => {
                return Err(body.invalid(
                    "encoding_format",
                    format!("expected `float` or `base64`, found `{other}`"),
                ));
            }
        };
        let embed =
            |texts: &[String], truncates| api.app.memories.embedder().embed_whole(texts, truncates);
        if let Some(asked) = body.take::<usize>("dimensions")? {
            let width =
                embed(&[String::new()], true).map_err(ApiError::from_memory)?.results[0].len();
            if asked != width {
                let problem = format!(
                    "expected {width}, as this model's vectors cannot be cut, found {asked}"
                );
                return Err(ApiError::unsupported("dimensions", problem));
            }
        }
        let (vectors, usage) = encode(body, "input", &texts, cancel, embed)?;
        let describe = |(index, vector): (usize, Vec<f32>)| {
            let bytes = || Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
            let embedding =
                if as_base64 { json!(BASE64_STANDARD.encode(bytes())) } else { json!(vector) };
            json!({"object": "embedding", "index": index, "embedding": embedding})
        };
        let config = api.app.config();
        let mut reply =
            json!({"object": "list", "model": model_name(&config.memory.embedder), "usage": usage});
        reply["data"] = vectors.into_iter().enumerate().map(describe).collect();
        Ok(reply)
    })
    .await
}

/// `POST /v1/rerank`.
pub(super) async fn rerank(State(api): State<Api>, body: Body) -> Result<Json<Value>, ApiError> {
    serve(api, body, |api, body, cancel| {
        let (query, documents) = (body.require::<String>("query")?, texts(body, "documents")?);
        let most = body.take("top_n")?.filter(|&count| count > 0).unwrap_or(usize::MAX);
        let with_documents = body.take("return_documents")?.unwrap_or(true);
        let absent = || ApiError::new(StatusCode::NOT_FOUND, "model_not_found", "memory.reranker is `none`");
        let reranker = api.app.memories.reranker().ok_or_else(absent)?;
        let score = |texts: &[String], truncates| reranker.score_whole(&query, texts, truncates);
        let (logits, usage) = encode(body, "documents", &documents, cancel, score)?;
        let mut order: Vec<usize> = (0..logits.len()).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let describe = |index: usize| {
            let mut result = json!({"index": index, "relevance_score": 1.0 / (1.0 + f64::from(-logits[index]).exp())});
            if with_documents {
                result["document"] = json!({"text": documents[index]});
            }
            result
        };
        let (id, config) = (format!("rerank-{}", random_id()), api.app.config());
        let mut reply = json!({"id": id, "model": model_name(&config.memory.reranker), "usage": usage});
        reply["results"] = order.into_iter().take(most).map(describe).collect();
        Ok(reply)
    })
    .await
}
