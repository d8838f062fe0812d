//! What a sequence does with a step's outputs: it parses a sampled token, ticks its guests, applies
//! their commands, and sends what can no longer be rewound.

use std::mem::take;
use std::sync::Arc;

use ws_core::policy::Tick;
use ws_core::reply::FinishReason;
use ws_core::{Output, WorkspaceOutput};

use super::Sequence;
use super::step::Chunk;
use crate::cache::KvCache;
use crate::control::{Commands, StepView};
use crate::device::{Device, OutputReader};
use crate::{Error, Event, Finish, Outcome, TokenLogprob};

impl Sequence {
    /// Takes this sequence's share of a step's numbered outputs. True if it sampled a token.
    pub fn advance(
        &mut self,
        outputs: &mut impl Iterator<Item = (usize, Output)>,
        device: &Device,
        cache: &mut KvCache,
    ) -> bool {
        let Some(chunk) = self.chunk.take() else { return false };
        let own: Vec<_> = outputs.take(chunk.outputs()).collect();
        self.end = self.process_outputs(&chunk, &own, device, cache).transpose();
        if !matches!(self.end, Some(Err(_))) {
            let committed = self.num_committed_tokens();
            let cacheable = committed.min(self.cacheable_len());
            cache.publish(&mut self.kv.table, &self.kv.tokens[..cacheable]);
            cache.release_before_window(&mut self.kv.table, committed);
            self.poll();
        }
        chunk.sampling.is_some()
    }

    fn logprob(
        &self,
        &(index, output): &(usize, Output),
        device: &Device,
    ) -> Result<TokenLogprob, Error> {
        let Output { token, logprob, entropy } = output;
        if !(logprob.is_finite() && entropy.is_finite()) {
            return Err(Error::NotFinite);
        }
        let top = match self.top_logprobs {
            0 => Vec::new(),
            count => {
                let (step, top) =
                    (self.kv.tokens.num_generated(), |n| device.backend().top(index, n));
                self.control.state().visible_top(step, count, top)?
            }
        };
        Ok(TokenLogprob { token, logprob, entropy, top })
    }

    /// Returns how the turn ends, if it does.
    fn process_outputs(
        &mut self,
        chunk: &Chunk,
        outputs: &[(usize, Output)],
        device: &Device,
        cache: &mut KvCache,
    ) -> Result<Option<Finish>, Error> {
        if let Some(text) = self.recall_queue.texts.front().filter(|_| chunk.is_recall) {
            if self.kv.advance_recall_prefill(cache, text, chunk.range.end, self.step())? {
                self.recall_queue.texts.pop_front();
                self.max_tokens = self.max_tokens.min(self.kv.room());
            }
            return Ok(None);
        }
        self.kv.num_computed_tokens = chunk.range.end;
        for output in &outputs[..chunk.targets] {
            let logprob = self.logprob(output, device)?;
            self.prompt_logprobs.get_or_insert_default().push(logprob);
        }
        let wanted = self.kv.tokens.prompt_length() - 1;
        if let Some(mut logprobs) =
            self.prompt_logprobs.take_if(|logprobs| logprobs.len() == wanted)
        {
            // The client's prompt holds no recalled text, and its first token has no score.
            let inserted = self.kv.tokens.inserted();
            let first = inserted.start.saturating_sub(1);
            logprobs.drain(first..first + inserted.len());
            self.client.send(Event::Prompt(logprobs));
            if self.ended_by_guest.is_some() {
                return Ok(self.ended_by_guest.take());
            }
        }
        match outputs.get(chunk.targets) {
            Some(sampled) => self.append_token(chunk, sampled, device, cache),
            None => Ok((chunk.range.end == self.len()).then_some(Finish::Length)),
        }
    }

    fn append_token(
        &mut self,
        chunk: &Chunk,
        sampled: &(usize, Output),
        device: &Device,
        cache: &mut KvCache,
    ) -> Result<Option<Finish>, Error> {
        let (index, Output { token, logprob, entropy }) = *sampled;
        let mut workspace = match chunk.workspace {
            Some(_) => device.backend().workspace_output(index)?,
            None => WorkspaceOutput::default(),
        };
        self.control.note_clipping(&self.steering.current, &workspace.write_shares);
        if !self.control.hooks().probes {
            (workspace.probes, workspace.slots) = (Vec::new(), Vec::new());
        }
        self.control.state().workspace.record_step(workspace);

        let (step, scored) = (self.kv.tokens.num_generated(), self.logprob(sampled, device)?);
        let is_stop_token = self.stop_tokens.contains(&token);
        self.has_sampled = true;
        self.kv.tokens.push(token);
        self.sampler.accept(token, is_stop_token)?;
        let parsed = self.parser.as_mut().map(|parser| parser.push(token)).unwrap_or_default();
        let mut finish = match is_stop_token || parsed.stopped {
            true => Some(Finish::Stop),
            false => (step + 1 == self.max_tokens).then_some(Finish::Length),
        };
        let is_cut = parsed.stopped && !is_stop_token;
        self.unsent.push_back((scored, parsed));

        let tick = Tick { step: step as u32, token, logprob, entropy };
        let was_forced = chunk.sampling.as_ref().is_some_and(|sampling| sampling.forced.is_some());
        let (output, unsent) = (Some(device.output(index)), self.unsent.len());
        let view = StepView { step: tick.step, output, unsent, is_question: false };
        let run_guests = || self.guests.tick(&self.control, tick, was_forced);
        self.control.lend(&mut self.kv.tokens, Some(view), run_guests)?;

        let mut commands = self.control.take_commands();
        if commands.rewind > 0 {
            self.rewind(commands.rewind, cache)?;
            finish = None;
        } else if is_cut && self.control.state().chain.has_required() {
            // Required guests would read a question after the stop string, and the client before it.
            commands.finish.take_if(|(_, finish)| matches!(finish, Finish::Asked(_)));
        }
        let output = commands.finish.is_some().then(|| device.output(index));
        self.apply(commands, output)?;
        self.send(self.unsent.len().saturating_sub(self.withheld));
        let sent = self.kv.tokens.num_generated() - self.unsent.len();
        self.kv.virtual_kv.free_expired(cache, sent as u32)?;
        Ok(self.ended_by_guest.take().or(finish))
    }

