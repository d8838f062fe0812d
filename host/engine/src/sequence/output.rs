//! What a sequence does with a step's outputs, and with its pages once its guests have run.

use std::sync::Arc;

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
    /// None if nothing will read it.
    pub reader: Option<OutputReader>,
    /// What [`Self::top`] gives without a reader.
    pub alternatives: Vec<(Token, f32)>,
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

    /// The step's `count` likeliest tokens.
    pub fn top(&self, count: usize) -> Result<Vec<(Token, f32)>, ws_core::BackendError> {
        self.reader.as_ref().map_or_else(|| Ok(self.alternatives.clone()), |it| it.top(count))
    }

    /// The same step with another token.
    pub fn with(&self, token: Token, logprob: f32) -> Self {
        Self { output: Output { token, logprob, ..self.output }, ..self.clone() }
    }
}

/// What a step has left, on the host and on the device.
pub(crate) struct StepOutputs<'a> {
    pub device: &'a Device,
    pub outputs: Vec<Output>,
    /// The batch entries in which the device clamped a value.
    pub clamped: Vec<usize>,
}

/// What a chunk sampled, until it is drawn.
pub(super) struct Sampled {
    pub chunk: Chunk,
    output: Output,
    reader: OutputReader,
    pub workspace: WorkspaceOutput,
    /// Only a guess's are kept here.
    readings: Vec<Vec<f32>>,
    is_clamped: bool,
}

impl Sampled {
    fn read(chunk: Chunk, step: &StepOutputs<'_>) -> Result<Self, Error> {
        let (index, is_guess) = (chunk.offsets.output + chunk.targets, chunk.guess.is_some());
        let reader = step.device.output(index);
        let mut backend = step.device.backend();
        let workspace = chunk.workspace.as_ref().map(|_| backend.workspace_output(index));
        let readings = (chunk.offsets.reading..).take(chunk.taps.num_readings());
        let readings = readings.filter(|_| is_guess).map(|at| Ok(backend.reading(at)?.to_vec()));
        Ok(Self {
            output: step.outputs[index],
            reader,
            workspace: workspace.transpose()?.unwrap_or_default(),
            readings: readings.collect::<Result<_, Error>>()?,
            is_clamped: is_guess && step.clamped.contains(&chunk.offsets.entry),
            chunk,
        })
    }
}

fn check_finite(output: &Output) -> Result<(), Error> {
    (output.logprob.is_finite() && output.entropy.is_finite()).then_some(()).ok_or(Error::NotFinite)
}

impl Sequence {
    /// Takes this sequence's share of a step. True if it sampled a token.
    pub fn advance(
        &mut self,
        step: &StepOutputs<'_>,
        cache: &mut KvCache,
        client: &EventSender,
    ) -> bool {
        if self.chunks.is_empty() {
            return false;
        }
        self.end = self.take_outputs(step, cache, client).transpose();
        if self.draw.is_none() {
            self.settle(cache);
        }
        self.draw.is_some()
    }

    /// Returns how the turn ends, if it does.
    fn take_outputs(
        &mut self,
        step: &StepOutputs<'_>,
        cache: &mut KvCache,
        client: &EventSender,
    ) -> Result<Option<Finish>, Error> {
        let mut chunks = std::mem::take(&mut self.chunks).into_iter();
        let Some(first) = chunks.next() else { return Ok(None) };
        if first.guess.is_none() {
            let is_scoring = self.prompt_logprobs.is_some();
            self.take_prefill(&first, step, cache, client)?;
            if first.is_recall || (is_scoring && self.wants_guests()) {
                return Ok(None);
            }
            if !first.samples {
                return Ok((first.range.end == self.len()).then_some(Finish::Length));
            }
        }
        self.lookahead.sampled =
            chunks.map(|chunk| Sampled::read(chunk, step)).collect::<Result<_, _>>()?;
        self.draw_from(Sampled::read(first, step)?).map(|()| None)
    }

    /// Makes the pages follow the tokens, and collects what the guests have sent.
    pub fn settle(&mut self, cache: &mut KvCache) {
        if matches!(self.end, Some(Err(_))) {
            return;
        }
        if let Some(step) = self.rewound_to.take() {
            self.kv.virtual_kv.rewind(cache, step);
        }
        if std::mem::take(&mut self.lookahead.has_spare_pages) {
            let length = self.len();
            cache.truncate(&mut self.kv.table, length, length);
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

    /// Takes all but the sample from a chunk of tokens that the sequence has.
    fn take_prefill(
        &mut self,
        chunk: &Chunk,
        step: &StepOutputs<'_>,
        cache: &mut KvCache,
        client: &EventSender,
    ) -> Result<(), Error> {
        let (device, offsets) = (step.device, chunk.offsets);
        if step.clamped.contains(&offsets.entry) {
            self.mark_clamped();
        }
        if chunk.taps.num_readings() > 0 {
            let (readouts, backend) = (&mut self.control.state().readouts, &mut **device.backend());
            let prompt = self.kv.tokens.real_prompt_length();
            self.taps.take_readings(&chunk.taps, readouts, backend, offsets.reading, prompt)?;
        }
        if let Some(text) = self.recall_queue.texts.front().filter(|_| chunk.is_recall) {
            if self.kv.advance_recall_prefill(cache, text, chunk.range.end, self.step())? {
                self.recall_queue.texts.pop_front();
                self.max_tokens = self.max_tokens.min(self.kv.room());
            }
            return Ok(());
        }
        self.kv.num_computed_tokens = chunk.range.end;
        for index in (offsets.output..).take(chunk.targets) {
            let output = step.outputs[index];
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
        }
        Ok(())
    }

    /// Makes a sample the token that the guests handle next. Its pass was the newest token's.
    pub(super) fn draw_from(&mut self, sampled: Sampled) -> Result<(), Error> {
        let Sampled { chunk, output, reader, mut workspace, readings, is_clamped } = sampled;
        if is_clamped {
            self.mark_clamped();
        }
        self.kv.num_computed_tokens = chunk.range.end;
        check_finite(&output)?;
        self.control.note_clipping(&self.steering.current, &workspace.write_shares);
        if !self.control.hooks().probes {
            (workspace.probes, workspace.slots) = Default::default();
        }
        let mut state = self.control.state();
        chunk.taps.file(readings, &mut state.readouts);
        state.workspace.entries = chunk.entries;
        state.workspace.record_step(workspace);
        self.draw = Some(Draw {
            output,
            reader: Some(reader),
            alternatives: Vec::new(),
            sampling: chunk.rules.unwrap_or_default(),
            stop_tokens: self.stop_tokens.clone(),
            is_last: self.kv.tokens.num_generated() + 1 == self.max_tokens,
        });
        Ok(())
    }
}
