//! An engine with the default guests, driven as the server drives it. All of this blocks.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value};
use ws_chat::{Conversation, Cut, Prepared, Reply};
use ws_core::{Family, PAGE_TOKENS, Token};
use ws_engine::{Event, Hooks, Outcome, Request, Scored, Turn, TurnOptions};
use ws_memory::Scope;
use ws_runtime::config::{Overflow, RecallConfig};
use ws_runtime::recall::{Memories, Session};
use ws_runtime::{Runtime, load, recall};
use ws_wasm::{Context, Guest, Kind, Registry};

use super::Setup;
use super::report::Subject;

/// A default guest, and the JSON that it is started on.
struct Policy {
    guest: Arc<Guest>,
    options: String,
}

/// A running model.
pub struct Rig {
    pub runtime: Runtime,
    /// The configured ones.
    pub hooks: Hooks,
    pub subject: Subject,
    options: TurnOptions,
    max_tokens: usize,
    controller: Policy,
    gate: Option<Policy>,
    memory_policy: Policy,
}

/// A request that can still be changed, and what reads its reply.
pub struct Exchange {
    pub request: Request,
    prepared: Prepared,
    context: Context,
}

impl Rig {
    /// Starts an engine that slides at `window` tokens; with none, it never evicts.
    pub fn start(setup: &Setup, window: Option<usize>) -> Result<Self> {
        let Setup { plan, checkpoint, .. } = setup;
        let mut config = setup.config.clone();
        config.kv.overflow = if window.is_some() { Overflow::Slide } else { Overflow::Error };
        config.kv.window = window;
        config.kv.keep_first = window.unwrap_or(0) / 4;
        let backend = load::make_backend(&checkpoint.weights, &config)?;
        let runtime = Runtime::start(checkpoint.clone(), backend, &config)?;

        let registry = Registry::open(config.guests.folder(), config.guests.limits);
        let policy = |kind: Kind, options: &Map<String, Value>| -> Result<Policy> {
            let options = serde_json::to_string(options)?;
            Ok(Policy { guest: registry.get(kind, "default")?, options })
        };
        let defaults = &config.guests.default_options;
        let info = runtime.engine.info();
        let reasoning = if info.spec.family == Family::GptOss { plan.reasoning_tokens } else { 0 };
        let subject = Subject {
            model: runtime.name.clone(),
            quant_kind: runtime.quant_kind.clone(),
            device: info.device.clone(),
            adapter: config.hooks.adapter.clone(),
            hooked_layers: info.options.hooked_layers.clone(),
            recall_layers: load::recall_layers(&info.spec, &config.recall)?,
            seed: setup.seed,
        };
        let options = config.turn_options(setup.seed.seed, true);
        Ok(Self {
            runtime,
            hooks: options.hooks,
            subject,
            options: TurnOptions { max_forced: u32::MAX, ..options },
            max_tokens: plan.max_tokens + reasoning,
            controller: policy(Kind::Controller, &defaults.controller)?,
            gate: config.hooks.gate.then(|| policy(Kind::Gate, &defaults.gate)).transpose()?,
            memory_policy: policy(Kind::MemoryPolicy, &defaults.memory_policy)?,
        })
    }

    /// How many sequences of this length fit in the batch and the KV pool together.
    pub fn width(&self, tokens: usize) -> usize {
        let info = self.runtime.engine.info();
        (info.pools.full / (tokens / PAGE_TOKENS + 2)).clamp(1, info.options.max_sequences)
    }

    /// The configured hooks, with recalled text seen at these layers alone.
    pub fn recalling_at(&self, layers: &[usize]) -> Hooks {
        let recall_layers = RecallConfig { layers: Some(layers.to_vec()) }.layer_bits();
        Hooks { recall_layers, ..self.hooks }
    }

    /// The tokens of a plain text.
    pub fn encode(&self, text: &str) -> Result<Vec<Token>> {
        Ok(self.runtime.tokenizer.encode(text)?)
    }

