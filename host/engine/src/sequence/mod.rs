//! One request in the engine: its life from the queue to its last event.

mod step;

use std::mem::take;
use std::sync::mpsc::Sender;
use std::time::Instant;

use self::step::Chunk;
pub(crate) use self::step::Plan;
use crate::cache::KvCache;
use crate::context::{Bounds, Context};
use crate::handle::{Client, Mail};
use crate::inflow::Inflow;
use crate::reply::Reply;
use crate::steering::SteeringLog;
use crate::virtual_kv::VirtualKv;
use crate::{Error, Event, Finish, Outcome, Request, Scored, Turn};

/// How a sequence gave up its pages.
#[derive(PartialEq)]
pub(crate) enum Preempted {
    Spilled,
    ToRecompute,
}

pub(crate) struct Sequence {
    pub client: Client,
    pub slot: usize,
    /// Set once, when the sequence is over.
    pub end: Option<Result<Finish, Error>>,
    /// Set when it is first admitted.
    pub cached_tokens: Option<usize>,
    pub prompt_length: usize,
    turn: Turn,
    context: Context,
    inflow: Inflow,
    /// The prompt's scores, while they are being gathered.
    scores: Option<Vec<Scored>>,
    steering: SteeringLog,
    reply: Reply,
    /// The coming step's number; none until a token has been drawn.
    step: Option<u32>,
    chunk: Option<Chunk>,
}

impl Sequence {
    pub fn new(mut request: Request, client: Client, bounds: Bounds, engine: Sender<Mail>) -> Self {
        let (turn, tokens) = (request.turn.clone(), take(&mut request.prompt));
        let (hooks, prompt_length) = (turn.hooks(), tokens.len());
        let adapter = turn.workspace().and_then(|workspace| workspace.adapter.as_ref());
        let can_append = hooks.kv_append && turn.device().info().spec.has_virtual_kv();
        let nvirt =
            adapter.filter(|_| can_append).map_or(0, |adapter| adapter.nvirt.min(hooks.nvirt));
        let virtual_kv = VirtualKv::new(hooks.max_entries, nvirt);
        let mut context =
            Context::new(bounds, tokens, &request.cache_scope, request.recall_at, virtual_kv);
        let mut inflow = Inflow::new(request.memory.take(), engine);
        turn.state().latent.evicted = request.evicted;
        // A prompt that is scored has to be run whole, sliding as it goes.
        if !request.score_prompt {
            inflow.report_evicted(&turn, context.trim_prompt());
        }
        let limit = request.max_tokens.unwrap_or(bounds.context).min(context.room(prompt_length));
        let mut sequence = Self {
            client,
            slot: 0,
            end: None,
            cached_tokens: None,
            prompt_length,
            turn,
            context,
            inflow,
            scores: request.score_prompt.then(Vec::new),
            steering: SteeringLog::default(),
            reply: Reply::new(request, limit),
            step: None,
            chunk: None,
        };
        sequence.follow_steering(true);
        if sequence.scores.is_none() {
            sequence.end = sequence.reply.ending().map(Ok);
        }
        sequence.poll();
        sequence
    }

    pub fn len(&self) -> usize {
        self.context.tokens.len()
    }

    pub fn written(&self) -> usize {
        self.context.written
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.reply.request.deadline
    }

    /// Notes that the device clamped a value of the step that just ran. That KV stays out of the
    /// prefix cache, where another request would take it with no warning.
    pub fn mark_clamped(&mut self) {
        self.turn.state().losses.clamped_steps += 1;
        self.context.touch(self.context.written);
    }

    pub fn evicted(&self) -> usize {
        self.turn.state().latent.evicted
    }

    /// Tokens to run before the next one can be drawn.
    pub fn pending(&self) -> usize {
        self.len() - self.context.written + self.inflow.queued_tokens()
    }

    /// About how many of them one step could take, if it may have `outputs` outputs.
    pub fn appetite(&self, outputs: usize) -> usize {
        match self.inflow.texts.front() {
            Some(text) if self.context.written == self.text_place() => text.tokens.len(),
            _ if self.scores.is_some() => self.pending().min(outputs),
            _ => self.pending(),
        }
    }

    /// Whether it waits for a search.
    pub fn is_parked(&self) -> bool {
        self.inflow.is_parked()
    }

