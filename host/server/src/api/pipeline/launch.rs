//! From a job to sequences in the engine's queue. All of this blocks.

use std::sync::Arc;

use ws_chat::{Prepared, ReplyParser};
use ws_engine::{Generation, Message, Request};
use ws_model::{Token, Tokenizer};
use ws_wasm::{Context, Recorder, Registry};

use super::endless::Skipping;
use super::policies::Policies;
use super::report::Report;
use super::{Format, Header, Input, Job, Prompt};
use crate::api::error::ApiError;
use crate::api::middleware::Caller;
use crate::api::{models, random_id};
use crate::config::Config;
use crate::runtime::Runtime;

/// A request that the engine has accepted.
pub struct Launched {
    /// The engine's events for each choice.
    pub generations: Vec<Generation>,
    /// Readers of those events' tokens.
    pub parsers: Vec<ReplyParser>,
    /// Tokens that the parsers must not see.
    pub hidden: Vec<Token>,
    /// What the reply will say about the run.
    pub report: Report,
}

/// A prompt as the model reads it, and as guests do.
type Rendered = (Prepared, Arc<[Message]>);

/// Renders the job's prompts, starts its guests, and queues all of its choices or none.
pub fn launch<F: Format>(
    job: Job,
    ignored_fields: Vec<String>,
    runtime: &Runtime,
    registry: &Registry,
    config: &Config,
    caller: &Caller,
) -> Result<(Header, Launched), ApiError> {
    let served = models::resolve(job.model.as_deref(), &runtime.name, &config.profiles)?;
    let extra = job.extra.over(served.profile);
    let (trace, record) = (extra.trace == Some(true), extra.record == Some(true));
    let policies = Policies::find(&extra, registry, config)?;
    let rendered = render::<F>(job.input, &job.stops, runtime)?;
    let seed = job.seed.unwrap_or_else(rand::random);
    let hidden = match rendered.first().filter(|_| job.ignore_eos) {
        None => Vec::new(),
        Some((prepared, _)) if prepared.constraint().is_none() => prepared.stop_tokens().to_vec(),
        Some(_) => {
            return Err(ApiError::invalid(
                "ignore_eos",
                "a reply that has a required format must be able to end",
            ));
        }
    };

    let (mut requests, mut parsers, mut recorders) = (Vec::new(), Vec::new(), Vec::new());
    for (prepared, messages) in &rendered {
        for choice in 0..job.n {
            let turn =
                runtime.engine.turn(config.guests.turn_options(choice_seed(seed, choice), trace));
            let mut request = Request {
                max_tokens: job.max_tokens.map(|limit| limit.min(runtime.engine.context_length())),
                sampling: job.sampling.clone(),
                stop_tokens: prepared.stop_tokens().to_vec(),
                top_logprobs: job.top_logprobs,
                score_prompt: job.score_prompt,
                cache_scope: caller.scope.clone(),
                constraint: prepared.constraint(),
                transcript: Some(prepared.transcript()),
                ..Request::new(prepared.prompt().to_vec(), turn.clone())
            };
            if job.ignore_eos {
                request.stop_tokens.clear();
                request.transcript =
                    Some(Box::new(Skipping::new(prepared.transcript(), hidden.clone())));
            }
            let recorder = record.then(Recorder::default);
            recorders.extend(recorder.clone());
            let (tokenizer, messages) = (runtime.tokenizer.clone(), messages.clone());
            policies.start(&mut request, Context { turn, tokenizer, messages, recorder })?;
            requests.push(request);
            parsers.push(prepared.parser());
        }
    }
    let generations = runtime
        .engine
        .submit_all(requests)
        .map_err(|error| ApiError::from_engine(error, F::INPUT))?;

    let header = Header {
        id: random_id(),
        created: chrono::Utc::now().timestamp(),
        model: served.name,
        tokenizer: runtime.tokenizer.clone(),
        prompts: rendered.iter().map(|(prepared, _)| prepared.prompt().to_vec()).collect(),
        n: job.n,
    };
    let report = Report::new(&header, policies.describe(), ignored_fields, trace, recorders);
    Ok((header, Launched { generations, parsers, hidden, report }))
}

/// The first choice gets the request's own seed. The rest are far from it, so that requests with
/// neighbouring seeds share no choice.
fn choice_seed(seed: u64, choice: usize) -> u64 {
    seed ^ (choice as u64).wrapping_mul(0xd1b5_4a32_d192_ed03)
}

fn render<F: Format>(
    input: Input,
    stops: &[String],
    runtime: &Runtime,
) -> Result<Vec<Rendered>, ApiError> {
    let checked = |prepared: Result<Prepared, ws_chat::Error>| -> Result<Prepared, ApiError> {
        let prepared =
            prepared.map_err(|error| ApiError::invalid(F::param(error.field), error.message))?;
        // The engine checks this too, but only after the prompt is copied and guests are started.
        let (prompt, context) = (prepared.prompt().len(), runtime.engine.context_length());
        if prompt > context {
            let error = ws_engine::Error::ContextLength { prompt, context };
            return Err(ApiError::from_engine(error, F::INPUT));
        }
        Ok(prepared)
    };
    let complete = |prompt: Prompt| -> Result<Rendered, ApiError> {
        let (tokens, text) = match prompt {
            Prompt::Text(text) => (encode(&runtime.tokenizer, &text)?, Some(text)),
            Prompt::Tokens(tokens) => (tokens, None),
        };
        let prepared = checked(runtime.chat.prepare_completion(tokens, stops))?;
        let text = text.unwrap_or_else(|| decode(&runtime.tokenizer, prepared.prompt()));
        let message = Message { role: "user".into(), text, ..Message::default() };
        Ok((prepared, Arc::from([message])))
    };
    match input {
        Input::Chat(conversation) => {
            let prepared = checked(runtime.chat.prepare(&conversation, stops))?;
            Ok(vec![(prepared, conversation.engine_messages().into())])
        }
        Input::Prompts(prompts) => prompts.into_iter().map(complete).collect(),
    }
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<Token>, ApiError> {
    let mut tokens =
        tokenizer.encode_markup(text).map_err(|error| ApiError::invalid("prompt", error))?;
    if let Some(bos) =
        tokenizer.bos().filter(|bos| tokenizer.adds_bos() && tokens.first() != Some(bos))
    {
        tokens.insert(0, bos);
    }
    Ok(tokens)
}

/// The text of a prompt that was sent as token ids.
pub fn decode(tokenizer: &Tokenizer, tokens: &[Token]) -> String {
    let bytes: Vec<u8> = tokens.iter().flat_map(|&token| tokenizer.bytes(token)).copied().collect();
    String::from_utf8_lossy(&bytes).into_owned()
}