    /// A greedy, traced request. Under [`Hooks::OFF`] no guest runs.
    pub fn prepare(&self, conversation: &Conversation, hooks: Hooks) -> Result<Exchange> {
        let prepared = self.runtime.chat.prepare(conversation, &[])?;
        let turn = self.runtime.engine.turn(TurnOptions { hooks, ..self.options });
        let mut request = Request {
            max_tokens: Some(self.max_tokens),
            stop_tokens: prepared.stop_tokens().to_vec(),
            recall_at: prepared.recall_at(),
            constraint: prepared.constraint(),
            transcript: Some(prepared.transcript()),
            ..Request::new(prepared.prompt().to_vec(), turn.clone())
        };
        request.sampling.temperature = 0.0;
        let context = Context {
            turn,
            tokenizer: self.runtime.tokenizer.clone(),
            messages: conversation.engine_messages().into(),
            recorder: None,
        };
        if hooks != Hooks::OFF {
            let Policy { guest, options } = &self.controller;
            request.controller = Some(guest.start_controller(context.clone(), options)?);
            if let Some(Policy { guest, options }) = &self.gate {
                request.gate = Some(guest.start_gate(context.clone(), options)?);
            }
        }
        Ok(Exchange { request, prepared, context })
    }

    /// A request whose visible reply is exactly `reply`, one step for each token.
    pub fn prepare_forced(
        &self,
        conversation: &Conversation,
        hooks: Hooks,
        reply: &[Token],
    ) -> Result<Request> {
        let mut request = self.prepare(conversation, hooks)?.request;
        // A Harmony prompt stops before the channel.
        if self.runtime.engine.info().spec.family == Family::GptOss {
            let channel = self.runtime.tokenizer.encode_markup("<|channel|>final<|message|>")?;
            request.prompt.extend(channel);
        }
        request.turn.force(reply.to_vec())?;
        let max_tokens = Some(reply.len());
        Ok(Request { max_tokens, stop_tokens: Vec::new(), transcript: None, ..request })
    }

    /// Gives a request memory, under the default policy.
    pub fn attach(
        &self,
        exchange: &mut Exchange,
        memories: &Memories,
        scope: Option<Scope>,
        options: recall::Options,
    ) -> Result<Session> {
        let (policy, context) = (&self.memory_policy, exchange.context.clone());
        let session =
            Session::open(memories, scope, options, &policy.guest, &policy.options, context)?;
        session.attach(&mut exchange.request, &Cut::default(), "")?;
        Ok(session)
    }

    /// Puts a text into a turn's virtual KV, as if it had been recalled.
    pub fn broadcast(&self, turn: &Turn, text: &str) -> Result<()> {
        Ok(turn.broadcast(recall::as_recalled(&self.runtime.tokenizer, text)?)?)
    }

    /// Runs a request to its end, calling `on_token` as each token comes.
    pub fn run(&self, request: Request, on_token: impl Fn()) -> Result<(Vec<Scored>, Outcome)> {
        let mut generation = self.runtime.engine.submit(request)?;
        let mut tokens = Vec::new();
        loop {
            match generation.blocking_next() {
                Event::Prompt(_) => {}
                Event::Token(scored) => {
                    on_token();
                    tokens.push(scored);
                }
                Event::Finished(outcome) => return Ok((tokens, *outcome)),
                Event::Failed(error) => return Err(error.into()),
            }
        }
    }

    /// Runs a request, and reads its reply as a client would get it.
    pub fn reply(&self, exchange: Exchange) -> Result<(Reply, Outcome)> {
        let (tokens, outcome) = self.run(exchange.request, || ())?;
        let mut parser = exchange.prepared.parser();
        for scored in tokens {
            parser.push(scored.token);
        }
        parser.finish();
        Ok((parser.reply().clone(), outcome))
    }
}
