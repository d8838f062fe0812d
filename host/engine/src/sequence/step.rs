//! Plans a sequence's part in the coming step, and describes it to the backend.

use std::ops::Range;

use ws_core::{BatchEntry, SamplingMetadata, Token, VirtualPage, VirtualPages};

use super::Sequence;
use crate::Error;
use crate::cache::KvCache;
use crate::taps::TapPlan;
use crate::workspace_step::{OutOfPages, WorkspaceStep, uses_adapter};

/// How much of each kind comes before a chunk in its step.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offsets {
    pub entry: usize,
    pub output: usize,
    pub sample: usize,
    pub reading: usize,
}

/// One batch entry of a sequence, and what it wants back.
#[derive(Default)]
pub(super) struct Chunk {
    pub slot: usize,
    /// Indexes the first queued text if `is_recall`, and the sequence's tokens otherwise.
    pub range: Range<usize>,
    pub is_recall: bool,
    /// The token that `range` is expected to hold, if that is past the reply's end.
    pub guess: Option<Token>,
    pub targets: usize,
    pub samples: bool,
    /// Known only once the pass has begun.
    pub rules: Option<SamplingMetadata>,
    pub recalled: Vec<VirtualPage>,
    pub synthesised: Vec<VirtualPage>,
    /// The recalled and the synthesised entries that it sees.
    pub entries: (usize, usize),
    pub workspace: Option<WorkspaceStep>,
    pub taps: TapPlan,
    pub offsets: Offsets,
}

impl Chunk {
    pub fn outputs(&self) -> usize {
        self.targets + usize::from(self.samples)
    }
}

/// What a sequence will do in the coming step.
pub(crate) enum Plan {
    Run {
        tokens: usize,
        outputs: usize,
    },
    /// There is no page for even one token.
    OutOfPages,
    /// It has just failed, or its guests must run first.
    Skip,
}

impl Sequence {
    /// Plans a chunk of at most `tokens` tokens and `outputs` outputs.
    pub fn plan(
        &mut self,
        cache: &mut KvCache,
        slot: usize,
        tokens: usize,
        outputs: usize,
    ) -> Plan {
        let is_deferred = std::mem::take(&mut self.is_deferred);
        let chunk = match is_deferred {
            true => self.deferred_chunk(cache),
            false => self.next_chunk(cache, tokens, outputs),
        };
        match chunk {
            Ok(Some(chunk)) => {
                let plan = Plan::Run { tokens: chunk.range.len(), outputs: chunk.outputs() };
                self.add_chunk(Chunk { slot, ..chunk });
                plan
            }
            Ok(None) if is_deferred => Plan::Skip,
            Ok(None) => Plan::OutOfPages,
            Err(error) => {
                self.end = Some(Err(error));
                Plan::Skip
            }
        }
    }

    /// The step that a pass which ends at this cache index is part of.
    pub(super) fn step_at(&self, end: usize) -> u32 {
        self.step().unwrap_or(0) + end.saturating_sub(self.len()) as u32
    }

    /// Gives a chunk its virtual KV and its taps, and adds it to the coming step.
    pub(super) fn add_chunk(&mut self, mut chunk: Chunk) {
        let step = self.step_at(if chunk.is_recall { 0 } else { chunk.range.end });
        let (recalled, synthesised) = self.kv.virtual_kv.enforce_caps(step);
        chunk.entries = (recalled + self.kv.tokens.num_recalled(), synthesised);
        (chunk.recalled, chunk.synthesised) = self.kv.virtual_kv.visible(step);
        let (readouts, range) = (&self.control.state().readouts, chunk.range.clone());
        chunk.taps =
            self.taps.plan(readouts, &self.kv.tokens, range, chunk.is_recall, chunk.samples);
        chunk.taps.taps.retain(|tap| self.depth.is_none_or(|depth| tap.point.layer < depth));
        self.chunks.push(chunk);
    }

    /// Makes a chunk sample; none if there is no page for that.
    pub(super) fn sampling(&mut self, cache: &mut KvCache, chunk: Chunk) -> Option<Chunk> {
        let (end, steered) = (chunk.range.end, self.steering.is_active());
        let place = (self.step_at(end), end - 1);
        match WorkspaceStep::plan(&self.control, &mut self.kv, cache, place, steered) {
            Ok(workspace) => Some(Chunk { workspace, samples: true, ..chunk }),
            Err(OutOfPages) => None,
        }
    }

