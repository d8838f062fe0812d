//! The step loop: admit, plan, run, tick, retire.

use std::collections::{BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use ws_core::{BackendError, lock};

use crate::cache::KvCache;
use crate::channel::{EngineCommand, EventSender};
use crate::device::Device;
use crate::group::SequenceGroup;
use crate::sequence::{Plan, Preempted, Sequence, StepOutputs};
use crate::sequence_kv::ContextLimits;
use crate::stats::SharedStats;
use crate::workers::Workers;
use crate::{EngineOptions, Error, Request, Stats};

pub(crate) struct Scheduler {
    device: Device,
    options: EngineOptions,
    shared: Arc<SharedStats>,
    commands: Sender<EngineCommand>,
    stats: Stats,
    cache: KvCache,
    waiting: VecDeque<SequenceGroup>,
    /// Oldest first. When pages run out, the youngest are preempted first. Those whose guests are
    /// running are with the workers instead, and keep their slots and pages.
    running: Vec<SequenceGroup>,
    workers: Workers,
    free_slots: Vec<usize>,
    arrivals: u64,
    /// How long the last step took.
    step_time: Duration,
}

impl Scheduler {
    pub fn new(
        device: Device,
        options: EngineOptions,
        shared: Arc<SharedStats>,
        commands: Sender<EngineCommand>,
    ) -> Self {
        let mut scheduler = Self {
            cache: KvCache::new(&device, &options),
            free_slots: (0..device.info().options.max_sequences).rev().collect(),
            workers: Workers::new(commands.clone()),
            device,
            options,
            shared,
            commands,
            arrivals: 0,
            step_time: Duration::ZERO,
            stats: Stats::default(),
            waiting: VecDeque::new(),
            running: Vec::new(),
        };
        scheduler.retire();
        scheduler
    }

    /// Steps until the [`Engine`](crate::Engine) is dropped or the device fails, and sleeps while
    /// there is no work.
    pub fn run(mut self, inbox: &Receiver<EngineCommand>) {
        let mut busy = false;
        while self.shared.failure.get().is_none() {
            let awaited = if busy { None } else { self.sleep(inbox) };
            for command in awaited.into_iter().chain(inbox.try_iter()) {
                match command {
                    EngineCommand::Submit(requests) => self.enqueue(requests),
                    EngineCommand::Wake => {
                        let all = self.running.iter_mut().chain(&mut self.waiting);
                        all.flat_map(|group| &mut group.branches)
                            .filter(|sequence| sequence.is_awaiting_recall())
                            .for_each(Sequence::poll);
                    }
                    EngineCommand::Stop => return,
                }
            }
            busy = catch_unwind(AssertUnwindSafe(|| self.step())).unwrap_or_else(|_| {
                self.fail_running(&Error::Panic);
                self.retire();
                true
            });
        }
    }

    fn enqueue(&mut self, requests: Vec<(Request, EventSender)>) {
        let families = requests.chunk_by(|a, b| a.0.has_prompt_of(&b.0));
        let sizes: Vec<usize> = families.map(<[_]>::len).collect();
        let mut requests = requests.into_iter();
        for size in sizes {
            let family = (size > 1).then_some(self.arrivals);
            for request in requests.by_ref().take(size) {
                let (info, Request { overflow, pinned, .. }) = (self.device.info(), &request.0);
                let limits = ContextLimits::new(info, &self.options, *overflow, *pinned);
                let engine = self.commands.clone();
                let group = SequenceGroup::new(self.arrivals, family, request, limits, engine);
                self.arrivals += 1;
                // One that a guest ended in `start` needs no slot.
                match group.wants_guests() {
                    true => self.running.push(group),
                    false => self.waiting.push_back(group),
                }
            }
        }
    }

    /// Waits for a command, or for the first deadline of the requests that are parked.
    fn sleep(&self, inbox: &Receiver<EngineCommand>) -> Option<EngineCommand> {
        let all = self.running.iter().chain(&self.waiting);
        match all.filter_map(|group| group.deadline).min() {
            Some(first) => inbox.recv_timeout(first.saturating_duration_since(Instant::now())).ok(),
            None => inbox.recv().ok(),
        }
    }

    /// Runs one step. False if nothing can happen until a command comes.
    fn step(&mut self) -> bool {
        self.collect();
        self.retire();
        self.admit();
        let changed = self.plan();
        let sequences = self.running.iter().flat_map(|group| &group.branches);
        let batch: Vec<_> = sequences.filter_map(Sequence::batch_entry).collect();
        if !batch.is_empty() {
            let started = Instant::now();
            let outputs = self.device.step(&batch);
            self.step_time = started.elapsed();
            self.stats.device_seconds += self.step_time.as_secs_f64();
            self.stats.steps += 1;
            match outputs {
                Ok(outputs) => {
                    self.report_clamps();
                    let mut outputs = StepOutputs::new(&self.device, outputs);
                    for group in &mut self.running {
                        let drawn = group.advance(&mut outputs, &mut self.cache);
                        self.stats.generated_tokens += drawn as u64;
                    }
                }
                Err(error) => {
                    tracing::error!(%error, "a step failed");
                    // A CUDA error is sticky: only a new process can use the device again.
                    if matches!(error, BackendError::Device(_)) {
                        self.shared.failure.get_or_init(|| error.clone());
                    }
                    self.fail_running(&error.into());
                }
            }
        }
        let ran_guests = self.run_guests();
        self.retire() || changed || ran_guests
    }

    /// Runs the guests that are due, and waits for those that are quick. True if any was due.
    fn run_guests(&mut self) -> bool {
        let mut any = false;
        for group in self.running.iter_mut().filter(|group| group.wants_guests()) {
            any = true;
            if group.has_trivial_guests() {
                group.run_guests();
                group.settle(&mut self.cache);
            }
        }
        let due = self.running.extract_if(.., |group| group.wants_guests());
        self.workers.run(due.collect(), self.step_time);
        self.collect() || any
    }

    /// Takes back the requests whose guests have returned. True if there were any.
    fn collect(&mut self) -> bool {
        let mut returned = self.workers.collect();
        if returned.is_empty() {
            return false;
        }
        returned.iter_mut().for_each(|group| group.settle(&mut self.cache));
        self.running.append(&mut returned);
        self.running.sort_by_key(|group| group.arrival);
        true
    }

    fn report_clamps(&mut self) {
        for index in self.device.backend().clamped_entries() {
            if self.stats.clamps == 0 {
                tracing::warn!("activations passed F16's range and were clamped; replies say when");
            }
            self.stats.clamps += 1;
            let sequences = self.running.iter_mut().flat_map(|group| &mut group.branches);
            let mut planned = sequences.filter(|sequence| sequence.batch_entry().is_some());
            planned.nth(index).into_iter().for_each(Sequence::mark_clamped);
        }
    }

    fn fail_running(&mut self, error: &Error) {
        self.running.iter_mut().for_each(|group| group.fail(error.clone()));
    }

    fn runnable(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().flat_map(|group| group.runnable())
    }

    fn slots_taken(&self) -> usize {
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
    fn admit(&mut self) {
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
    fn plan(&mut self) -> bool {
        let mut tokens = self.prefill_budget();
        let mut spare_outputs = self.device.info().options.max_outputs() - self.slots_taken();
        let (mut planned, mut index) = (false, 0);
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
                            planned = true;
                        }
                        Plan::OutOfPages if self.preempt_from(index + 1) => {
                            slot -= 1;
                            continue;
                        }
                        // A sequence that cannot grow keeps its pages and skips this step.
                        Plan::OutOfPages | Plan::Ended => {}
                    }
                }
                branch += 1;
            }
            index += 1;
        }
        planned || self.break_deadlock()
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

    /// Removes the requests that are over or abandoned, and publishes the load. True if there were
    /// any.
    fn retire(&mut self) -> bool {
        let (max_backlog, now) = (self.options.max_backlog, Instant::now());
        let is_over = |group: &mut SequenceGroup| group.is_over(max_backlog, now);
        let mut over: Vec<_> = self.running.extract_if(.., is_over).collect();
        for group in &mut over {
            group.branches.iter_mut().for_each(|branch| branch.kv.release(&mut self.cache));
            self.free_slots.append(&mut group.slots);
        }
        while let Some(index) = self.waiting.iter_mut().position(is_over) {
            over.extend(self.waiting.remove(index));
        }

        let stats = &mut self.stats;
        stats.evicted_tokens += over.iter().map(|group| group.evicted() as u64).sum::<u64>();
        stats.spilled_bytes = self.cache.spilled_bytes();
        (stats.running, stats.pages_used, stats.pages_total, stats.kv_pressure) =
            (self.running.len() + self.workers.away, 0, 0, 0.0);
        stats.cache_bytes = 0;
        for (kind, used, total) in self.cache.usage() {
            stats.cache_bytes += self.cache.bytes(kind, used);
            stats.pages_used += used;
            stats.pages_total += total;
            stats.kv_pressure = stats.kv_pressure.max(used as f32 / total.max(1) as f32);
        }
        // Publish before the last events, so that a client which then reads the stats does not find
        // its own request in them.
        *lock(&self.shared.stats) = self.stats;
        self.shared.live.fetch_sub(over.len(), Ordering::Relaxed);
        let any = !over.is_empty();
        over.into_iter().for_each(SequenceGroup::close);
        any
    }
}