    /// Undoes the newest `count` tokens. The next step recomputes the last one that is kept.
    fn rewind(&mut self, count: usize, cache: &mut KvCache) -> Result<(), Error> {
        let undone = self.kv.tokens.rewind(count);
        let kept = self.kv.tokens.num_generated();
        self.kv.num_computed_tokens = self.len() - 1;
        self.kv.virtual_kv.rewind(cache, kept as u32);
        self.unsent.truncate(self.unsent.len() - count);
        self.parser.iter_mut().for_each(|parser| parser.rewind(count));
        let mut state = self.control.state();
        // Required guests have either taken these tokens back, or never seen them.
        match state.chain.has_required() {
            true => state.trace.forget_from(kept as u32),
            false => state.trace.mark_rewound(count),
        }
        self.sampler.rewind(&undone, kept)
    }

    /// Applies every command but a rewind. They hold from the forward pass of the newest token on.
    pub(super) fn apply(
        &mut self,
        mut commands: Commands,
        output: Option<OutputReader>,
    ) -> Result<(), Error> {
        self.sampler.apply(&mut commands);
        self.withheld = commands.withhold;
        if commands.rewind > 0 || commands.steering.is_some() {
            self.steering.current = commands.steering.unwrap_or(take(&mut self.steering.current));
            self.steering.set(self.len() - 1);
        }
        if let Some(ending) = commands.finish {
            let finish = self.guests.review(&self.control, ending, &mut self.kv.tokens, output)?;
            self.ended_by_guest = Some(finish);
        }
        Ok(())
    }

    /// Sends the oldest `count` unsent tokens, which can then no longer be rewound.
    fn send(&mut self, count: usize) {
        let mut state = self.control.state();
        state.workspace.history.drain(..count);
        state.chain.commit(count);
        drop(state);
        self.parser.iter_mut().for_each(|parser| parser.commit(count));
        for (logprob, parsed) in self.unsent.drain(..count) {
            self.client.send(Event::Token(logprob, parsed));
        }
    }

    /// Tells the controllers and the client how the sequence ended.
    pub fn close(mut self) {
        let Some(end) = self.end.take() else { return };
        let outcome = end.and_then(|finish| self.finish(finish));
        self.client
            .send(outcome.map_or_else(Event::Failed, |outcome| Event::Finished(outcome.into())));
    }

    fn finish(&mut self, finish: Finish) -> Result<Outcome, Error> {
        let (rest, mut reply) =
            self.parser.as_mut().map(|parser| parser.finish()).unwrap_or_default();
        reply.role = "assistant".into();
        let has_calls = !reply.calls.is_empty();
        let mut lacks_format = |more_text| {
            let constraint = self.sampler.constraint.as_mut();
            constraint.is_some_and(|constraint| !constraint.is_satisfied(more_text, has_calls))
        };
        let reason = match &finish {
            Finish::Halted(_) if lacks_format(false) => FinishReason::Length,
            Finish::Asked(question) if lacks_format(!question.is_empty()) => FinishReason::Length,
            // The text that was held back may have completed a stop string.
            Finish::Length if !rest.stopped => FinishReason::Length,
            Finish::Stop if has_calls => FinishReason::ToolCalls,
            _ => FinishReason::Stop,
        };
        self.control.lend(&mut self.kv.tokens, None, || self.guests.finish(reason, &reply))?;
        self.send(self.unsent.len());

        let (cached, inserted) = (self.cached_tokens.unwrap_or(0), self.kv.tokens.inserted());
        let mut state = self.control.state();
        state.warnings.displaced_text = self.kv.virtual_kv.displaced_text;
        let members = state.chain.members.iter_mut();
        let proposals = members.flat_map(|member| take(&mut member.settings.proposals));
        let proposals = proposals.map(Arc::unwrap_or_clone).collect();
        Ok(Outcome {
            tokens: self.kv.tokens.generated().collect(),
            finish,
            reason,
            deltas: rest.deltas,
            reply,
            warnings: state.warnings.report(self.control.info().options.max_write_ratio),
            cached_tokens: cached - cached.saturating_sub(inserted.start).min(inserted.len()),
            trace: take(&mut state.trace),
            evicted_tokens: state.workspace.evicted,
            proposals,
            snapshot: take(&mut state.workspace.carried.slots),
        })
    }
}
