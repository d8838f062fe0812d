//! From a job to sequences in the engine's queue. All of this blocks.

use std::sync::Arc;

use ws_chat::{Prepared, ReplyParser};
use ws_engine::{Generation, Hooks, Request, Turn, TurnOptions};
use ws_model::Token;
use ws_wasm::{Context, Recorder};

use super::endless::Skipping;
use super::policies::Policies;
use super::remembering::Remembering;
use super::render::{Unrendered, check_length, may_evict};
use super::report::{Guests, Report};
use super::{Format, Header, Job};
use crate::api::error::ApiError;
use crate::api::middleware::Caller;
use crate::api::{Extra, models, random_id};
use crate::config::{Config, Overflow};
use crate::recall::Session;
use crate::runtime::Runtime;
use crate::state::AppState;

/// A larger limit means the same, since a request times out long before it.
const MAX_REPLY_TOKENS: usize = 1 << 30;

/// A request that the engine has accepted.
pub struct Launched {
    /// The engine's events for each choice, and the session that stores what comes of it.
    pub generations: Vec<(Generation, Option<Session>)>,
    /// Readers of those events' tokens.
    pub parsers: Vec<ReplyParser>,
    /// Tokens that the parsers must not see.
    pub hidden: Vec<Token>,
    /// What the reply will say about the run.
    pub report: Report,
}

/// Who asks, and what serves them.
pub struct Setting {
    /// The guests and the memory.
    pub app: Arc<AppState>,
    /// The settings as they were when the request arrived.
    pub config: Arc<Config>,
    /// The model.
    pub runtime: Arc<Runtime>,
    /// Whose request it is.
    pub caller: Caller,
    /// The namespace in its headers.
    pub namespace: Option<String>,
}

/// Renders the job's prompts, starts its guests, and queues all of its choices or none.
pub fn launch<F: Format>(
    job: Job,
    ignored_fields: Vec<String>,
    setting: Setting,
) -> Result<(Header, Launched), ApiError> {
    let Setting { app, config, runtime, caller, namespace } = setting;
    let served = models::resolve(job.model.as_deref(), &runtime.name, &config.profiles)?;
    let extra = job.extra.over(Extra::in_namespace(namespace)).over(served.profile);
    let (trace, record) = (extra.trace == Some(true), extra.record == Some(true));
    let hooks = hooks(&extra, &config)?;
    let policies = Policies::find(&extra, &app.guests, &config)?;
    let remembering =
        Remembering::plan(&extra, &caller, &app.guests, &config, &runtime.engine.info().spec)?;
    let scoped = remembering.as_ref().is_some_and(Remembering::is_scoped);
    let seed = job.seed.unwrap_or_else(rand::random);
    let longest = match config.kv.overflow {
        Overflow::Slide => MAX_REPLY_TOKENS,
        Overflow::Error => runtime.engine.context_length(),
    };

    let (mut requests, mut writers, mut parsers) = (Vec::new(), Vec::new(), Vec::new());
    let (mut prompts, mut sessions, mut hidden) = (Vec::new(), Vec::new(), Vec::new());
    let (mut recorders, mut memory_recorders) = (Vec::new(), Vec::new());
    for unrendered in Unrendered::all(job.input, &runtime.tokenizer)? {
        let new_turn = |choice: usize| {
            let configured = config.turn_options(choice_seed(seed, choice), trace);
            runtime.engine.turn(TurnOptions { hooks, ..configured })
        };
        let turns: Vec<Turn> = (0..job.n).map(new_turn).collect();
        let messages = unrendered.messages.clone();
        let context = |turn: &Turn, record: bool, kept: &mut Vec<Recorder>| {
            let recorder = record.then(Recorder::default);
            kept.extend(recorder.clone());
            let (tokenizer, messages) = (runtime.tokenizer.clone(), messages.clone());
            Context { turn: turn.clone(), tokenizer, messages, recorder }
        };
        let mut open = |plan: &Remembering| {
            plan.open(&app.memories, context(&turns[0], record && scoped, &mut memory_recorders))
        };
        let mut session = remembering.as_ref().filter(|_| scoped).map(&mut open).transpose()?;
        let prepared = unrendered.render::<F>(session.as_ref(), &job.stops, &runtime)?;
        let length = prepared.prompt().len();
        check_length::<F>(length, job.n, &runtime, &config)?;
        // With no namespace, only a sequence that can outgrow its window has anything to recall.
        if !scoped && may_evict(length, job.max_tokens, &runtime, &config) {
            session = remembering.as_ref().map(&mut open).transpose()?;
        }
        if job.ignore_eos {
            hidden = ignored_stops(&prepared)?;
        }
        for turn in &turns {
            let mut request = Request {
                max_tokens: job.max_tokens.map(|limit| limit.min(longest)),
                sampling: job.sampling.clone(),
                stop_tokens: prepared.stop_tokens().to_vec(),
                top_logprobs: job.top_logprobs,
                score_prompt: job.score_prompt,
                cache_scope: caller.scope.clone(),
                constraint: prepared.constraint(),
                transcript: Some(prepared.transcript()),
                recall_at: prepared.recall_at(),
                ..Request::new(prepared.prompt().to_vec(), turn.clone())
            };
            if job.ignore_eos {
                request.stop_tokens.clear();
                request.transcript =
                    Some(Box::new(Skipping::new(prepared.transcript(), hidden.clone())));
            }
            policies.start(&mut request, context(turn, record, &mut recorders))?;
            if let Some(session) = &session {
                session.attach(&mut request).map_err(ApiError::from_memory)?;
            }
            requests.push(request);
            writers.push(session.clone().filter(|_| scoped));
            parsers.push(prepared.parser());
        }
        prompts.push(prepared.prompt().to_vec());
        sessions.extend(session);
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
        prompts,
        n: job.n,
    };
    recorders.append(&mut memory_recorders);
    let memory_policy = remembering.as_ref().map(Remembering::describe);
    let guests = Guests { started: policies.describe(), memory_policy, scoped, recorders };
    let report = Report::new(&header, guests, sessions, ignored_fields, trace);
    let generations = generations.into_iter().zip(writers).collect();
    Ok((header, Launched { generations, parsers, hidden, report }))
}

/// The config's hooks, under the request's switches.
fn hooks(extra: &Extra, config: &Config) -> Result<Hooks, ApiError> {
    let asked = extra.hooks.unwrap_or_default();
    (config.hooks.check_nvirt(asked.switches.nvirt.unwrap_or(0)))
        .map_err(|problem| ApiError::invalid("extra.hooks.nvirt", problem))?;
    Ok(if config.hooks.enabled { asked.apply(config.turn_hooks()) } else { Hooks::OFF })
}

/// The tokens that `ignore_eos` hides.
fn ignored_stops(prepared: &Prepared) -> Result<Vec<Token>, ApiError> {
    if prepared.constraint().is_some() {
        let problem = "a reply that has a required format must be able to end";
        return Err(ApiError::invalid("ignore_eos", problem));
    }
    Ok(prepared.stop_tokens().to_vec())
}

/// The first choice gets the request's own seed. The rest are far from it, so that requests with
/// neighbouring seeds share no choice.
fn choice_seed(seed: u64, choice: usize) -> u64 {
    seed ^ (choice as u64).wrapping_mul(0xd1b5_4a32_d192_ed03)
}
