//! From a job to sequences in the engine's queue. All of this blocks.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use ws_chat::{Prepared, ReplyParser};
use ws_core::Token;
use ws_engine::{Generation, Hooks, Request, Turn, TurnOptions};
use ws_runtime::Runtime;
use ws_runtime::config::Config;
use ws_runtime::config::extra::Extra;
use ws_runtime::recall::Session;
use ws_wasm::{Context, Recorder};

use super::endless::Skipping;
use super::policies::{Policies, Policy};
use super::remembering::Remembering;
use super::render::{Rendered, Renderer};
use super::report::{Guests, Report};
use super::{Format, Header, Input, Job};
use crate::api::admission::{Share, Waiter};
use crate::api::error::ApiError;
use crate::api::middleware::Caller;
use crate::api::{Api, models, random_id};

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
    /// What its grammar and its scores take.
    pub share: Share,
}

/// Who asks, and what serves them.
pub(in crate::api) struct Setting {
    /// The guests, the memory and the turns.
    pub api: Api,
    /// The settings as they were when the request arrived.
    pub config: Arc<Config>,
    /// The model.
    pub runtime: Arc<Runtime>,
    /// Whose request it is.
    pub caller: Caller,
    /// The namespace in its headers.
    pub namespace: Option<String>,
    /// When it times out.
    pub deadline: Instant,
    /// Whether its client is still there.
    pub waiter: Waiter,
    /// A large body's turn, which lasts until its prompts are tokens.
    pub turn_to_read: Option<OwnedSemaphorePermit>,
}

/// Takes places in the queue, renders the job's prompts, starts its guests, and queues all of its
/// choices or none. That order puts the cheapest refusals first.
pub(in crate::api) fn launch<F: Format>(
    job: Job,
    ignored_fields: Vec<String>,
    setting: Setting,
) -> Result<(Header, Launched), ApiError> {
    let Setting { api, config, runtime, caller, namespace, deadline, mut waiter, turn_to_read } =
        setting;
    let (app, engine) = (&api.app, &runtime.engine);
    let served = models::resolve(job.model.as_deref(), &runtime.name, &config)?;
    let extra = job.extra.over(Extra::in_namespace(namespace)).over(served.profile);
    let (trace, record) = (extra.trace == Some(true), extra.record == Some(true));
    let (hooks, overflow) = (hooks(&extra, &config)?, extra.overflow.unwrap_or(config.kv.overflow));
    let policies = Policies::find(&extra, &app.guests, &config)?;
    let remembering =
        Remembering::plan(&extra, &caller, &app.guests, &config, &engine.info().spec)?;
    let scoped = remembering.as_ref().filter(|plan| plan.is_scoped());
    let mut recorded = policies.iter().chain(scoped.map(|plan| &plan.policy)).filter(|_| record);
    recorded.try_for_each(|policy| policy.check_recordable(&caller))?;
    let choices = job.n * if let Input::Prompts(prompts) = &job.input { prompts.len() } else { 1 };
    let from_engine = |error| ApiError::from_engine(error, F::INPUT);
    let reservation = engine.reserve(choices).map_err(from_engine)?;

    let seed = job.seed.unwrap_or_else(rand::random);
    let new_turn = |choice: usize| {
        let configured = config.turn_options(choice_seed(seed, choice), trace);
        engine.turn(TurnOptions { hooks, ..configured })
    };
    let context = |turn: &Turn, messages: &Arc<[_]>, recorders: Option<&mut Vec<Recorder>>| {
        let recorder =
            recorders.filter(|_| record).map(|kept| kept.push_mut(Recorder::default()).clone());
        Context {
            turn: turn.clone(),
            tokenizer: runtime.tokenizer.clone(),
            messages: messages.clone(),
            recorder,
        }
    };
    let (mut recorders, mut memory_recorders) = (Vec::new(), Vec::new());

    let mut renderer = Renderer {
        runtime: &runtime,
        config: &config,
        admission: &api.admission,
        waiter: &mut waiter,
        overflow,
        stops: &job.stops,
        n: job.n,
        max_tokens: job.max_tokens,
        share: api.admission.working_share(),
    };
    let mut ready = Vec::new();
    for unrendered in renderer.split::<F>(job.input)? {
        let turns: Vec<Turn> = (0..job.n).map(new_turn).collect();
        let messages = unrendered.messages.clone();
        let open = |plan: &Remembering, recorders: Option<&mut Vec<Recorder>>| {
            plan.open(&app.memories, context(&turns[0], &messages, recorders), &caller)
        };
        let mut session = scoped.map(|plan| open(plan, Some(&mut memory_recorders))).transpose()?;
        let rendered = renderer.render::<F>(unrendered, session.as_ref())?;
        // With no namespace, only a sequence that can outgrow its window has anything to recall.
        if scoped.is_none() && renderer.may_evict(rendered.whole.len()) {
            session = remembering.as_ref().map(|plan| open(plan, None)).transpose()?;
        }
        ready.push((rendered, messages, turns, session));
    }
    drop(turn_to_read);
    if job.score_prompt {
        let tokens = ready.iter().map(|(rendered, ..)| rendered.whole.len()).sum();
        renderer.admit_scores(tokens, job.top_logprobs)?;
    }
    let share = renderer.share;

    let sampling = job.sampling.over(runtime.sampling);
    let (mut requests, mut writers, mut parsers) = (Vec::new(), Vec::new(), Vec::new());
    let (mut prompts, mut sessions, mut hidden) = (Vec::new(), Vec::new(), Vec::new());
    for (Rendered { prepared, whole, cut, pinned }, messages, turns, session) in ready {
        if job.ignore_eos {
            hidden = ignored_stops(&prepared)?;
        }
        for turn in &turns {
            waiter.check()?;
            let mut request = Request {
                max_tokens: job.max_tokens.map(|limit| limit.min(MAX_REPLY_TOKENS)),
                overflow: Some(overflow.into()),
                pinned,
                evicted: whole.len().saturating_sub(prepared.prompt().len()),
                deadline: Some(deadline),
                sampling: sampling.clone(),
                stop_tokens: prepared.stop_tokens().to_vec(),
                top_logprobs: job.top_logprobs,
                score_prompt: job.score_prompt,
                // No owner's name holds a line break, so no salt can spell another's scope.
                cache_scope: format!("{}\n{}", caller.owner, job.cache_salt),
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
            policies.start(
                &mut request,
                context(turn, &messages, Some(&mut recorders)),
                &caller,
            )?;
            if let Some(session) = &session {
                session.attach(&mut request, &cut, &caller.owner).map_err(ApiError::from_memory)?;
            }
            requests.push(request);
            writers.push(session.clone().filter(|_| scoped.is_some()));
            parsers.push(prepared.parser());
        }
        prompts.push(whole);
        sessions.extend(session);
    }
    let generations = engine.submit_reserved(reservation, requests).map_err(from_engine)?;

    let header = Header {
        id: random_id(),
        created: chrono::Utc::now().timestamp(),
        model: served.name,
        tokenizer: runtime.tokenizer.clone(),
        sampling: runtime.sampling,
        overflow,
        prompts,
        n: job.n,
    };
    recorders.append(&mut memory_recorders);
    let memory_policy = remembering.as_ref().map(|plan| plan.policy.describe());
    let guests = Guests {
        started: policies.iter().map(Policy::describe).collect(),
        memory_policy,
        scoped: scoped.is_some(),
        recorders,
    };
    let report = Report::new(&header, guests, sessions, ignored_fields, trace);
    let generations = generations.into_iter().zip(writers).collect();
    Ok((header, Launched { generations, parsers, hidden, report, share }))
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