    fn next_chunk(
        &mut self,
        cache: &mut KvCache,
        tokens: usize,
        outputs: usize,
    ) -> Result<Option<Chunk>, Error> {
        let (committed, step) = (self.num_committed_tokens(), self.step().unwrap_or(0));
        let shifted = self.kv.num_shifted_tokens;
        let Some(evicted) = self.kv.context_shift(cache, committed)? else { return Ok(None) };
        if self.kv.num_shifted_tokens > shifted {
            self.steering.context_shift(self.kv.num_shifted_tokens - shifted);
            self.recall_queue.report_evicted(&self.control, evicted);
        }
        if !self.kv.unshare(cache)? {
            return Ok(None);
        }
        let chunk = |range, is_recall| Chunk { range, is_recall, ..Chunk::default() };
        let (computed, text_index) = (self.kv.num_computed_tokens, self.text_index());
        while let Some(text) = self.recall_queue.texts.front().filter(|_| computed == text_index) {
            if !self.kv.reuse_text(cache, text, step)? {
                return Ok(self
                    .kv
                    .plan_recall_prefill(cache, text, tokens)
                    .map(|range| chunk(range, true)));
            }
            self.recall_queue.texts.pop_front();
        }

        // Prompt logprobs cover every token of the prompt, the evicted ones too.
        let scored =
            self.prompt_logprobs.as_ref().map(|all| all.len() - self.kv.num_shifted_tokens);
        // Synthesised entries are visible to a whole batch entry, and other choices share only the
        // tokens before the one that they sample from.
        let last_runs_alone = self.has_followers || uses_adapter(&self.control);
        let stops = [
            Some(computed + tokens),
            Some(self.steering.span(computed).end),
            Some(self.kv.limit()).filter(|&limit| limit > computed),
            Some(text_index).filter(|_| !self.recall_queue.texts.is_empty()),
            Some(self.len() - 1).filter(|&last| last > computed && last_runs_alone),
            cache.state_stop(computed, self.branch_point(), self.first_rewindable()),
            // After a preemption, what is already scored is only recomputed.
            scored.map(|scored| if computed < scored { scored } else { computed + outputs }),
        ];
        let end = stops.into_iter().flatten().fold(self.len(), usize::min);
        let end = cache.extend(&mut self.kv.table, end);
        if end <= computed || !cache.extend_states(&mut self.kv.table, computed, end) {
            return Ok(None);
        }
        let mut chunk = chunk(computed..end, false);
        if scored == Some(computed) {
            chunk.targets = end.min(self.len() - 1) - computed;
        }
        let samples = end == self.len() && self.max_tokens > 0;
        Ok(if samples { self.sampling(cache, chunk) } else { Some(chunk) })
    }

    /// Notes where its chunks are in the step, and moves `next` past them.
    pub fn place_chunks(&mut self, next: &mut Offsets) {
        for chunk in &mut self.chunks {
            chunk.offsets = *next;
            next.entry += 1;
            next.output += chunk.outputs();
            next.sample += usize::from(chunk.samples);
            next.reading += chunk.taps.num_readings();
        }
    }

    /// The planned chunks, as the backend takes them.
    pub fn batch_entries(&self) -> impl Iterator<Item = BatchEntry<'_>> {
        self.chunks.iter().map(|chunk| self.batch_entry(chunk))
    }

    fn batch_entry<'a>(&'a self, chunk: &'a Chunk) -> BatchEntry<'a> {
        let (kv, start) = (&self.kv, chunk.range.start);
        let (recall_layers, options) =
            (self.control.hooks().recall_layers, &self.control.info().options);
        let shared = BatchEntry {
            slot: chunk.slot,
            lora: self.lora.as_ref(),
            full_pages: &kv.table.full,
            window_pages: &kv.table.window,
            state: kv.table.state_pages(),
            recalled: VirtualPages { pages: &chunk.recalled, layers: recall_layers },
            synthesised: VirtualPages { pages: &chunk.synthesised, layers: options.hooked_mask() },
            taps: &chunk.taps.taps,
            depth: self.depth,
            ..BatchEntry::default()
        };
        if chunk.is_recall {
            let tokens = &self.recall_queue.texts[0].tokens[chunk.range.clone()];
            let (cache_index, position) =
                (kv.num_computed_tokens + start, kv.position(kv.num_computed_tokens) + start);
            return BatchEntry { tokens, cache_index, position, ..shared };
        }
        let (tokens, targets) = match chunk.guess {
            Some(_) => (chunk.guess.as_slice(), &[][..]),
            None => (&kv.tokens[chunk.range.clone()], &kv.tokens[start + 1..][..chunk.targets]),
        };
        let steering = self.steering.span(start);
        BatchEntry {
            tokens,
            cache_index: start,
            position: kv.position(start),
            steering: steering.directions,
            steered_from: (steering.start - start).min(chunk.range.len()),
            targets,
            samples: chunk.samples,
            workspace: chunk.workspace.as_ref().map(WorkspaceStep::input),
            ..shared
        }
    }

    /// Fills in the rules for its samples. Guesses that those rule out are dropped.
    pub fn write_rules(&mut self, rules: &mut [SamplingMetadata]) {
        let Some(first) = self.chunks.first_mut().filter(|chunk| chunk.samples) else { return };
        match self.sampler.next(&self.control) {
            Ok(next) => first.rules = Some(next.clone()),
            Err(error) => {
                self.end = Some(Err(error));
                return self.chunks.clear();
            }
        }
        let guesses: Vec<_> = self.chunks[1..].iter().filter_map(|chunk| chunk.guess).collect();
        if !guesses.is_empty() {
            let foreseen = self.sampler.foresee(&self.control, &guesses);
            self.chunks.truncate(1 + foreseen.len());
            self.chunks[1..].iter_mut().zip(foreseen).for_each(|(it, own)| it.rules = Some(own));
        }
        for chunk in &self.chunks {
            rules[chunk.offsets.sample] = chunk.rules.clone().unwrap_or_default();
        }
    }
}
