//! Decides who is in the next step, and with which tokens.

use std::collections::BTreeSet;

use super::Scheduler;
use crate::Error;
use crate::draft::StepLoad;
use crate::group::SequenceGroup;
use crate::sequence::{Plan, Preempted, Sequence};

impl Scheduler {
    fn runnable(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().flat_map(|group| group.runnable())
    }

    pub(super) fn slots_taken(&self) -> usize {
        self.device.info().options.max_sequences - self.free_slots.len()
    }

    /// Tokens of this step that are left for prompts once each decoding sequence has its one.
    fn prefill_budget(&self) -> usize {
        let step_tokens = self.device.info().options.max_step_tokens;
        match self.runnable().filter(|sequence| sequence.num_pending_tokens() == 1).count() {
            0 => step_tokens,
            decoding => (step_tokens - decoding).min(self.options.max_mixed_tokens.max(1)),
        }
    }

    /// The first waiting request that does not wait for a recall: its own, or that of a choice
    /// with which it could share its prompt.
    fn next_waiting(&self) -> Option<usize> {
        let recalling = self.waiting.iter().filter(|group| group.is_awaiting_recall());
        let held: BTreeSet<u64> = recalling.filter_map(|group| group.family).collect();
        self.waiting.iter().position(|group| {
            !group.is_awaiting_recall() && group.family.is_none_or(|family| !held.contains(&family))
        })
    }

    /// Starts waiting requests, in order, while there are slots and pages for them.
    pub(super) fn admit(&mut self) {
        while !self.free_slots.is_empty()
            && let Some(index) = self.next_waiting()
            && let Some(left) = self.free_slots.len().checked_sub(self.waiting[index].width())
            && self.give_pages(index)
            && let Some(mut group) = self.waiting.remove(index)
        {
            let next = group.leading();
            if next.cached_tokens.is_none() {
                next.cached_tokens = Some(next.kv.num_computed_tokens);
                self.stats.prompt_tokens += next.kv.tokens.prompt_length() as u64;
                self.stats.cached_tokens += next.kv.num_computed_tokens as u64;
            }
            group.slots = self.free_slots.split_off(left);
            self.running.push(group);
        }
    }

    /// Gives a waiting request the pages to start with, if this step has room to work on it. The
    /// others wait, so that they can share the prefixes that these compute.
    fn give_pages(&mut self, index: usize) -> bool {
        let outputs = self.device.info().options.max_outputs();
        let pending = self.runnable().map(|sequence| sequence.num_new_tokens(outputs));
        let has_room = pending.filter(|&count| count > 1).sum::<usize>() < self.prefill_budget();
        // A page for each running sequence to grow into keeps a newcomer from being preempted at
        // once.
        let watermark = self.slots_taken();
        let family = self.waiting[index].family;
        let next = self.waiting[index].leading();
        if family.is_some() && next.cached_tokens.is_none() {
            next.seal_opening();
            let siblings = self.running.iter_mut().filter(|group| group.family == family);
            let mut siblings = siblings.map(|group| group.leading());
            if let Some(leader) = siblings.find(|sibling| sibling.can_lead(next)) {
                leader.has_followers = true;
                let is_ready =
                    leader.num_pending_tokens() == 1 && self.cache.has_spare(watermark + 1);
                if is_ready {
                    next.follow(leader, &mut self.cache);
                }
                return is_ready;
            }
        }
        let fits = has_room && next.allocate_pages(&mut self.cache, watermark);
        if !fits && watermark == 0 {
            next.end = Some(Err(Error::KvExhausted { tokens: next.len() }));
        }
        fits
    }

    /// Gives each running sequence a chunk, if there are tokens and pages for it. False if that
    /// changed nothing.
    pub(super) fn plan(&mut self) -> bool {
        let mut tokens = self.prefill_budget();
        let mut spare_outputs = self.device.info().options.max_outputs() - self.slots_taken();
        let (mut rows, mut index) = (0, 0);
        while index < self.running.len() {
            let (mut branch, mut slot) = (0, 0);
            while let SequenceGroup { branches, slots, .. } = &mut self.running[index]
                && let Some((sequence, &free)) = branches.get_mut(branch).zip(slots.get(slot))
            {
                let decoding = sequence.num_pending_tokens() == 1;
                let allowed = if decoding { 1 } else { tokens };
                slot += usize::from(sequence.is_runnable());
                if allowed > 0 && sequence.is_runnable() {
                    match sequence.plan(&mut self.cache, free, allowed, 1 + spare_outputs) {
                        Plan::Run { tokens: length, outputs } => {
                            tokens -= if decoding { 0 } else { length };
                            spare_outputs -= outputs.saturating_sub(1);
                            rows += length;
                        }
                        Plan::OutOfPages if self.preempt_from(index + 1) => {
                            slot -= 1;
                            continue;
                        }
                        // A sequence that cannot grow keeps its pages and skips this step.
                        Plan::OutOfPages | Plan::Skip => {}
                    }
                }
                branch += 1;
            }
            index += 1;
        }
        self.plan_guesses(rows, spare_outputs);
        rows > 0 || self.break_deadlock()
    }

    /// Fills what is left of a step that has so many rows with drafted and forced tokens.
    fn plan_guesses(&mut self, rows: usize, spare_outputs: usize) {
        let room = spare_outputs.min(self.device.info().options.max_step_tokens - rows);
        let (mut load, watermark) =
            (StepLoad { rows, useful: rows as f32, room }, self.slots_taken());
        for sequence in self.running.iter_mut().flat_map(|group| &mut group.branches) {
            let count = sequence.plan_guesses(&mut self.cache, &self.cost, &mut load, watermark);
            self.stats.guessed_tokens += count as u64;
        }
    }

    /// Frees pages if nothing could be planned, and nothing will change by itself. True if so.
    fn break_deadlock(&mut self) -> bool {
        let is_stuck = |group: &SequenceGroup| {
            !(group.is_awaiting_recall() || group.wants_guests() || group.has_failed())
        };
        let all_stuck = self.running.iter().all(is_stuck);
        if self.workers.away > 0 || self.running.is_empty() || !all_stuck {
            return false;
        }
        // Preempt even the oldest before dropping virtual KV.
        if self.running.len() > 1 && self.preempt_from(0) {
            return true;
        }
        if self.running.iter_mut().rev().any(|group| group.narrow(&mut self.cache)) {
            return true;
        }
        let sequences = self.running.iter_mut().flat_map(|group| &mut group.branches);
        let mut youngest_first = sequences.rev().filter(|sequence| sequence.end.is_none());
        if youngest_first.any(|sequence| sequence.shrink_virtual_kv(&mut self.cache)) {
            self.stats.squeezes += 1;
        } else if let Some(youngest) = self.running.last_mut() {
            let tokens = youngest.leading().len();
            youngest.fail(Error::KvExhausted { tokens });
        }
        true
    }

    /// Sends the youngest request from `index` on that can give up its pages back to the queue.
    fn preempt_from(&mut self, index: usize) -> bool {
        let mut younger = self.running.iter_mut().enumerate().skip(index).rev();
        let Some((victim, how)) =
            younger.find_map(|(victim, group)| Some((victim, group.preempt(&mut self.cache)?)))
        else {
            return false;
        };
        let mut group = self.running.remove(victim);
        self.free_slots.append(&mut group.slots);
        self.waiting.push_front(group);
        self.stats.preemptions += 1;
        self.stats.spills += u64::from(how == Preempted::Spilled);
        true
    }
}
