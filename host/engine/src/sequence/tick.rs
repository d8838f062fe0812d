//! What a sequence does with a drawn token: it parses it, ticks its guests, applies their commands,
//! and releases what can no longer be rewound.

use std::mem::take;
use std::sync::Arc;

use ws_core::Output;
use ws_core::policy::Tick;
use ws_core::reply::{FinishReason, Place};

use super::{Draw, Sequence};
use crate::control::{Commands, StepKind, StepView};
use crate::draft::count_predicted;
use crate::{Error, Finish, Outcome, Search};

/// What the guests have changed for the next step.
pub(super) struct Changes {
    pass: bool,
    /// How its token is sampled.
    rules: bool,
}

impl Sequence {
    /// Takes the drawn token if there is one, and ends the sequence if that or a guest says so.
    /// Returns how many tokens were rewound.
    pub fn run_guests(&mut self) -> Result<usize, Error> {
        if !self.wants_guests() {
            return Ok(0);
        }
        let draw = self.draw.take();
        let longest = self.len() + usize::from(draw.is_some());
        let mut finish = draw.as_ref().map(|draw| self.append(draw)).transpose()?.flatten();
        if let Some(ending) = self.ending.take() {
            self.is_stopped_by_guard = self.control.state().chain.members[ending.0].is_required;
            let (tokens, output) = (&mut self.kv.tokens, draw.and_then(|draw| draw.reader));
            finish = Some(self.guests.review(&self.control, ending, tokens, output)?);
        }
        self.commit(self.unsent.len().saturating_sub(self.withheld));
        self.end = finish.map(Ok);
        if self.end.is_some() {
            self.drop_lookahead();
        }
        Ok(longest - self.len())
    }

    pub(super) fn place(&self) -> Place {
        self.parser.as_ref().map(|parser| parser.place()).unwrap_or_default()
    }

    /// Returns how the token ends the turn, if it does.
    fn append(&mut self, draw: &Draw) -> Result<Option<Finish>, Error> {
        let Output { token, logprob, entropy } = draw.output;
        let scored = self.with_top(draw.output, |count| draw.top(count))?;
        let tick = Tick { step: self.kv.tokens.num_generated() as u32, token, logprob, entropy };
        let is_stop_token = self.stop_tokens.contains(&token);
        self.has_sampled = true;
        self.logprob += f64::from(logprob);
        self.kv.tokens.push(token);
        self.sampler.accept(token, is_stop_token)?;
        self.lookahead.drafter.iter_mut().for_each(|drafter| drafter.push(token));
        let parsed = self.parser.as_mut().map(|parser| parser.push(token)).unwrap_or_default();
        let mut finish = match is_stop_token || parsed.stopped {
            true => Some(Finish::Stop),
            false => draw.ends_with(token).then_some(Finish::Length),
        };
        let is_cut = parsed.stopped && !is_stop_token;
        let view = StepView {
            kind: StepKind::Reply,
            step: tick.step,
            output: draw.reader.clone(),
            unsent: self.unsent.len() + 1,
            place: self.place(),
            finished_calls: parsed.finished_calls.clone(),
        };
        self.unsent.push_back((scored, parsed));
        let run_guests = || self.guests.tick(&self.control, tick, draw.sampling.forced.is_some());
        self.control.lend(&mut self.kv.tokens, Some(view), run_guests)?;

        let mut commands = self.control.take_commands();
        if commands.rewind > 0 {
            self.rewind(commands.rewind)?;
            finish = None;
        } else if is_cut && self.control.state().chain.has_required() {
            // Required guests would read a question after the stop string, and the client before it.
            commands.finish.take_if(|(_, finish)| matches!(finish, Finish::Asked(_)));
        }
        let changes = self.apply(commands);
        self.lookahead.same_pass.observe(!changes.pass);
        self.lookahead.same_rules.observe(!changes.rules);
        if changes.pass {
            self.drop_lookahead();
        }
        Ok(finish)
    }

    /// Undoes the newest `count` tokens.
    fn rewind(&mut self, count: usize) -> Result<(), Error> {
        let undone = self.kv.tokens.rewind(count);
        let kept = self.kv.tokens.num_generated();
        self.repeat_step();
        self.lookahead.drafter.iter_mut().for_each(|drafter| drafter.rewind(count));
        let unsent = self.unsent.drain(self.unsent.len() - count..);
        self.logprob -= unsent.map(|(scored, _)| f64::from(scored.logprob)).sum::<f64>();
        self.parser.iter_mut().for_each(|parser| parser.rewind(count));
        let mut state = self.control.state();
        // Required guests have either taken these tokens back, or never seen them.
        match state.chain.has_required() {
            true => state.trace.forget_from(kept as u32),
            false => state.trace.mark_rewound(count),
        }
        self.sampler.rewind(&undone, kept)
    }

    /// Has the next step compute the newest token again, and sample what follows it.
    pub(super) fn repeat_step(&mut self) {
        self.kv.num_computed_tokens = self.len() - 1;
        self.rewound_to = Some(self.kv.tokens.num_generated() as u32);
    }

