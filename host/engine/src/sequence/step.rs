//! A sequence's part in one step: plan it, describe it to the backend, take the result.

use std::ops::Range;

use ws_core::{Draw, Output, Reading, Row, VirtualPage};

use super::Sequence;
use crate::cache::KvCache;
use crate::latent::{LatentStep, Starved, is_adapted};
use crate::{Error, Event, Finish, Scored};

pub(super) struct Chunk {
    /// Indexes the first queued text if `is_text`, and the context's tokens otherwise.
    range: Range<usize>,
    is_text: bool,
    targets: usize,
    draw: Option<Draw>,
    virtual_pages: Vec<VirtualPage>,
    latent: Option<LatentStep>,
}

/// What a sequence will do in the coming step.
pub(crate) enum Plan {
    Run {
        tokens: usize,
        outputs: usize,
    },
    /// There is no page for even one token.
    Starved,
    /// It has just failed.
    Ended,
}

impl Sequence {
    /// Plans a chunk of at most `tokens` tokens and `outputs` outputs.
    pub fn plan(&mut self, cache: &mut KvCache, tokens: usize, outputs: usize) -> Plan {
        match self.next_chunk(cache, tokens, outputs) {
            Ok(Some(mut chunk)) => {
                chunk.virtual_pages = self.virtual_pages();
                let plan = Plan::Run {
                    tokens: chunk.range.len(),
                    outputs: chunk.targets + usize::from(chunk.draw.is_some()),
                };
                self.chunk = Some(chunk);
                plan
            }
            Ok(None) => Plan::Starved,
            Err(error) => {
                self.end = Some(Err(error));
                Plan::Ended
            }
        }
    }

    fn virtual_pages(&mut self) -> Vec<VirtualPage> {
        let (step, virtual_kv) = (self.step.unwrap_or(0), &mut self.context.virtual_kv);
        self.turn.state().latent.entries = virtual_kv.enforce_caps(step);
        let hooked =
            self.turn.device().info().options.hooked_layers.iter().map(|layer| 1 << layer).sum();
        virtual_kv.visible(step, self.turn.hooks().recall_layers, hooked)
    }

    fn next_chunk(
        &mut self,
        cache: &mut KvCache,
        tokens: usize,
        outputs: usize,
    ) -> Result<Option<Chunk>, Error> {
        let settled = self.settled();
        let Some(evicted) = self.context.slide(cache, settled)? else { return Ok(None) };
        if !evicted.is_empty() {
            self.steering.slide(evicted.len());
            self.inflow.report_evicted(&self.turn, evicted);
        }
        let chunk = |range, is_text| Chunk {
            range,
            is_text,
            targets: 0,
            draw: None,
            virtual_pages: Vec::new(),
            latent: None,
        };
        let (written, text_place) = (self.context.written, self.text_place());
        while let Some(text) = self.inflow.texts.front().filter(|_| written == text_place) {
            if !self.context.reuse_text(cache, text, self.step.unwrap_or(0))? {
                return Ok(self
                    .context
                    .plan_text(cache, text, tokens)
                    .map(|range| chunk(range, true)));
            }
            self.inflow.texts.pop_front();
        }

        // Scores count every token of the prompt, the evicted ones too.
        let scored = self.scores.as_ref().map(|scores| scores.len() - self.context.slid);
        let stops = [
            Some(written + tokens),
            Some(self.steering.span(written).end),
            Some(self.context.limit()).filter(|&limit| limit > written),
            Some(text_place).filter(|_| !self.inflow.texts.is_empty()),
            // Synthesised entries are shown to a whole row, so the token that makes them runs alone.
            Some(self.len() - 1).filter(|&last| last > written && is_adapted(&self.turn)),
            cache.state_stop(written, self.rewindable()),
            // After a preemption, what is already scored is only recomputed.
            scored.map(|scored| if written < scored { scored } else { written + outputs }),
        ];
        let end = stops.into_iter().flatten().fold(self.len(), usize::min);
        let end = cache.extend(&mut self.context.table, end);
        if end <= written || !cache.extend_states(&mut self.context.table, written, end) {
            return Ok(None);
        }
        let mut chunk = chunk(written..end, false);
        if scored == Some(written) {
            chunk.targets = end.min(self.len() - 1) - written;
        }
        if end == self.len() && self.reply.wants_tokens() {
            match LatentStep::plan(&self.turn, &mut self.context, cache, self.step.unwrap_or(0)) {
                Ok(latent) => chunk.latent = latent,
                Err(Starved) => return Ok(None),
            }
            chunk.draw = Some(self.reply.next_draw()?);
        }
        Ok(Some(chunk))
    }

