//! Passes that run before their token has joined the reply.
//!
//! A *guess* is a drafted or forced token, whose pass shares a step with the tokens before it. A
//! *deferred* token was sampled, and its pass runs while the guests handle it. Either pass is used
//! only if it is the one that would have run anyway, so guests and clients can tell only by the time.

use std::collections::VecDeque;

use ws_core::{CacheKind, PAGE_TOKENS, Token};

use super::Sequence;
use super::output::Sampled;
use super::step::Chunk;
use crate::cache::KvCache;
use crate::draft::{Drafter, Rate, StepCost, StepLoad};
use crate::workspace_step::uses_adapter;
use crate::{EngineOptions, Error, Request};

/// A deferred pass that must be redone loses a whole step, and one that stands saves a few percent.
const STEADY_ENOUGH: f32 = 0.98;

pub(super) struct Lookahead {
    can_guess: bool,
    can_defer: bool,
    pub drafter: Option<Drafter>,
    /// Empty if there is no drafter.
    pub prediction: Vec<Token>,
    /// How often a tick has left the next pass as it was, and how often the rules for sampling.
    pub same_pass: Rate,
    pub same_rules: Rate,
    /// What the last step sampled after each guess.
    pub sampled: VecDeque<Sampled>,
    /// Whether the sequence may hold pages past its tokens.
    pub has_spare_pages: bool,
}

impl Lookahead {
    pub fn none() -> Self {
        Self {
            can_guess: false,
            can_defer: false,
            drafter: None,
            prediction: Vec::new(),
            same_pass: Rate::new(1.0),
            same_rules: Rate::new(1.0),
            sampled: VecDeque::new(),
            has_spare_pages: false,
        }
    }

    pub fn new(request: &mut Request, options: &EngineOptions) -> Self {
        let (control, info) = (&request.control, request.control.info());
        // A searcher sees each token before it is taken, and a recurrent state cannot be truncated.
        if request.search.is_some() || info.spec.layers.contains(&CacheKind::State) {
            return Self::none();
        }
        // The slots after a guess are computed on the host, which rounds otherwise than a GPU.
        let needs_own_slots = info.gpu.is_some() && info.options.deterministic;
        // An adapter writes to a pass from the slots that the pass before it left.
        let can_guess = !(uses_adapter(control) || (needs_own_slots && control.hooks().probes));
        let drafts = options.drafts && can_guess && request.max_tokens != Some(0);
        let prediction = if drafts { std::mem::take(&mut request.prediction) } else { Vec::new() };
        Self {
            can_guess,
            can_defer: options.overlap,
            drafter: drafts.then(|| Drafter::new(&prediction, &request.prompt)),
            prediction,
            ..Self::none()
        }
    }
}

impl Sequence {
    /// Up to `most` tokens that may follow the reply, each with the chance that its pass is used if
    /// the one before is.
    fn guesses(&self, most: usize) -> Vec<(Token, f32)> {
        let Lookahead { can_guess, drafter, same_pass, same_rules, .. } = &self.lookahead;
        let left = self.max_tokens.saturating_sub(self.kv.tokens.num_generated() + 1);
        let most = most.min(left).min(self.kv.limit().saturating_sub(self.len()));
        if !can_guess || most == 0 {
            return Vec::new();
        }
        let (pass, rules) = (same_pass.get(), same_rules.get());
        let goes_on = |(token, _): &(Token, f32)| !self.stop_tokens.contains(token);
        let forced = self.sampler.forced_tokens(&self.control, most + 1);
        if let Some(last) = forced.len().checked_sub(1) {
            let chance = |index| if index < last { pass } else { pass * rules };
            let rated = forced.iter().enumerate().map(|(index, &token)| (token, chance(index)));
            return rated.take(most).take_while(goes_on).collect();
        }
        let drafted = drafter.iter().flat_map(Drafter::guesses).take(most).take_while(goes_on);
        drafted.map(|(token, chance)| (token, chance * pass * rules)).collect()
    }

    fn guess_chunk(&mut self, cache: &mut KvCache, index: usize, token: Token) -> Option<Chunk> {
        let chunk = Chunk { range: index..index + 1, guess: Some(token), ..Chunk::default() };
        self.sampling(cache, chunk)
    }

