//! The one way that an engine's request is built: by the server, `bench` and the evaluations alike.
//!
//! Fill in a [`RequestBuilder`], render a prompt with it, and build a request for each choice. All
//! of this blocks.

mod error;
mod guests;

use std::sync::Arc;
use std::time::Instant;

use ws_chat::{Conversation, Prepared, Prompt, TruncatedPrompt, Truncation};
use ws_core::policy::Message;
use ws_core::{Lora, Token};
use ws_engine::{ControlHandle, ControlOptions, Request, SamplingParams};
use ws_tokenizer::{ShouldContinue, Tokenizer};
use ws_wasm::{Context, Recorder};

pub use self::error::Error;
use self::guests::Started;
pub use self::guests::{DEFAULT_GUEST, Guests, SelectedGuest};
use crate::Runtime;
use crate::config::{Config, Overflow};
use crate::recall::Session;

/// A larger limit means the same, since a request times out long before it.
const MAX_REPLY_TOKENS: usize = 1 << 30;

/// All of a request but its prompt.
#[derive(Clone)]
pub struct RequestBuilder<'a> {
    /// The model.
    pub runtime: &'a Runtime,
    /// The LoRA that every choice runs under.
    pub lora: Option<Arc<Lora>>,
    /// The first choice's seed, the hooks and the guests' limits.
    pub control: ControlOptions,
    /// The guests to start for each choice.
    pub guests: Guests,
    /// Whether the slots at the reply's end are stored with its episodes.
    pub stores_slots: bool,
    /// How tokens are picked.
    pub sampling: SamplingParams,
    /// None runs until the model stops, or for as long as one context holds.
    pub max_tokens: Option<usize>,
    /// What the reply is expected to be.
    pub prediction: Vec<Token>,
    /// Strings that end the reply.
    pub stops: Vec<String>,
    /// Tokens that end it, besides the model's own.
    pub stop_tokens: Vec<Token>,
    /// Whether to carry on past end-of-turn tokens.
    pub ignore_eos: bool,
    /// Alternatives to report with each token.
    pub top_logprobs: usize,
    /// Whether the prompt's logprobs are wanted.
    pub score_prompt: bool,
    /// What happens if a sequence outgrows the context.
    pub overflow: Overflow,
    /// When the request times out.
    pub deadline: Option<Instant>,
    /// Whose cached prefixes it uses, and whose searches it waits behind.
    pub owner: String,
    /// Divides that owner's cached prefixes further.
    pub cache_salt: String,
}

/// One prompt, ready for any number of choices.
pub struct RenderedPrompt {
    /// What the model reads, and what reads its reply.
    pub prepared: Prepared,
    /// The prompt as guests see it.
    pub messages: Arc<[Message]>,
    /// Its tokens before any messages were left out.
    pub whole: Vec<Token>,
    cut: Truncation,
    /// The first tokens, which hold the instructions and the tools.
    pinned: usize,
    /// How many of its tokens are recalled text.
    recalled: usize,
}

/// The tokens of a plain completion's text, in which special-token markup is recognised.
pub fn encode_prompt(
    tokenizer: &Tokenizer,
    text: &str,
    proceed: ShouldContinue<'_>,
) -> ws_core::Result<Vec<Token>> {
    let mut tokens = tokenizer.encode_parts_while(&tokenizer.split_markup(text), proceed)?;
    let bos = tokenizer.bos().filter(|bos| tokenizer.adds_bos() && tokens.first() != Some(bos));
    tokens.splice(..0, bos);
    Ok(tokens)
}

impl<'a> RequestBuilder<'a> {
    /// A request under the config's settings: greedy, with seed 0, no limit and no guests.
    pub fn new(runtime: &'a Runtime, config: &Config) -> Self {
        Self {
            runtime,
            lora: None,
            control: config.control_options(),
            guests: Guests::default(),
            stores_slots: true,
            sampling: SamplingParams { temperature: 0.0, ..SamplingParams::default() },
            max_tokens: None,
            prediction: Vec::new(),
            stops: Vec::new(),
            stop_tokens: Vec::new(),
            ignore_eos: false,
            top_logprobs: 0,
            score_prompt: false,
            overflow: config.kv.overflow,
            deadline: None,
            owner: String::new(),
            cache_salt: String::new(),
        }
    }

    /// Renders a conversation whose size and schemas can be trusted.
    pub fn render(&self, conversation: &Conversation) -> Result<RenderedPrompt, Error> {
        let prompt = self.runtime.chat.render(conversation, &|_| true)?;
        let whole = prompt.tokens.clone();
        let truncated = self.truncate(conversation, prompt, &|_| true)?;
        self.prepare(conversation, whole, truncated, conversation.engine_messages().into())
    }

    /// Shortens a conversation's prompt, if it is too long and the request slides.
    pub fn truncate(
        &self,
        conversation: &Conversation,
        prompt: Prompt,
        proceed: ShouldContinue<'_>,
    ) -> Result<TruncatedPrompt, Error> {
        let Runtime { chat, engine, .. } = self.runtime;
        match self.overflow {
            Overflow::Error => {
                Ok(TruncatedPrompt { prompt, pinned: 0, cut: Truncation::default() })
            }
            Overflow::Slide => chat
                .slide(
                    conversation,
                    prompt,
                    |pinned, recalled| engine.window(pinned, recalled),
                    proceed,
                )
                .ok_or(Error::NoRoom(engine.context_length())),
        }
    }

