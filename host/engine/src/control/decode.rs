//! The imports that give a guest power over the text.

use ws_core::Token;
use ws_core::policy::Fault;

use super::{ControlHandle, ControlState, StepKind, check_magnitude, fault};
use crate::Finish;

impl ControlHandle {
    /// Replaces the controller's logit offsets. Those of a repeated token add up.
    pub fn bias(&self, offsets: Vec<(Token, f32)>) -> Result<(), Fault> {
        for &(token, offset) in &offsets {
            self.check_token("bias", token)?;
            check_magnitude("bias", offset)?;
        }
        let chain = &mut self.act("bias").chain;
        let member = &mut chain.members[self.member];
        member.settings.bias = offsets.into();
        chain.stale.bias = true;
        chain.stale.masks |= member.is_required;
        Ok(())
    }

    /// Replaces the controller's mask. Words missing at the end allow nothing.
    pub fn allow(&self, mut mask: Option<Vec<u32>>) -> Result<(), Fault> {
        if let Some(mask) = &mut mask {
            let spec = &self.info.spec;
            let (words, found) = (spec.mask_words(), mask.len());
            if found > words {
                return fault(format!("allow: expected at most {words} words, found {found}"));
            }
            mask.resize(words, 0);
            mask[words - 1] &= u32::MAX >> (words * 32 - spec.vocab_size);
            if mask.iter().all(|&word| word == 0) {
                return fault("allow: the mask forbids every token".into());
            }
        }
        let chain = &mut self.act("allow").chain;
        chain.members[self.member].settings.mask = mask.map(Into::into);
        chain.stale.masks = true;
        Ok(())
    }

    /// Replaces the request's temperature.
    pub fn temperature(&self, value: f32) -> Result<(), Fault> {
        if !(0.0..=100.0).contains(&value) {
            return fault(format!("temperature: expected 0 to 100, found {value}"));
        }
        let chain = &mut self.act("temperature").chain;
        chain.clock += 1;
        chain.members[self.member].settings.temperature = Some((chain.clock, value));
        Ok(())
    }

    /// Queues tokens behind any that this guest has already forced.
    pub fn force(&self, tokens: Vec<Token>) -> Result<(), Fault> {
        tokens.iter().try_for_each(|&token| self.check_token("force", token))?;
        if tokens.is_empty() {
            return Ok(());
        }
        let chain = &mut self.act("force").chain;
        if chain.members[self.member].settings.forced.is_empty()
            && let Some(other) = chain.forcing()
        {
            return fault(format!("force: guest `{}` has forced tokens queued", other.name));
        }
        let forced = &mut chain.members[self.member].settings.forced;
        let (queued, limit) = (forced.len() + tokens.len(), self.options.max_forced);
        if queued > limit as usize {
            return fault(format!("force: expected at most {limit} queued tokens, found {queued}"));
        }
        forced.extend(tokens);
        chain.stale.forced = true;
        self.intervene("force", "");
        Ok(())
    }

    /// Replaces the guess at the tokens that follow, of which a step verifies as many as pays.
    pub fn draft(&self, mut tokens: Vec<Token>) -> Result<(), Fault> {
        tokens.iter().try_for_each(|&token| self.check_token("draft", token))?;
        tokens.truncate(self.options.max_forced as usize);
        self.state().chain.draft = Some(tokens);
        Ok(())
    }

    /// Keeps the newest `count` tokens from the client. The one being handled is always held, so
    /// `count + 1` can be rewound during a step.
    pub fn withhold(&self, count: u32) -> Result<(), Fault> {
        let mut state = self.act("withhold");
        let limit = self.options.max_withheld;
        if state.started {
            return fault("withhold: it can only be called in `start`".into());
        }
        if count > limit {
            return fault(format!("withhold: expected at most {limit} tokens, found {count}"));
        }
        state.chain.members[self.member].withheld = count as usize;
        Ok(())
    }

    /// A guest reaches only as far back as it would alone, whatever the others withhold.
    pub(super) fn rewindable(&self, state: &ControlState) -> u32 {
        let member = &state.chain.members[self.member];
        let reach = state.current.as_ref().map_or(0, |now| now.unsent.min(member.withheld + 1));
        let left = reach.saturating_sub(state.chain.rewind) as u32;
        left.min(self.options.max_rewound - member.rewound)
    }

    /// Undoes up to `count` tokens that the client has not seen, and returns how many.
    pub fn rewind(&self, count: u32) -> u32 {
        let undone = count.min(self.rewindable(&self.state()));
        if undone == 0 {
            return 0;
        }
        self.intervene("rewind", "");
        let state = &mut *self.act("rewind");
        state.chain.members[self.member].rewound += undone;
        // The whole question is dropped, and the reply before it has passed already.
        if state.current.as_ref().is_some_and(|now| now.kind == StepKind::Question) {
            state.chain.rewind += undone as usize;
            return undone;
        }
        state.chain.rewind(self.member, undone as usize);
        state.workspace.rewind(undone as usize);
        let kept = state.tokens.num_generated() - state.chain.rewind;
        state.taken_back.retain(|&(step, _)| step <= kept);
        if self.is_required() {
            state.taken_back.push((kept, state.tokens[state.tokens.len() - state.chain.rewind]));
        }
        undone
    }

    /// Ends the turn with a question for the user. `tokens` spell it for the required guests.
    pub fn ask(&self, question: String, tokens: Vec<Token>) {
        self.intervene("ask", "");
        let state = &mut *self.act("ask");
        state.chain.members[self.member].finish = Some(Finish::Asked(question));
        state.questions.insert(self.member, tokens);
    }

    /// Ends the turn.
    pub fn halt(&self, reason: String) {
        self.end_turn("halt", reason);
    }

    /// A required guest's reason goes to the log alone.
    pub(super) fn end_turn(&self, action: &'static str, reason: String) {
        self.intervene(action, &reason);
        let reason = self.guard.as_ref().map_or(reason, |guard| guard.halt_reason());
        self.act(action).chain.members[self.member].finish = Some(Finish::Halted(reason));
    }
}
