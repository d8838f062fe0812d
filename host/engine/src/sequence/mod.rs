//! One branch of a reply: its tokens, its pages and its guests.
//!
//! What takes the cache runs on the engine's thread. `tick` and most of `fork` do not, and so can run
//! on a worker.

mod fork;
mod lookahead;
mod outbox;
mod output;
mod step;
mod tick;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use ws_core::reply::{OutputParser, Parsed};
use ws_core::{Lora, Token};

use self::lookahead::Lookahead;
use self::outbox::Outbox;
pub(crate) use self::output::{Draw, StepOutputs};
use self::step::Chunk;
pub(crate) use self::step::{Offsets, Plan};
use crate::cache::KvCache;
use crate::channel::EngineCommand;
use crate::guests::Guests;
use crate::recall_queue::{QueuedText, RecallQueue};
use crate::sampler::Sampler;
use crate::sequence_kv::{ContextLimits, SequenceKv};
use crate::steering::SteeringLog;
use crate::taps::SequenceTaps;
use crate::virtual_kv::VirtualKv;
use crate::{ControlHandle, EngineOptions, Error, Finish, Request, Search, TokenLogprob};

/// How a sequence gave up its pages.
#[derive(PartialEq)]
pub(crate) enum Preempted {
    Spilled,
    ToRecompute,
}

pub(crate) struct Sequence {
    /// Its id among the reply's branches.
    pub id: u32,
    /// Set once, when the sequence is over.
    pub end: Option<Result<Finish, Error>>,
    /// Set when it is first admitted.
    pub cached_tokens: Option<usize>,
    /// Its tokens, and their pages.
    pub kv: SequenceKv,
    /// The token that the last step sampled, until the guests have handled it.
    pub draw: Option<Draw>,
    /// The tokens that can no longer be rewound, until they are sent.
    pub outbox: Outbox,
    /// Whether a required guest ended it.
    pub is_stopped_by_guard: bool,
    /// Whether other choices wait to share its prompt.
    pub has_followers: bool,
    control: ControlHandle,
    guests: Guests,
    lora: Option<Arc<Lora>>,
    sampler: Sampler,
    steering: SteeringLog,
    taps: SequenceTaps,
    /// Set if the prompt is only read, and by fewer layers than all.
    depth: Option<usize>,
    recall_queue: RecallQueue,
    parser: Option<Box<dyn OutputParser>>,
    max_tokens: usize,
    stop_tokens: Arc<[Token]>,
    top_logprobs: usize,
    /// The prompt's logprobs, while they are being gathered.
    prompt_logprobs: Option<Vec<TokenLogprob>>,
    /// The events of the newest tokens, which a controller can still rewind.
    unsent: VecDeque<(TokenLogprob, Parsed)>,
    /// How many of those the controllers keep from the client between steps.
    withheld: usize,
    /// How a guest ends the turn, and its member of the chain, until any question is reviewed.
    ending: Option<(usize, Finish)>,
    /// The sum of the reply's logprobs.
    logprob: f64,
    /// The step that it has gone back to, until its virtual KV follows.
    rewound_to: Option<u32>,
    /// A digest of all that the model reads before the reply, once another choice has asked.
    opening: Option<[u8; 32]>,
    has_sampled: bool,
    /// Its part in the step that is planned or under way: a chunk of its own tokens and any guesses,
    /// or a deferred token.
    chunks: Vec<Chunk>,
    lookahead: Lookahead,
    /// Whether the drawn token waits for its pass to be planned before the guests get it.
    is_deferred: bool,
}