    /// The planned chunk, as the backend takes it.
    pub fn row(&self) -> Option<Row<'_>> {
        let (chunk, context) = (self.chunk.as_ref()?, &self.context);
        let shared = Row {
            slot: self.slot,
            full_pages: &context.table.full,
            window_pages: &context.table.window,
            state: context.table.state_pages(),
            virtual_pages: &chunk.virtual_pages,
            ..Row::default()
        };
        let (start, position) = (chunk.range.start, context.position(context.written));
        if chunk.is_text {
            let tokens = &self.inflow.texts.front()?.tokens[chunk.range.clone()];
            return Some(Row {
                tokens,
                place: context.written + start,
                position: position + start,
                ..shared
            });
        }
        let steering = self.steering.span(start);
        Some(Row {
            tokens: &context.tokens[chunk.range.clone()],
            place: start,
            position,
            steering: steering.directions,
            steered_from: (steering.start - start).min(chunk.range.len()),
            targets: &context.tokens[start + 1..][..chunk.targets],
            draw: chunk.draw.clone(),
            workspace: chunk.latent.as_ref().map(LatentStep::row),
            ..shared
        })
    }

    /// Takes this sequence's share of a step's numbered outputs. True if it drew a token.
    pub fn advance(
        &mut self,
        outputs: &mut impl Iterator<Item = (usize, Output)>,
        cache: &mut KvCache,
    ) -> bool {
        let Some(chunk) = self.chunk.take() else { return false };
        let draws = chunk.draw.is_some();
        let mine: Vec<_> = outputs.take(chunk.targets + usize::from(draws)).collect();
        self.end = self.absorb(&chunk, &mine, cache).transpose();
        if !matches!(self.end, Some(Err(_))) {
            let (settled, untouched, context) =
                (self.settled(), self.untouched(), &mut self.context);
            cache.publish(&mut context.table, &context.tokens[..settled.min(untouched)]);
            cache.slide_window(&mut context.table, settled);
            self.poll();
        }
        draws
    }

    fn score(&self, &(index, output): &(usize, Output)) -> Result<Scored, Error> {
        if !(output.logprob.is_finite() && output.entropy.is_finite()) {
            return Err(Error::NotFinite);
        }
        let top = match self.reply.request.top_logprobs {
            0 => Vec::new(),
            count => self.turn.device().backend().top(index, count)?,
        };
        Ok(Scored { token: output.token, logprob: output.logprob, entropy: output.entropy, top })
    }

    fn absorb(
        &mut self,
        chunk: &Chunk,
        outputs: &[(usize, Output)],
        cache: &mut KvCache,
    ) -> Result<Option<Finish>, Error> {
        if let Some(text) = self.inflow.texts.front().filter(|_| chunk.is_text) {
            if self.context.advance_text(cache, text, chunk.range.end, self.step)? {
                self.inflow.texts.pop_front();
                self.reply.shorten(self.context.room(self.prompt_length));
            }
            return Ok(None);
        }
        self.context.written = chunk.range.end;
        let scored = outputs[..chunk.targets]
            .iter()
            .map(|output| self.score(output))
            .collect::<Result<Vec<_>, _>>()?;
        if let Some(scores) = &mut self.scores {
            scores.extend(scored);
        }
        if let Some(scores) = self.scores.take_if(|scores| scores.len() + 1 == self.prompt_length) {
            self.client.send(Event::Prompt(scores));
            // A controller that ended the turn in `start` waited for the scores.
            if let Some(finish) = self.reply.ending() {
                return Ok(Some(finish));
            }
        }
        match outputs.get(chunk.targets) {
            Some(drawn) => self.take_token(drawn, chunk.latent.is_some(), cache),
            None => Ok((self.context.written == self.len()).then_some(Finish::Length)),
        }
    }

    fn take_token(
        &mut self,
        drawn: &(usize, Output),
        has_reading: bool,
        cache: &mut KvCache,
    ) -> Result<Option<Finish>, Error> {
        let mut reading = if has_reading {
            self.turn.device().backend().reading(drawn.0)?
        } else {
            Reading::default()
        };
        self.turn.note_clipping(&reading.write_shares);
        if !self.turn.hooks().probes {
            (reading.probes, reading.slots) = (Vec::new(), Vec::new());
        }
        self.turn.state().latent.absorb(reading);
        let verdict = self.reply.tick(self.score(drawn)?, drawn.0)?;

        // A rewind only forgets: the pass of the newest remaining token runs again, over its own KV.
        let (context, step) =
            (&mut self.context, self.step.unwrap_or(0) + 1 - verdict.rewound as u32);
        context.tokens.push(drawn.1.token);
        context.tokens.truncate(context.tokens.len() - verdict.rewound);
        context.written = context.tokens.len() - 1;
        self.step = Some(step);
        if verdict.rewound > 0 {
            context.virtual_kv.rewind(cache, step);
        }
        self.reply.release(&self.client, false);
        context.virtual_kv.reap(cache, step - self.reply.held() as u32)?;
        self.follow_steering(verdict.rewound > 0);
        Ok(verdict.finish)
    }
}