    /// Collects what guests and memory have sent.
    pub fn poll(&mut self) {
        // Text before generation takes positions, of which real tokens keep at least half.
        let room = self.turn.hooks().max_entries.min(self.context.bounds.context / 2);
        let room = if self.step.is_none() {
            room.min(self.context.room(self.prompt_length).saturating_sub(1))
        } else {
            room
        };
        if self.end.is_none() {
            self.end = self.inflow.poll(&self.turn, room).err().map(Err);
        }
    }

    /// What a controller sets holds from the pass of the newest token on.
    fn follow_steering(&mut self, always: bool) {
        let mut state = self.turn.state();
        if take(&mut state.steering_changed) || always {
            self.steering.set(self.context.tokens.len() - 1, &state.steering);
        }
    }

    /// The first place that a rewind can run again.
    fn rewindable(&self) -> usize {
        self.len() - self.reply.held() - 1
    }

    /// The places that are written, and that no rewind can run again.
    fn settled(&self) -> usize {
        self.context.written.min(self.rewindable())
    }

    /// How many places from the start hold only what the plain model would write.
    fn untouched(&self) -> usize {
        self.steering.untouched().min(self.context.untouched())
    }

    /// Where queued text is encoded.
    fn text_place(&self) -> usize {
        if self.step.is_none() { self.context.recall_at } else { self.len() - 1 }
    }

    /// Takes the pages to start or resume with; false if they do not fit.
    pub fn claim_pages(&mut self, cache: &mut KvCache, spare: usize) -> bool {
        let unscored = self.scores.as_ref().map_or(usize::MAX, Vec::len);
        let before_text = if self.inflow.texts.is_empty() { usize::MAX } else { self.text_place() };
        let reusable = self.rewindable().min(self.untouched()).min(unscored).min(before_text);
        self.context.claim_pages(cache, reusable, spare).unwrap_or_else(|error| {
            self.end = Some(Err(error));
            true
        })
    }

    /// Gives up every page in a way that loses nothing, if there is one.
    pub fn preempt(&mut self, cache: &mut KvCache) -> Option<Preempted> {
        let can_recompute = self.steering.can_replay() && self.context.untouched() == usize::MAX;
        // A prompt is cheap to run again, since the prefix cache may still hold it.
        if !(can_recompute && self.step.is_none()) && self.context.swap_out(cache) {
            return Some(Preempted::Spilled);
        }
        can_recompute.then(|| {
            self.context.release(cache);
            Preempted::ToRecompute
        })
    }

    /// Gives up some virtual KV, as the last resort before failing; false if there is none.
    pub fn squeeze(&mut self, cache: &mut KvCache) -> bool {
        // A text that is waiting is what the pages are wanted for, and may not fit whatever else goes.
        self.context.abandon_text(cache);
        let Some(text) = self.inflow.texts.pop_front() else {
            return self.context.virtual_kv.squeeze(cache);
        };
        self.turn.state().losses.unread_tokens += text.tokens.len();
        true
    }

    /// Only for a sequence that is running, and so has its pages on the device.
    pub fn release_pages(&mut self, cache: &mut KvCache) {
        self.context.release(cache);
    }

    /// Tells the controller and the client how the sequence ended.
    pub fn close(mut self) {
        let Some(end) = self.end.take() else { return };
        let event = match end.and_then(|finish| Ok((self.reply.finish(&finish)?, finish))) {
            Ok((malformed, finish)) => {
                self.reply.release(&self.client, true);
                let mut state = self.turn.state();
                state.losses.displaced_text = self.context.virtual_kv.displaced_text;
                let max_write_ratio = self.turn.device().info().options.max_write_ratio;
                Event::Finished(Box::new(Outcome {
                    finish,
                    malformed,
                    warnings: state.losses.warnings(max_write_ratio),
                    cached_tokens: self.cached_tokens.unwrap_or(0),
                    trace: take(&mut state.trace),
                    evicted_tokens: state.latent.evicted,
                    proposals: take(&mut state.latent.proposals),
                    snapshot: take(&mut state.latent.carried.slots),
                }))
            }
            Err(error) => Event::Failed(error),
        };
        self.client.send(event);
    }
}
