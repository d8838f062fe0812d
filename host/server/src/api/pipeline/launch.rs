//! From a job to sequences in the engine's queue. All of this blocks.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use ws_core::Token;
use ws_engine::{ControlHandle, ControlOptions, Generation, HookConfig};
use ws_runtime::Runtime;
use ws_runtime::activations::Selection;
use ws_runtime::config::extra::Extra;
use ws_runtime::config::{Config, Overflow};
use ws_runtime::request::{Guests, RequestBuilder};
use ws_wasm::Recorder;

use super::guests::{check_recordable, describe, redact_guest_error};
use super::memory::MemoryPlan;
use super::permissions::{
    check_activations, check_export, check_scoring, check_tenant, guards_activations,
};
use super::render::Renderer;
use super::report::{GuestReport, Report};
use super::turn::TurnWriter;
use super::{Endpoint, Job, ReplyHeader, refusal};
use crate::api::admission::{BudgetShare, Cancellation};
use crate::api::error::ApiError;
use crate::api::fields::check_tokens;
use crate::api::middleware::Caller;
use crate::api::{Api, models, random_id};

/// A request that the engine has accepted.
pub struct Launched {
    /// The engine's events for each choice.
    pub generations: Vec<Generation>,
    /// One for each prompt, or none without a namespace.
    pub writers: Vec<TurnWriter>,
    /// What the reply will say about the run.
    pub report: Report,
    /// The memory that the request's grammar and prompt logprobs take.
    pub share: BudgetShare,
}

/// What a request needs besides its body.
pub struct RequestContext {
    /// The guests, the memory and the admission limits.
    pub(in crate::api) api: Api,
    /// The settings as they were when the request arrived.
    pub config: Arc<Config>,
    pub runtime: Arc<Runtime>,
    /// Whose request it is.
    pub caller: Caller,
    /// The namespace in its headers.
    pub namespace: Option<String>,
    /// When it times out.
    pub deadline: Instant,
    /// Whether the request was cancelled.
    pub cancel: Cancellation,
    /// A large body's permit, which is held until its prompts are tokenised.
    pub permit: Option<OwnedSemaphorePermit>,
}

