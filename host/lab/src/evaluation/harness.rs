//! An engine with the default guests, driven as the server drives it. All of this blocks.

use anyhow::Result;
use ws_chat::{Conversation, Reply};
use ws_core::{Family, PAGE_TOKENS, Token};
use ws_engine::{ControlHandle, ControlOptions, HookConfig, Outcome, Request, TokenLogprob};
use ws_memory::Scope;
use ws_runtime::config::extra::{Extra, MemoryOptions, MemoryOverrides};
use ws_runtime::config::{Config, Overflow, RecallConfig};
use ws_runtime::recall::{self, Memories, RecallReport, Session};
use ws_runtime::request::{Guests, RequestBuilder, SelectedGuest};
use ws_runtime::{Runtime, load};
use ws_wasm::{Kind, Registry};

use super::Setup;
use super::report::RunInfo;

/// When generated items take place: 5 March 2024. Today's date would make each day's results differ.
pub const TIME: i64 = 1_709_640_000;

/// A user's statement, as if it had been recalled.
pub fn stated(text: &str) -> [RecallReport; 1] {
    [RecallReport::of_statement(text, TIME)]
}

/// A running model.
pub struct Harness {
    pub runtime: Runtime,
    /// The hook settings from the configuration.
    pub hooks: HookConfig,
    pub run_info: RunInfo,
    config: Config,
    max_tokens: usize,
    guests: Guests,
    memory_policy: SelectedGuest,
}

impl Harness {
    /// Starts an engine that shifts its context at `window` tokens. With none, it never evicts.
    pub fn start(setup: &Setup, window: Option<usize>) -> Result<Self> {
        let Setup { plan, checkpoint, .. } = setup;
        let mut config = setup.config.clone();
        config.kv.overflow = if window.is_some() { Overflow::Slide } else { Overflow::Error };
        config.kv.window = window;
        config.kv.keep_first = window.unwrap_or(0) / 4;
        let backend = load::make_backend(&checkpoint.weights, &config)?;
        let runtime = Runtime::start(checkpoint.clone(), backend, &config)?;

        let registry = Registry::open(config.guests.folder(), config.guests.limits);
        let info = runtime.engine.info();
        let reasoning = if info.spec.family == Family::GptOss { plan.reasoning_tokens } else { 0 };
        let run_info = RunInfo {
            model: runtime.name.clone(),
            quant_kind: runtime.quant_kind.clone(),
            device: info.device.clone(),
            adapter: config.hooks.adapter.clone(),
            hooked_layers: info.options.hooked_layers.clone(),
            recall_layers: load::recall_layers(&info.spec, &config.recall)?,
            seed: setup.seed,
        };
        let extra = Extra::default();
        Ok(Self {
            runtime,
            hooks: config.hook_config(),
            run_info,
            max_tokens: plan.max_tokens + reasoning,
            guests: Guests::find(&extra, &registry, &config)?,
            memory_policy: SelectedGuest::find(Kind::MemoryPolicy, None, &registry, &config)?,
            config,
        })
    }

    /// How many sequences of this length fit in the batch and the KV pool together.
    pub fn concurrency(&self, tokens: usize) -> usize {
        let info = self.runtime.engine.info();
        (info.pools.full / (tokens / PAGE_TOKENS + 2)).clamp(1, info.options.max_sequences)
    }

    /// The configured hooks, with recalled text seen at these layers alone.
    pub fn recall_at(&self, layers: &[usize]) -> HookConfig {
        let recall_layers = RecallConfig { layers: Some(layers.to_vec()) }.layer_bits();
        HookConfig { recall_layers, ..self.hooks }
    }

    /// The tokens of a plain text.
    pub fn encode(&self, text: &str) -> Result<Vec<Token>> {
        Ok(self.runtime.tokenizer.encode(text)?)
    }

    /// Under [`HookConfig::OFF`] no guest runs.
    fn builder(&self, hooks: HookConfig) -> RequestBuilder<'_> {
        let (seed, configured) = (self.run_info.seed.seed, self.config.control_options());
        RequestBuilder {
            control: ControlOptions {
                seed,
                trace: true,
                hooks,
                max_forced: u32::MAX,
                ..configured
            },
            guests: if hooks == HookConfig::OFF { Guests::default() } else { self.guests.clone() },
            max_tokens: Some(self.max_tokens),
            ..RequestBuilder::new(&self.runtime, &self.config)
        }
    }

    /// A greedy, traced request.
    pub fn prepare(&self, conversation: &Conversation, hooks: HookConfig) -> Result<Request> {
        let builder = self.builder(hooks);
        Ok(builder.build(&builder.render(conversation)?)?)
    }

    /// What a request that sets nothing asks of memory, at [`TIME`].
    pub fn memory_options(&self) -> MemoryOptions {
        MemoryOptions { time: TIME, ..MemoryOverrides::default().options(self.config.memory.top_k) }
    }

    /// A conversation's use of memory, under the default policy.
    pub fn session(
        &self,
        conversation: &Conversation,
        memories: &Memories,
        scope: Option<Scope>,
        options: MemoryOptions,
    ) -> Result<Session> {
        let (builder, policy) = (self.builder(self.hooks), &self.memory_policy);
        let context =
            builder.context(&builder.handle(0), &conversation.engine_messages().into(), None);
        Ok(Session::open(memories, scope, options, &policy.guest, &policy.options, context)?)
    }

    /// A greedy, traced request with the configured hooks and that conversation's session.
    pub fn prepare_with_memory(
        &self,
        conversation: &Conversation,
        session: &Session,
    ) -> Result<Request> {
        let (builder, mut enriched) = (self.builder(self.hooks), conversation.clone());
        session.add_to_conversation(&mut enriched)?;
        Ok(builder.build_choice(
            &builder.render(&enriched)?,
            builder.handle(0),
            Some(session),
            None,
        )?)
    }

    /// A request whose visible reply is exactly `reply`, one step for each token.
    pub fn prepare_forced(
        &self,
        conversation: &Conversation,
        hooks: HookConfig,
        reply: &[Token],
    ) -> Result<Request> {
        let max_tokens = Some(reply.len());
        let builder = RequestBuilder { max_tokens, ignore_eos: true, ..self.builder(hooks) };
        let mut request = builder.build(&builder.render(conversation)?)?;
        request.prompt.extend(self.runtime.chat.answer_prefix()?);
        request.control.force(reply.to_vec())?;
        Ok(request)
    }

    /// Has a sequence read passages as if it had recalled them.
    pub fn broadcast(&self, control: &ControlHandle, passages: &[RecallReport]) -> Result<()> {
        Ok(control.broadcast(recall::as_recalled(
            &self.runtime.tokenizer,
            passages,
            usize::MAX,
        )?)?)
    }

    /// Runs a request to its end, calling `on_token` as each token comes.
    pub fn run(
        &self,
        request: Request,
        on_token: impl Fn(),
    ) -> Result<(Vec<TokenLogprob>, Outcome)> {
        let mut tokens = Vec::new();
        let outcome = self.runtime.engine.submit(request)?.wait(|token| {
            on_token();
            tokens.push(token);
        })?;
        Ok((tokens, outcome))
    }

    /// Runs a request, and returns its reply as a client would get it.
    pub fn reply(&self, request: Request) -> Result<(Reply, Outcome)> {
        let outcome = self.runtime.engine.submit(request)?.wait(drop)?;
        Ok((Reply::from(&outcome.reply), outcome))
    }
}