    /// Adds the guesses that are worth their rows after a chunk that samples, and returns how many.
    /// They take new pages only if that leaves `watermark`.
    pub fn plan_guesses(
        &mut self,
        cache: &mut KvCache,
        cost: &StepCost,
        load: &mut StepLoad,
        watermark: usize,
    ) -> usize {
        let [Chunk { slot, samples: true, guess: None, .. }] = self.chunks[..] else { return 0 };
        let length = self.len();
        let most = match cache.has_spare(watermark + load.room.div_ceil(PAGE_TOKENS)) {
            true => load.room,
            false => load.room.min(length.next_multiple_of(PAGE_TOKENS) - length),
        };
        let guesses = if self.ending.is_none() { self.guesses(most) } else { Vec::new() };
        let count = cost.admit(load, length, guesses.iter().map(|guess| guess.1));
        if count == 0 {
            return 0;
        }
        self.lookahead.has_spare_pages = true;
        let end = cache.extend(&mut self.kv.table, length + count);
        for (index, (token, _)) in (length..end).zip(guesses) {
            let Some(chunk) = self.guess_chunk(cache, index, token) else { break };
            self.add_chunk(Chunk { slot, ..chunk });
        }
        self.chunks.len() - 1
    }

    /// Holds the guests back until the drawn token's pass has begun, if that is likely to pay. With
    /// guesses to make it does not, since those must follow what the guests do.
    pub fn defer(&mut self, cost: &StepCost, mut load: StepLoad) {
        let Lookahead { can_defer, drafter, same_pass, sampled, .. } = &self.lookahead;
        let Some(draw) = self.draw.as_ref().filter(|_| *can_defer && self.has_sampled) else {
            return;
        };
        let token = draw.output.token;
        let suits = sampled.is_empty()
            && !draw.ends_with(token)
            && self.len() < self.kv.limit()
            && same_pass.get() >= STEADY_ENOUGH
            && !self.guests.read_device()
            && !drafter.as_ref().is_some_and(Drafter::trusts_guest);
        if !suits {
            return;
        }
        let will_guess = match &self.guesses(load.room + 1)[..] {
            [first, later @ ..] if first.0 == token => {
                cost.admit(&mut load, self.len(), later.iter().map(|guess| guess.1)) > 0
            }
            _ => false,
        };
        // The pass overwrites the logits. A failure to read them comes again when the token is taken.
        if !will_guess
            && let Ok(scored) = self.with_top(draw.output, |count| draw.top(count))
            && let Some(draw) = &mut self.draw
        {
            (draw.reader, draw.alternatives, self.is_deferred) = (None, scored.top, true);
        }
    }

    /// The drawn token's pass; none if there is no page for it.
    pub(super) fn deferred_chunk(&mut self, cache: &mut KvCache) -> Result<Option<Chunk>, Error> {
        let (index, drawn) = (self.len(), self.draw.as_ref().map(|draw| draw.output.token));
        let fits = self.kv.unshare(cache)? && cache.extend(&mut self.kv.table, index + 1) > index;
        Ok(drawn.filter(|_| fits).and_then(|token| self.guess_chunk(cache, index, token)))
    }

    /// Drops the passes that ran ahead. Their KV is overwritten by those that replace them.
    pub fn drop_lookahead(&mut self) {
        self.lookahead.sampled.clear();
        if self.chunks.drain(..).len() > 0 {
            self.rewound_to.get_or_insert(self.kv.tokens.num_generated() as u32);
        }
    }

    /// After a tick, draws what was sampled behind the newest token, if that token was guessed and
    /// the rules are as foreseen. True if so.
    pub fn draw_verified(&mut self) -> Result<bool, Error> {
        if !self.chunks.is_empty() {
            // The step that is under way will need these, and this thread has the time.
            self.sampler.next(&self.control)?;
        }
        let Some(mut next) = self.lookahead.sampled.pop_front() else { return Ok(false) };
        if next.chunk.guess != self.kv.tokens.last().copied()
            || next.chunk.rules.as_ref() != Some(self.sampler.next(&self.control)?)
        {
            self.lookahead.sampled.clear();
            return Ok(false);
        }
        if let Some(workspace) = self.control.workspace().filter(|_| self.control.hooks().probes) {
            let before = &self.control.state().workspace.carried.slots;
            next.workspace.slots = workspace.next_slots(before, &next.workspace.probes).into();
        }
        self.draw_from(next).map(|()| true)
    }
}
