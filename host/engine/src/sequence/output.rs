//! What a sequence does with a step's outputs, and with its pages once its guests have run.

use std::iter::Enumerate;
use std::sync::Arc;
use std::vec::IntoIter;

use ws_core::{Output, SamplingMetadata, Token, WorkspaceOutput};

use super::Sequence;
use super::step::Chunk;
use crate::cache::KvCache;
use crate::channel::EventSender;
use crate::device::{Device, OutputReader};
use crate::{Error, Event, Finish, TokenLogprob};

/// A sampled token that has not joined the reply.
#[derive(Clone)]
pub(crate) struct Draw {
    pub output: Output,
    pub reader: OutputReader,
    /// The rules that it was sampled under.
    pub sampling: SamplingMetadata,
    stop_tokens: Arc<[Token]>,
    /// Whether the reply may have no token after this one.
    is_last: bool,
}

impl Draw {
    /// Whether the reply is sure to end if it takes `token` in this step.
    pub fn ends_with(&self, token: Token) -> bool {
        self.is_last || self.stop_tokens.contains(&token)
    }

    /// The same step with another token.
    pub fn with(&self, token: Token, logprob: f32) -> Self {
        Self { output: Output { token, logprob, ..self.output }, ..self.clone() }
    }
}

/// What a step has left on the device, as the sequences take their shares in order.
pub(crate) struct StepOutputs<'a> {
    device: &'a Device,
    outputs: Enumerate<IntoIter<Output>>,
    /// How many readings are taken.
    readings: usize,
}

impl<'a> StepOutputs<'a> {
    pub fn new(device: &'a Device, outputs: Vec<Output>) -> Self {
        Self { device, outputs: outputs.into_iter().enumerate(), readings: 0 }
    }
}

fn check_finite(output: &Output) -> Result<(), Error> {
    (output.logprob.is_finite() && output.entropy.is_finite()).then_some(()).ok_or(Error::NotFinite)
}

impl Sequence {
    /// Takes this sequence's share of a step. True if it sampled a token.
    pub fn advance(
        &mut self,
        step: &mut StepOutputs<'_>,
        cache: &mut KvCache,
        client: &EventSender,
    ) -> bool {
        let Some(chunk) = self.chunk.take() else { return false };
        let own: Vec<_> = step.outputs.by_ref().take(chunk.outputs()).collect();
        let read = self.take_readings(&chunk, step);
        self.end = read
            .and_then(|()| self.process_outputs(chunk, &own, step.device, cache, client))
            .transpose();
        if self.draw.is_none() {
            self.settle(cache);
        }
        self.draw.is_some()
    }

    fn take_readings(&mut self, chunk: &Chunk, step: &mut StepOutputs<'_>) -> Result<(), Error> {
        let first = step.readings;
        step.readings += chunk.taps.num_readings();
        if step.readings == first {
            return Ok(());
        }
        let (readouts, prompt) =
            (&mut self.control.state().readouts, self.kv.tokens.real_prompt_length());
        Ok(self.taps.take_readings(
            &chunk.taps,
            readouts,
            &mut **step.device.backend(),
            first,
            prompt,
        )?)
    }

    /// Makes the pages follow the tokens, and collects what the guests have sent.
    pub fn settle(&mut self, cache: &mut KvCache) {
        if matches!(self.end, Some(Err(_))) {
            return;
        }
        if let Some(step) = self.rewound_to.take() {
            self.kv.virtual_kv.rewind(cache, step);
        }
        let committed = self.num_committed_tokens();
        let cacheable = committed.min(self.cacheable_len());
        cache.publish(&mut self.kv.table, &self.kv.tokens[..cacheable]);
        cache.release_before_window(&mut self.kv.table, committed);
        if self.end.is_some() {
            return self.kv.release(cache);
        }
        let sent = self.kv.tokens.num_generated() - self.unsent.len();
        self.end = self.kv.virtual_kv.free_expired(cache, sent as u32).err().map(Err);
        self.poll();
    }

    /// Adds the alternatives that the request asks for.
    pub(super) fn with_top(
        &self,
        Output { token, logprob, entropy }: Output,
        top: impl FnOnce(usize) -> Result<Vec<(Token, f32)>, ws_core::BackendError>,
    ) -> Result<TokenLogprob, Error> {
        let top = match self.top_logprobs {
            0 => Vec::new(),
            count => {
                self.control.state().visible_top(self.kv.tokens.num_generated(), count, top)?
            }
        };
        Ok(TokenLogprob { token, logprob, entropy, top })
    }

    /// Returns how the turn ends, if it does.
    fn process_outputs(
        &mut self,
        chunk: Chunk,
        outputs: &[(usize, Output)],
        device: &Device,
        cache: &mut KvCache,
        client: &EventSender,
    ) -> Result<Option<Finish>, Error> {
        if let Some(text) = self.recall_queue.texts.front().filter(|_| chunk.is_recall) {
            if self.kv.advance_recall_prefill(cache, text, chunk.range.end, self.step())? {
                self.recall_queue.texts.pop_front();
                self.max_tokens = self.max_tokens.min(self.kv.room());
            }
            return Ok(None);
        }
        self.kv.num_computed_tokens = chunk.range.end;
        for &(index, output) in &outputs[..chunk.targets] {
            check_finite(&output)?;
            let logprob = self.with_top(output, |count| device.backend().top(index, count))?;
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
            client.send(Event::Prompt(logprobs));
            if self.ending.is_some() {
                return Ok(None);
            }
        }
        let Some((&(index, output), sampling)) = outputs.get(chunk.targets).zip(chunk.sampling)
        else {
            return Ok((chunk.range.end == self.len()).then_some(Finish::Length));
        };
        check_finite(&output)?;
        let mut workspace = match chunk.workspace {
            Some(_) => device.backend().workspace_output(index)?,
            None => WorkspaceOutput::default(),
        };
        self.control.note_clipping(&self.steering.current, &workspace.write_shares);
        if !self.control.hooks().probes {
            (workspace.probes, workspace.slots) = (Vec::new(), Vec::new());
        }
        self.control.state().workspace.record_step(workspace);
        self.draw = Some(Draw {
            output,
            reader: device.output(index),
            sampling,
            stop_tokens: self.stop_tokens.clone(),
            is_last: self.kv.tokens.num_generated() + 1 == self.max_tokens,
        });
        Ok(None)
    }
}