impl Sequence {
    /// A request's first branch, and the search that may make more.
    pub fn new(
        mut request: Request,
        options: &EngineOptions,
        engine: Sender<EngineCommand>,
    ) -> (Self, Option<Search>) {
        let lookahead = Lookahead::new(&mut request, options);
        let sampler = Sampler::new(&mut request);
        let cache_scope = format!("{}\n{}", request.lora_id(), request.cache_scope);
        let Request { prompt, recall_at, control, gate, controllers, .. } = request;
        let hooks = control.hooks();
        let adapter = control.workspace().and_then(|workspace| workspace.adapter.as_ref());
        let can_append = hooks.kv_append && control.info().spec.has_virtual_kv();
        let nvirt =
            adapter.filter(|_| can_append).map_or(0, |adapter| adapter.nvirt.min(hooks.nvirt));
        let virtual_kv = VirtualKv::new(hooks.max_entries, nvirt);
        let limits = ContextLimits::new(control.info(), options, request.overflow, request.pinned);
        let limits = limits.widened(request.recalled);
        let mut kv = SequenceKv::new(limits, prompt, &cache_scope, recall_at, virtual_kv);
        let mut recall_queue = RecallQueue::new(request.memory, engine);
        control.state().started = true;
        control.state().workspace.evicted = request.evicted;
        // A prompt that is scored has to be run whole, shifting the context as it goes.
        if !request.score_prompt {
            recall_queue.report_evicted(&control, kv.trim_prompt());
        }
        let only_reads = request.max_tokens == Some(0) && !request.score_prompt;
        let deepest = control.state().readouts.iter().map(|it| it.point.layer + 1).max();
        let depth = deepest.filter(|&depth| only_reads && depth < control.layers() as usize);
        let mut sequence = Self {
            id: 0,
            end: None,
            cached_tokens: None,
            max_tokens: request.max_tokens.unwrap_or(limits.context).min(kv.room()),
            kv,
            draw: None,
            outbox: Outbox::default(),
            is_stopped_by_guard: false,
            has_followers: false,
            guests: Guests { gate, controllers },
            lora: request.lora,
            sampler,
            control,
            steering: SteeringLog::default(),
            taps: SequenceTaps::new(),
            depth,
            recall_queue,
            parser: request.parser,
            stop_tokens: request.stop_tokens.into(),
            top_logprobs: request.top_logprobs,
            prompt_logprobs: request.score_prompt.then(Vec::new),
            unsent: VecDeque::new(),
            withheld: 0,
            ending: None,
            logprob: 0.0,
            rewound_to: None,
            opening: None,
            has_sampled: false,
            chunks: Vec::new(),
            lookahead,
            is_deferred: false,
        };
        sequence.apply(sequence.control.take_commands());
        let spares_prompt = sequence.steering.is_active() || sequence.taps.spares_prompt();
        let mut state = sequence.control.state();
        let reads_prompt = request.score_prompt || state.readouts.iter().any(|it| it.member == 0);
        state.warnings.unsteered_prompt =
            reads_prompt && spares_prompt && !state.chain.has_required();
        drop(state);
        sequence.poll();
        (sequence, request.search)
    }

    /// The coming step's number; none until a token has been sampled.
    fn step(&self) -> Option<u32> {
        self.has_sampled.then(|| self.kv.tokens.num_generated() as u32)
    }

    /// Whether it has not ended, and its guests must run before it can go on. If one ended the turn
    /// in `start`, prompt logprobs come first.
    pub fn wants_guests(&self) -> bool {
        (self.draw.is_some() && !self.is_deferred)
            || (self.ending.is_some() && self.prompt_logprobs.is_none())
    }

    /// Whether it could take part in a step, given pages.
    pub fn is_runnable(&self) -> bool {
        self.end.is_none() && !self.wants_guests() && !self.is_awaiting_recall()
    }

    /// Whether handling a token takes only microseconds. A deferred one includes the next mask.
    pub fn has_trivial_guests(&self) -> bool {
        self.guests.are_trivial() && (self.chunks.is_empty() || self.sampler.constraint.is_none())
    }

    pub fn len(&self) -> usize {
        self.kv.tokens.len()
    }

    /// Notes that the device clamped a value of the step that just ran. That KV stays out of the
    /// prefix cache, where another request would take it with no warning.
    fn mark_clamped(&mut self) {
        self.control.state().warnings.clamped_steps += 1;
        self.kv.mark_uncacheable(self.kv.num_computed_tokens);
    }

    pub fn evicted(&self) -> usize {
        self.control.state().workspace.evicted
    }

    /// Tokens to run before the next one can be sampled.
    pub fn num_pending_tokens(&self) -> usize {
        let length = self.len() + usize::from(self.is_deferred);
        length - self.kv.num_computed_tokens + self.recall_queue.queued_tokens()
    }

    /// About how many pending tokens one step could run, if it may have `outputs` outputs.
    pub fn num_new_tokens(&self, outputs: usize) -> usize {
        match self.recall_queue.texts.front() {
            Some(text) if self.kv.num_computed_tokens == self.text_index() => text.tokens.len(),
            _ if self.prompt_logprobs.is_some() => self.num_pending_tokens().min(outputs),
            _ => self.num_pending_tokens(),
        }
    }

    /// Whether it waits for a search.
    pub fn is_awaiting_recall(&self) -> bool {
        self.recall_queue.is_awaiting_recall()
    }

    /// Collects what guests and memory have sent.
    pub fn poll(&mut self) {
        if self.end.is_some() || self.wants_guests() {
            return;
        }
        // Text before generation takes positions, of which real tokens keep at least half.
        let room = self.control.hooks().max_entries.min(self.kv.limits.context / 2);
        let room = match self.step() {
            None => room.min(self.kv.room().saturating_sub(1)),
            Some(_) if self.takes_virtual_text() => room,
            Some(_) => 0,
        };
        self.end = self.recall_queue.poll(&self.control, room).err().map(Err);
        if self.cached_tokens.is_none() {
            self.inline_texts();
        }
    }