    /// Compiles a conversation's grammar. `whole` is its prompt before it was shortened.
    pub fn prepare(
        &self,
        conversation: &Conversation,
        whole: Vec<Token>,
        TruncatedPrompt { prompt, pinned, cut }: TruncatedPrompt,
        messages: Arc<[Message]>,
    ) -> Result<RenderedPrompt, Error> {
        let prepared = self.runtime.chat.prepare_rendered(conversation, prompt, &self.stops)?;
        let recalled = conversation.recalled_tokens;
        Ok(RenderedPrompt { prepared, messages, whole, cut, pinned, recalled })
    }

    /// A prompt with no chat format.
    pub fn raw(&self, tokens: Vec<Token>, messages: Arc<[Message]>) -> RenderedPrompt {
        let prepared = self.runtime.chat.prepare_completion(tokens.clone(), &self.stops);
        let cut = Truncation::default();
        RenderedPrompt { prepared, messages, whole: tokens, cut, pinned: 0, recalled: 0 }
    }

    /// The handle that one choice's guests start on. The first choice has the request's own seed.
    /// The others' are far from it, so that requests with neighbouring seeds share no choice.
    pub fn handle(&self, choice: usize) -> ControlHandle {
        let seed = self.control.seed ^ (choice as u64).wrapping_mul(0xd1b5_4a32_d192_ed03);
        let mut options = ControlOptions { seed, ..self.control };
        options.hooks.probes &= self.needs_slots();
        self.runtime.engine.control(options)
    }

    /// Whether anything would read the probes or the slots.
    fn needs_slots(&self) -> bool {
        let workspace = self.runtime.engine.info().options.workspace.as_ref();
        self.stores_slots
            || self.control.trace
            || workspace.is_some_and(|workspace| workspace.adapter.is_some())
            || self.guests.all().any(|(chosen, _)| chosen.guest.reads_slots())
    }

    /// What a guest is started with.
    pub fn context(
        &self,
        control: &ControlHandle,
        messages: &Arc<[Message]>,
        recorder: Option<Recorder>,
    ) -> Context {
        let tokenizer = self.runtime.tokenizer.clone();
        let (control, reasoning) = (control.clone(), self.runtime.chat.reasoning_markup());
        Context { control, tokenizer, reasoning, messages: messages.clone(), recorder }
    }

    /// The tokens of recalled text that fit beside a prompt of this length.
    fn recall_budget(&self, prompt: usize) -> usize {
        let engine = &self.runtime.engine;
        let room = match self.overflow {
            Overflow::Error => engine.context_length().saturating_sub(prompt + 1),
            Overflow::Slide if engine.info().spec.is_all_virtual_kv() => usize::MAX,
            // Here the text joins the prompt, and must not slide itself out.
            Overflow::Slide => engine.window(0, 0) / 2,
        };
        room.min(engine.context_length() / 2).min(self.control.hooks.max_entries)
    }

    /// The only choice for a prompt, with no memory and no recording.
    pub fn build(&self, prompt: &RenderedPrompt) -> Result<Request, Error> {
        self.build_choice(prompt, self.handle(0), None, None)
    }

    /// Starts one choice's guests, and gives it its memory.
    pub fn build_choice(
        &self,
        prompt: &RenderedPrompt,
        control: ControlHandle,
        session: Option<&Session>,
        recorder: Option<Recorder>,
    ) -> Result<Request, Error> {
        let (prepared, context) =
            (&prompt.prepared, self.context(&control, &prompt.messages, recorder));
        let constraint = prepared.constraint();
        if self.ignore_eos && constraint.is_some() {
            return Err(Error::IgnoredEos);
        }
        let Started { controllers, search, gate } = self.guests.start(&context)?;
        let own_stops = if self.ignore_eos { &[] } else { prepared.stop_tokens() };
        let mut request = Request {
            prompt: prepared.prompt().to_vec(),
            control,
            max_tokens: self.max_tokens.map(|limit| limit.min(MAX_REPLY_TOKENS)),
            overflow: Some(self.overflow),
            pinned: prompt.pinned,
            recalled: prompt.recalled,
            evicted: prompt.whole.len().saturating_sub(prepared.prompt().len()),
            deadline: self.deadline,
            sampling: self.sampling.clone(),
            prediction: self.prediction.clone(),
            stop_tokens: [own_stops, &self.stop_tokens].concat(),
            top_logprobs: self.top_logprobs,
            score_prompt: self.score_prompt,
            // No owner's name holds a line break, so no salt can spell another's scope.
            cache_scope: format!("{}\n{}", self.owner, self.cache_salt),
            lora: self.lora.clone(),
            controllers,
            search,
            gate,
            constraint,
            parser: Some(prepared.output_parser(self.ignore_eos)),
            recall_at: prepared.recall_at(),
            memory: None,
        };
        if let Some(session) = session {
            session.attach(
                &mut request,
                &prompt.cut,
                &self.owner,
                self.recall_budget(prepared.prompt().len()),
            )?;
        }
        Ok(request)
    }
}
