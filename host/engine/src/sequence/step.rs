//! Plans a sequence's part in the coming step, and describes it to the backend.

use std::ops::Range;

use ws_core::{BatchEntry, SamplingMetadata, VirtualPage};

use super::Sequence;
use crate::Error;
use crate::cache::KvCache;
use crate::taps::TapPlan;
use crate::workspace_step::{OutOfPages, WorkspaceStep, uses_adapter};

/// The tokens that a sequence runs in one step, and what it wants back.
#[derive(Default)]
pub(super) struct Chunk {
    slot: usize,
    /// Indexes the first queued text if `is_recall`, and the sequence's tokens otherwise.
    pub range: Range<usize>,
    pub is_recall: bool,
    pub targets: usize,
    pub sampling: Option<SamplingMetadata>,
    virtual_pages: Vec<VirtualPage>,
    pub workspace: Option<WorkspaceStep>,
    pub taps: TapPlan,
}

impl Chunk {
    pub fn outputs(&self) -> usize {
        self.targets + usize::from(self.sampling.is_some())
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
    /// It has just failed.
    Ended,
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
        match self.next_chunk(cache, tokens, outputs) {
            Ok(Some(mut chunk)) => {
                (chunk.slot, chunk.virtual_pages) = (slot, self.virtual_pages());
                let (readouts, samples) =
                    (&self.control.state().readouts, chunk.sampling.is_some());
                let range = chunk.range.clone();
                chunk.taps =
                    self.taps.plan(readouts, &self.kv.tokens, range, chunk.is_recall, samples);
                chunk
                    .taps
                    .taps
                    .retain(|tap| self.depth.is_none_or(|depth| tap.point.layer < depth));
                let plan = Plan::Run { tokens: chunk.range.len(), outputs: chunk.outputs() };
                self.chunk = Some(chunk);
                plan
            }
            Ok(None) => Plan::OutOfPages,
            Err(error) => {
                self.end = Some(Err(error));
                Plan::Ended
            }
        }
    }

    fn virtual_pages(&mut self) -> Vec<VirtualPage> {
        let (step, virtual_kv) = (self.step().unwrap_or(0), &mut self.kv.virtual_kv);
        let (recalled, synthesised) = virtual_kv.enforce_caps(step);
        self.control.state().workspace.entries =
            (recalled + self.kv.tokens.num_recalled(), synthesised);
        let hooked = self.control.info().options.hooked_layers.iter().map(|layer| 1 << layer).sum();
        virtual_kv.visible(step, self.control.hooks().recall_layers, hooked)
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
        if end == self.len() && self.max_tokens > 0 {
            let steered = self.steering.is_active();
            match WorkspaceStep::plan(&self.control, &mut self.kv, cache, step, steered) {
                Ok(workspace) => chunk.workspace = workspace,
                Err(OutOfPages) => return Ok(None),
            }
            chunk.sampling = Some(self.sampler.next(&self.control)?);
        }
        Ok(Some(chunk))
    }

    /// The planned chunk, as the backend takes it.
    pub fn batch_entry(&self) -> Option<BatchEntry<'_>> {
        let (chunk, kv) = (self.chunk.as_ref()?, &self.kv);
        let shared = BatchEntry {
            slot: chunk.slot,
            full_pages: &kv.table.full,
            window_pages: &kv.table.window,
            state: kv.table.state_pages(),
            virtual_pages: &chunk.virtual_pages,
            taps: &chunk.taps.taps,
            depth: self.depth,
            ..BatchEntry::default()
        };
        let (start, position) = (chunk.range.start, kv.position(kv.num_computed_tokens));
        if chunk.is_recall {
            let tokens = &self.recall_queue.texts.front()?.tokens[chunk.range.clone()];
            let cache_index = kv.num_computed_tokens + start;
            return Some(BatchEntry { tokens, cache_index, position: position + start, ..shared });
        }
        let steering = self.steering.span(start);
        Some(BatchEntry {
            tokens: &kv.tokens[chunk.range.clone()],
            cache_index: start,
            position,
            steering: steering.directions,
            steered_from: (steering.start - start).min(chunk.range.len()),
            targets: &kv.tokens[start + 1..][..chunk.targets],
            sampling: chunk.sampling.clone(),
            workspace: chunk.workspace.as_ref().map(WorkspaceStep::input),
            ..shared
        })
    }
}