/// Reserves queue slots, renders the job's prompts, starts its guests, and queues all of its
/// choices or none. That order puts the cheapest refusals first.
pub(in crate::api) fn launch<E: Endpoint>(
    job: Job,
    ignored_fields: Vec<String>,
    context: RequestContext,
) -> Result<(ReplyHeader, Launched), ApiError> {
    let RequestContext { api, config, runtime, caller, namespace, deadline, mut cancel, permit } =
        context;
    let (app, engine) = (&api.app, &runtime.engine);
    let served = models::resolve(job.model.as_deref(), &runtime.name, &config)?;
    let lora = served.lora.as_deref().map(|name| models::lora(&runtime, name)).transpose()?;
    let own = match namespace.filter(|_| job.capture.is_none()) {
        Some(namespace) => job.extra.over(Extra::in_namespace(namespace)),
        None => job.extra,
    };
    let tenant = config.tenant(&caller.owner);
    tenant.map_or(Ok(()), |tenant| check_tenant(&own, tenant))?;
    let mut extra = own.over(served.profile);
    let select =
        |(layers, site, positions)| Selection::new(layers, site, positions, &engine.info().spec);
    let selection = job.capture.map(select).transpose();
    let selection = selection.map_err(|problem| ApiError::invalid("layers", problem))?;
    if selection.is_some() {
        // Each row must stand for one token of the input, and reading a text is not saying it.
        (extra.overflow, extra.memory) = (Some(Overflow::Error), None);
    }
    let (trace, record) = (extra.trace == Some(true), extra.record == Some(true));
    let guests = Guests::find(&extra, &app.guests, &config)
        .and_then(|guests| guests.require(tenant, &app.guests, &config))
        .map_err(refusal::<E>)?;
    let (seed, hooks) = (job.seed.unwrap_or_else(rand::random), hooks(&extra, &guests, &config)?);
    let hides_activations = guards_activations(&guests, tenant);
    if hides_activations {
        check_activations(&extra, &guests, &config)?;
    }
    if selection.is_some() {
        check_export(hides_activations, &config)?;
    }
    if job.score_prompt {
        check_scoring(job.top_logprobs, &guests)?;
    }
    let memory = MemoryPlan::plan(&extra, &caller, &app.guests, &config)?;
    let scoped = memory.as_ref().filter(|plan| plan.is_scoped());
    check_tokens("stop_token_ids", &job.stop_tokens, engine.info().spec.vocab_size)?;
    let builder = RequestBuilder {
        runtime: &runtime,
        lora,
        control: ControlOptions { seed, trace, hooks, ..config.control_options() },
        guests,
        stores_slots: scoped.is_some(),
        sampling: job.sampling.over(runtime.sampling),
        max_tokens: job.max_tokens,
        prediction: encode_prediction(&runtime, &job.prediction)?,
        stops: job.stops,
        stop_tokens: job.stop_tokens,
        ignore_eos: job.ignore_eos,
        top_logprobs: job.top_logprobs,
        score_prompt: job.score_prompt,
        overflow: extra.overflow.unwrap_or(config.kv.overflow),
        deadline: Some(deadline),
        owner: caller.owner.clone(),
        cache_salt: job.cache_salt,
    };
    let all_guests = builder.guests.chosen().chain(scoped.map(|plan| &plan.policy));
    all_guests.filter(|_| record).try_for_each(|guest| check_recordable(guest, &caller))?;
    let choices = job.n * job.input.count_prompts();
    let from_engine = |error| ApiError::from_engine(error, E::INPUT);
    let reservation = engine.reserve(choices).map_err(from_engine)?;

    let (mut recorders, mut memory_recorders) = (Vec::new(), Vec::new());
    let new_recorder =
        |all: &mut Vec<Recorder>| record.then(|| all.push_mut(Recorder::default()).clone());
    let mut renderer = Renderer {
        builder: &builder,
        config: &config,
        admission: &api.admission,
        cancel: &mut cancel,
        n: job.n,
        share: api.admission.working_share(),
    };
    let mut ready = Vec::new();
    for unrendered in renderer.split::<E>(job.input)? {
        let handles: Vec<ControlHandle> = (0..job.n).map(|choice| builder.handle(choice)).collect();
        let messages = unrendered.messages.clone();
        let open = |plan: &MemoryPlan, recorder| {
            plan.open(&app.memories, builder.context(&handles[0], &messages, recorder), &caller)
        };
        let session = scoped.map(|plan| open(plan, new_recorder(&mut memory_recorders)));
        let mut session = session.transpose()?;
        let rendered = renderer.render::<E>(unrendered, session.as_ref())?;
        // With no namespace, only a sequence that can outgrow its window has anything to recall.
        if scoped.is_none() && renderer.may_evict(rendered.whole.len()) {
            session = memory.as_ref().map(|plan| open(plan, None)).transpose()?;
        }
        ready.push((rendered, handles, session));
    }
    drop(permit);
    if let Some(grammar) = &job.grammar {
        renderer.constrain::<E>(ready.iter_mut().map(|it| &mut it.0), grammar)?;
    }
    if job.score_prompt {
        let tokens = ready.iter().map(|(rendered, ..)| rendered.whole.len()).sum();
        renderer.admit_scores(tokens, job.top_logprobs)?;
    }
    if let Some(selection) = &selection {
        renderer
            .admit_activations(ready.iter().map(|it| selection.bytes(it.0.whole.len())).sum())?;
    }
    let share = renderer.share;

    let refuse = |error| {
        let guests = builder.guests.chosen();
        guests.fold(refusal::<E>(error), |error, guest| redact_guest_error(guest, error, &caller))
    };
    let mut requests = Vec::new();
    let (mut prompts, mut sessions) = (Vec::new(), Vec::new());
    for (rendered, handles, session) in ready {
        for handle in handles {
            cancel.check()?;
            let recorder = new_recorder(&mut recorders);
            let request = builder.build_choice(&rendered, handle, session.as_ref(), recorder);
            let request = requests.push_mut(request.map_err(refuse)?);
            let attached = selection.iter().try_for_each(|selection| selection.attach(request));
            attached.map_err(|problem| ApiError::invalid("layers", problem))?;
        }
        prompts.push(rendered.whole);
        sessions.extend(session);
    }
    let generations = engine.submit_reserved(reservation, requests).map_err(from_engine)?;

    let header = ReplyHeader {
        id: random_id(),
        created: chrono::Utc::now().timestamp(),
        model: served.name,
        tokenizer: runtime.tokenizer.clone(),
        sampling: runtime.sampling,
        overflow: builder.overflow,
        prompts,
        n: job.n,
        selection,
    };
    recorders.append(&mut memory_recorders);
    let guests = GuestReport {
        started: builder
            .guests
            .all()
            .map(|(guest, is_required)| describe(guest, is_required))
            .collect(),
        has_required: !builder.guests.required.is_empty(),
        hides_activations,
        memory_policy: memory.as_ref().map(|plan| describe(&plan.policy, false)),
        scoped: scoped.is_some(),
        recorders,
    };
    let writers = sessions.iter().filter(|_| scoped.is_some());
    let writers = writers.map(|session| TurnWriter::new(session.clone(), job.stream)).collect();
    let report = Report::new(&header, guests, sessions, ignored_fields, job.warnings, trace);
    Ok((header, Launched { generations, writers, report, share }))
}

/// Tokenises about as much of a prediction as a reply could use.
fn encode_prediction(runtime: &Runtime, text: &str) -> Result<Vec<Token>, ApiError> {
    let context = runtime.engine.context_length();
    let usable = &text[..text.floor_char_boundary(context.saturating_mul(8))];
    let tokens = runtime.tokenizer.encode(usable);
    let mut tokens = tokens.map_err(|error| ApiError::invalid("prediction", error))?;
    tokens.truncate(context);
    Ok(tokens)
}

/// The config's hooks, under the request's switches. Those cannot take from a required guest what
/// it reads or broadcasts.
fn hooks(extra: &Extra, guests: &Guests, config: &Config) -> Result<HookConfig, ApiError> {
    let asked = extra.hooks.unwrap_or_default();
    (config.hooks.check_nvirt(asked.switches.nvirt.unwrap_or(0)))
        .map_err(|problem| ApiError::invalid("extra.hooks.nvirt", problem))?;
    if !config.hooks.enabled {
        return Ok(HookConfig::OFF);
    }
    let configured = config.hook_config();
    let hooks = asked.apply(configured);
    if guests.required.is_empty() {
        return Ok(hooks);
    }
    let HookConfig { kv_append, residual_delta, nvirt, .. } = hooks;
    Ok(HookConfig {
        kv_append,
        residual_delta,
        nvirt,
        probes: hooks.probes || configured.probes,
        ..configured
    })
}