    /// Whether text may reach the model as virtual KV, where no guest reads it.
    fn takes_virtual_text(&self) -> bool {
        self.control.info().spec.has_virtual_kv() && !self.control.state().is_prompt_guarded()
    }

    /// Window and recurrent layers cannot see virtual KV. So on a model that has any, text from
    /// before generation joins the prompt's tokens, unless it is meant for some layers or steps only.
    fn inline_texts(&mut self) {
        let (spec, hooks) = (&self.control.info().spec, self.control.hooks());
        let is_virtual = self.takes_virtual_text();
        let is_for_all = |text: &QueuedText| {
            hooks.recall_layers == u128::MAX && text.ttl_steps == hooks.ttl_steps
        };
        let joins =
            |text: &QueuedText| !is_virtual || (!spec.is_all_virtual_kv() && is_for_all(text));
        let (joining, others): (VecDeque<_>, _) =
            self.recall_queue.texts.drain(..).partition(joins);
        self.recall_queue.texts = others;
        for text in joining {
            self.kv.insert_text(&text.tokens);
            self.steering.follow_insertion(text.tokens.len());
            self.max_tokens = self.max_tokens.min(self.kv.room());
        }
    }

    /// Where the next turn's prompt will part from this one: it will lack what this one recalled.
    fn branch_point(&self) -> Option<usize> {
        let inserted = self.kv.tokens.inserted();
        let has_memory = self.recall_queue.has_memory().then_some(self.kv.recall_at);
        if inserted.is_empty() { has_memory } else { Some(inserted.start) }
    }

    /// The first cache index that a rewind can recompute.
    fn first_rewindable(&self) -> usize {
        self.len() - self.unsent.len() - 1
    }

    /// How many tokens are computed, and safe from any rewind.
    fn num_committed_tokens(&self) -> usize {
        self.kv.num_computed_tokens.min(self.first_rewindable())
    }

    /// How many tokens from the start have the plain model's KV, and so may be in the prefix cache.
    fn cacheable_len(&self) -> usize {
        let unedited =
            if self.depth.is_some() { 0 } else { self.taps.unedited_len(&self.kv.tokens) };
        self.steering.cacheable_len().min(self.kv.cacheable_len()).min(unedited)
    }

    /// The cache index at which queued text is encoded.
    fn text_index(&self) -> usize {
        if self.step().is_none() { self.kv.recall_at } else { self.len() - 1 }
    }

    /// Takes the pages to start or resume with; false if they do not fit.
    pub fn allocate_pages(&mut self, cache: &mut KvCache, watermark: usize) -> bool {
        let unscored = self.prompt_logprobs.as_ref().map_or(usize::MAX, Vec::len);
        let before_text =
            if self.recall_queue.texts.is_empty() { usize::MAX } else { self.text_index() };
        let unread = self.taps.read_len(&self.control.state().readouts, &self.kv.tokens);
        let limits = [self.cacheable_len(), unscored, before_text, unread];
        let reusable = limits.into_iter().fold(self.first_rewindable(), usize::min);
        self.kv.allocate_pages(cache, reusable, watermark).unwrap_or_else(|error| {
            self.end = Some(Err(error));
            true
        })
    }

    /// Gives up every page in a way that loses nothing, if there is one.
    pub fn preempt(&mut self, cache: &mut KvCache) -> Option<Preempted> {
        let can_replay = self.steering.can_replay() && !self.taps.have_changed;
        let can_recompute = can_replay && self.kv.cacheable_len() == usize::MAX;
        // A prompt is cheap to run again, since the prefix cache may still hold it.
        if !(can_recompute && self.step().is_none()) && self.kv.swap_out(cache) {
            return Some(Preempted::Spilled);
        }
        can_recompute.then(|| {
            self.kv.release(cache);
            Preempted::ToRecompute
        })
    }

    /// Gives up some virtual KV, as the last resort before failing; false if there is none.
    pub fn shrink_virtual_kv(&mut self, cache: &mut KvCache) -> bool {
        // Drop queued recall text first. It needs the pages and may never fit.
        self.kv.abandon_recall_prefill(cache);
        let Some(text) = self.recall_queue.texts.pop_front() else {
            return self.kv.virtual_kv.shrink(cache);
        };
        self.control.state().warnings.unread_tokens += text.tokens.len();
        true
    }
}