    /// Applies every command but a rewind. They hold from the forward pass of the newest token on.
    pub(super) fn apply(&mut self, mut commands: Commands) -> Changes {
        let rules = self.sampler.apply(&mut commands);
        self.withheld = commands.withhold;
        let steering = commands.steering.filter(|steering| *steering != self.steering.current);
        let mut pass = commands.rewind > 0 || steering.is_some();
        if pass {
            self.steering.current = steering.unwrap_or(take(&mut self.steering.current));
            self.steering.set(self.len() - 1);
        }
        if let Some(edits) = commands.edits {
            let (tokens, is_new) = (&self.kv.tokens, self.cached_tokens.is_none());
            let from = tokens.position(tokens.len() - 1).filter(|_| !is_new).unwrap_or(0);
            pass |= self.taps.set_edits(edits, from, tokens.real_prompt_length());
        }
        if let Some((drafter, draft)) = self.lookahead.drafter.as_mut().zip(commands.draft) {
            drafter.offer(draft);
        }
        self.ending = commands.finish;
        pass |= commands.changes_workspace || self.control.state().workspace.has_queued();
        Changes { pass, rules }
    }

    /// Moves the oldest `count` unsent tokens to the outbox. They can then no longer be rewound.
    fn commit(&mut self, count: usize) {
        let mut state = self.control.state();
        state.workspace.history.drain(..count);
        state.chain.commit(count);
        self.outbox.call_limit = state.chain.call_limit();
        drop(state);
        self.parser.iter_mut().for_each(|parser| parser.commit(count));
        self.unsent.drain(..count).for_each(|token| self.outbox.push(token));
    }

    /// Makes this ended sequence the reply, and tells its guests.
    pub fn finish(
        &mut self,
        finish: Finish,
        search: Option<&mut Search>,
    ) -> Result<Outcome, Error> {
        let (mut rest, mut reply) =
            self.parser.as_mut().map(|parser| parser.finish()).unwrap_or_default();
        reply.role = "assistant".into();
        self.commit(self.unsent.len());
        let written_calls = reply.calls.len();
        let discarded_tokens = self.outbox.close(&mut rest.deltas, &mut reply);
        let (has_calls, lost_calls) = (!reply.calls.is_empty(), reply.calls.len() < written_calls);
        let mut lacks_format = |more_text: bool| {
            // The grammar has seen a call that the client will not, as if that were stray text.
            let more_text = more_text || (lost_calls && !has_calls);
            let constraint = self.sampler.constraint.as_mut();
            constraint.is_some_and(|constraint| !constraint.is_satisfied(more_text, has_calls))
        };
        let reason = match &finish {
            Finish::Halted(_) | Finish::Asked(_) if lost_calls && has_calls => {
                FinishReason::ToolCalls
            }
            Finish::Halted(_) if lacks_format(false) => FinishReason::Length,
            Finish::Asked(question) if lacks_format(!question.is_empty()) => FinishReason::Length,
            // The text that was held back may have completed a stop string.
            Finish::Length if !rest.stopped => FinishReason::Length,
            Finish::Stop if has_calls => FinishReason::ToolCalls,
            _ => FinishReason::Stop,
        };
        self.control.lend(&mut self.kv.tokens, None, || {
            search.map_or(Ok(()), |search| search.finish(&self.control, reason.name(), &reply))?;
            self.guests.finish(reason.name(), &reply)
        })?;

        let (cached, inserted) = (self.cached_tokens.unwrap_or(0), self.kv.tokens.inserted());
        let kept = self.kv.tokens.num_generated() - discarded_tokens;
        let mut state = self.control.state();
        if discarded_tokens > 0 && state.chain.has_required() {
            state.trace.forget_from(kept as u32);
        }
        state.warnings.displaced_text = self.kv.virtual_kv.displaced_text;
        let members = state.chain.members.iter_mut();
        let proposals = members.flat_map(|member| take(&mut member.settings.proposals));
        let proposals = proposals.map(Arc::unwrap_or_clone).collect();
        let captures = state.readouts.iter_mut().filter(|readout| readout.member == 0);
        let activations = captures.map(|it| Arc::unwrap_or_clone(take(&mut it.prompt))).collect();
        let tokens: Vec<_> = self.kv.tokens.generated().take(kept).collect();
        let prediction = &self.lookahead.prediction;
        let predicted =
            if prediction.is_empty() { 0 } else { count_predicted(prediction, &tokens) };
        Ok(Outcome {
            activations,
            tokens,
            predicted_tokens: (predicted, prediction.len() - predicted),
            discarded_tokens,
            finish,
            reason,
            deltas: rest.deltas,
            stop_string: rest.stop_string,
            reply,
            warnings: state.warnings.report(self.control.info().options.max_write_ratio),
            cached_tokens: cached - cached.saturating_sub(inserted.start).min(inserted.len()),
            trace: take(&mut state.trace),
            evicted_tokens: state.workspace.evicted,
            proposals,
            snapshot: state.workspace.carried.slots.to_vec(),
        })
    }
}
