//! Sequences that share a past: the branches of a search, and the choices for one prompt.

use std::mem::swap;

use sha2::{Digest, Sha256};
use ws_core::policy::Tick;
use ws_core::reply::Place;
use ws_core::{Output, Token};

use super::Sequence;
use super::lookahead::Lookahead;
use crate::cache::KvCache;
use crate::control::{StepKind, StepView};
use crate::search::Node;
use crate::{Branch, BranchEnd, ControlHandle, Error, Finish};

impl Sequence {
    /// Lends the sequence to the searcher that has this handle, until [`Self::end_exploring`].
    pub fn begin_exploring(&mut self, searcher: &ControlHandle) -> (Branch, Node) {
        let (step, next) = (self.kv.tokens.num_generated() as u32, self.place().next);
        let mut view = self.draw.as_ref().map(|draw| StepView {
            kind: StepKind::Draw,
            step,
            output: draw.reader.clone(),
            unsent: 0,
            place: Place { token: next, next },
            finished_calls: Vec::new(),
        });
        self.control.exchange(&mut self.kv.tokens, &mut view);
        let next = match (self.draw.as_ref().map(|draw| draw.output), &self.end) {
            (Some(Output { token, logprob, entropy }), _) => {
                Ok(Tick { step, token, logprob, entropy })
            }
            (None, Some(Ok(Finish::Stop))) => Err(BranchEnd::Stop),
            (None, Some(Ok(Finish::Length))) => Err(BranchEnd::Length),
            (None, _) => Err(BranchEnd::Halt),
        };
        let node = Node {
            control: searcher.on(&self.control),
            source: self.id,
            draw: self.draw.clone(),
            has_ended: next.is_err(),
            offered: Vec::new(),
        };
        (Branch { id: self.id, length: step, logprob: self.logprob as f32, next }, node)
    }

    pub fn end_exploring(&mut self) {
        self.control.exchange(&mut self.kv.tokens, &mut None);
    }

    /// A copy of a sequence that has just drawn a token, with copies of its guests.
    pub fn fork(&self) -> Result<Self, Error> {
        let control = self.control.fork();
        Ok(Self {
            end: None,
            kv: self.kv.fork(),
            draw: None,
            outbox: self.outbox.clone(),
            guests: self.guests.fork(&control)?,
            control,
            lora: self.lora.clone(),
            sampler: self.sampler.fork(),
            steering: self.steering.clone(),
            taps: self.taps.clone(),
            recall_queue: self.recall_queue.fork(),
            parser: self.parser.as_ref().map(|parser| parser.fork()),
            stop_tokens: self.stop_tokens.clone(),
            prompt_logprobs: None,
            unsent: self.unsent.clone(),
            ending: None,
            chunks: Vec::new(),
            lookahead: Lookahead::none(),
            ..*self
        })
    }

    /// Carries on as a new branch that the searcher made from this sequence or from its original.
    pub fn become_branch(&mut self, id: u32, node: Node) {
        node.control.exchange(&mut Default::default(), &mut None);
        swap(&mut *self.control.state(), &mut *node.control.state());
        (self.id, self.draw) = (id, node.draw);
        self.sampler.reseed(self.control.seed(), id);
        if self.draw.is_none() {
            self.control.state().workspace.repeat_step();
            self.repeat_step();
            self.apply(self.control.take_commands());
        }
    }

    pub fn mean_logprob(&self) -> f64 {
        self.logprob / self.kv.tokens.num_generated().max(1) as f64
    }

    /// Notes that the host has pruned another branch.
    pub fn mark_narrowed(&self) {
        self.control.state().warnings.pruned_branches += 1;
    }

    /// Fixes what [`Self::can_lead`] compares. It must be about to be admitted for the first time.
    pub fn seal_opening(&mut self) {
        let add = |hasher: &mut Sha256, tokens: &[Token], ttl_steps: u32| {
            hasher.update([tokens.len() as u32, ttl_steps].map(u32::to_le_bytes).as_flattened());
            tokens.iter().for_each(|token| hasher.update(token.to_le_bytes()));
        };
        self.opening.get_or_insert_with(|| {
            let mut hasher = Sha256::new();
            add(&mut hasher, &self.kv.tokens, 0);
            let texts = self.recall_queue.texts.iter();
            texts.for_each(|text| add(&mut hasher, &text.tokens, text.ttl_steps));
            hasher.finalize().into()
        });
    }

    /// Whether this running choice will have the KV that another one for its prompt needs.
    pub fn can_lead(&self, follower: &Self) -> bool {
        let is_prefilling = self.is_runnable() && self.step().is_none() && self.id == 0;
        let never_shifts = self.kv.num_shifted_tokens == 0 && self.len() <= self.kv.limit();
        let is_plain = |choice: &Self| {
            let tokens = &choice.kv.tokens;
            let unread = choice.taps.read_len(&choice.control.state().readouts, tokens);
            let unedited =
                unread.min(choice.taps.unedited_len(tokens)).saturating_add(tokens.num_evicted());
            choice.depth.is_none() && unedited >= tokens.real_prompt_length() - 1
        };
        is_prefilling
            && never_shifts
            && self.opening == follower.opening
            && is_plain(self)
            && is_plain(follower)
    }

    /// Starts from a leader's pages, once that has only the prompt's last token left to run.
    pub fn follow(&mut self, leader: &Self, cache: &mut KvCache) {
        self.kv = leader.kv.fork();
        self.kv.hold(cache);
        self.recall_queue.texts.clear();
        self.max_tokens = self.max_tokens.min(self.kv.room());
        let lost = leader.control.state().warnings.clone();
        let warnings = &mut self.control.state().warnings;
        (warnings.clamped_steps, warnings.unread_tokens) = (lost.clamped_steps, lost.unread_tokens);
    }
}
