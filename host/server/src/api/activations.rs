//! `POST /v1/activations`: the activations of a batch of prompts, as safetensors.

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::Value;
use ws_core::Site;
use ws_runtime::activations::Captured;
use ws_runtime::config::ServerConfig;

use super::chat::read_conversation;
use super::completions::read_prompt;
use super::error::ApiError;
use super::fields::{Fields, at_most};
use super::pipeline::{
    ChoiceUpdate, Endpoint, Input, Job, ReplyHeader, RequestContext, SseWriter, Summary,
};

const MAX_INPUTS: usize = 256;

pub struct Activations {
    header: ReplyHeader,
    captured: Vec<Captured>,
}

fn inputs(value: Value, limits: &ServerConfig) -> Result<Vec<Input>, ApiError> {
    let read = |path: &str, value: Value| match value {
        Value::Object(_) => {
            let conversation =
                read_conversation(&mut Fields::at(path, value)?, limits.max_schema_bytes)?;
            Ok(Input::Chat(conversation.into()))
        }
        _ => Ok(Input::Prompts(vec![read_prompt(path, value)?])),
    };
    match value {
        Value::Array(batch) if batch.first().is_some_and(|first| !first.is_number()) => {
            at_most("input", batch.len(), MAX_INPUTS, "inputs")?;
            batch
                .into_iter()
                .enumerate()
                .map(|(index, it)| read(&format!("input[{index}]"), it))
                .collect()
        }
        single => Ok(vec![read("input", single)?]),
    }
}

impl Endpoint for Activations {
    const INPUT: &'static str = "input";
    type Options = ();

    fn read(body: &mut Fields, context: &RequestContext) -> Result<(Job, ()), ApiError> {
        let limits = &context.config.server;
        let inputs = inputs(body.value("input").ok_or_else(|| body.missing("input"))?, limits)?;
        let site = body.take("site")?.unwrap_or(Site::ResidPost);
        let capture =
            Some((body.require("layers")?, site, body.take("positions")?.unwrap_or_default()));
        let job = Job { capture, max_tokens: Some(0), ..Job::read(Input::Mixed(inputs), body)? };
        if job.stream {
            return Err(ApiError::unsupported("stream", "this route answers with one file"));
        }
        if job.extra.memory.is_some() {
            return Err(ApiError::unsupported("extra.memory", "this route reads only its input"));
        }
        Ok((job, ()))
    }

    fn param(_: String) -> String {
        Self::INPUT.into()
    }

    fn new((): (), mut header: ReplyHeader) -> Self {
        let prompts = std::mem::take(&mut header.prompts).into_iter().enumerate();
        let captured =
            prompts.map(|(index, tokens)| Captured { index, tokens, layers: Vec::new() });
        Self { captured: captured.collect(), header }
    }

    fn write(&mut self, _: ChoiceUpdate, _: Option<Summary>, _: &mut SseWriter) {
        unreachable!("`read` refuses a stream");
    }

    fn accumulate(&mut self, update: ChoiceUpdate) {
        self.captured[update.choice].layers = update.activations;
    }

    fn whole(self, summary: Summary) -> impl IntoResponse {
        let Self { header: ReplyHeader { model, selection, .. }, captured } = self;
        let is_read = captured.iter().all(|input| input.layers.iter().all(|rows| !rows.is_empty()));
        let Some(selection) = selection.filter(|_| is_read) else {
            let message = "a guest ended the turn before the prompt was read";
            return Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "guest_error", message));
        };
        let metadata = [("model".into(), model), ("extra".into(), summary.extra.to_string())];
        let file = tokio::task::block_in_place(|| selection.serialize(&captured, metadata.into()));
        Ok((
            [(header::CONTENT_TYPE, "application/octet-stream")],
            file.map_err(ApiError::internal)?,
        ))
    }
}
