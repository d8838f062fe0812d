//! The step loop: admit, plan, run, tick, retire.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use ws_core::{BackendError, lock};

use crate::cache::KvCache;
use crate::channel::{EngineCommand, EventSender};
use crate::device::Device;
use crate::sequence::{Plan, Preempted, Sequence};
use crate::sequence_kv::ContextLimits;
use crate::stats::SharedStats;
use crate::{EngineOptions, Error, Request, Stats};

pub(crate) struct Scheduler {
    device: Device,
    options: EngineOptions,
    shared: Arc<SharedStats>,
    commands: Sender<EngineCommand>,
    stats: Stats,
    cache: KvCache,
    waiting: VecDeque<Sequence>,
    /// Oldest first. When pages run out, the youngest are preempted first.
    running: Vec<Sequence>,
    free_slots: Vec<usize>,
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
            device,
            options,
            shared,
            commands,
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
                        all.filter(|sequence| sequence.is_awaiting_recall())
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
        for (request, client) in requests {
            let (info, options) = (self.device.info(), &self.options);
            let limits = ContextLimits::new(info, options, request.overflow, request.pinned);
            self.waiting.push_back(Sequence::new(request, client, limits, self.commands.clone()));
        }
    }

    /// Waits for a command, or for the first deadline of the sequences that are parked.
    fn sleep(&self, inbox: &Receiver<EngineCommand>) -> Option<EngineCommand> {
        let all = self.running.iter().chain(&self.waiting);
        match all.filter_map(|sequence| sequence.deadline).min() {
            Some(first) => inbox.recv_timeout(first.saturating_duration_since(Instant::now())).ok(),
            None => inbox.recv().ok(),
        }
    }

    /// Runs one step. False if nothing can happen until a command comes.
    fn step(&mut self) -> bool {
        self.retire();
        self.admit();
        let changed = self.plan();
        let batch: Vec<_> = self.running.iter().filter_map(Sequence::batch_entry).collect();
        if !batch.is_empty() {
            let started = Instant::now();
            let outputs = self.device.backend().step(&batch);
            self.stats.device_seconds += started.elapsed().as_secs_f64();
            self.stats.steps += 1;
            match outputs {
                Ok(outputs) => {
                    self.report_clamps();
                    let mut outputs = outputs.into_iter().enumerate();
                    for sequence in &mut self.running {
                        let sampled = sequence.advance(&mut outputs, &self.device, &mut self.cache);
                        self.stats.generated_tokens += u64::from(sampled);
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
        self.retire() || changed
    }

    fn report_clamps(&mut self) {
        for index in self.device.backend().clamped_entries() {
            if self.stats.clamps == 0 {
                tracing::warn!("activations passed F16's range and were clamped; replies say when");
            }
            self.stats.clamps += 1;
            let mut planned =
                self.running.iter_mut().filter(|sequence| sequence.batch_entry().is_some());
            planned.nth(index).into_iter().for_each(Sequence::mark_clamped);
        }
    }

    fn fail_running(&mut self, error: &Error) {
        self.running.iter_mut().for_each(|sequence| sequence.end = Some(Err(error.clone())));
    }

    /// Tokens of this step that are left for prompts once each decoding sequence has its one.
    fn prefill_budget(&self) -> usize {
        let step_tokens = self.device.info().options.max_step_tokens;
        match self.running.iter().filter(|sequence| sequence.num_pending_tokens() == 1).count() {
            0 => step_tokens,
            decoding => (step_tokens - decoding).min(self.options.max_mixed_tokens.max(1)),
        }
    }

    /// Starts waiting sequences, in order, while this step has room to work on them. The others
    /// wait, so that they can find the prefixes that these compute in the cache.
    fn admit(&mut self) {
        while let Some(&slot) = self.free_slots.last()
            && let Some(index) =
                self.waiting.iter().position(|sequence| !sequence.is_awaiting_recall())
        {
            let outputs = self.device.info().options.max_outputs();
            let backlog: usize = self
                .running
                .iter()
                .map(|sequence| sequence.num_new_tokens(outputs))
                .filter(|&count| count > 1)
                .sum();
            if backlog >= self.prefill_budget() {
                return;
            }
            let next = &mut self.waiting[index];
            // A page for each running sequence to grow into keeps a newcomer from being preempted
            // at once.
            if !next.allocate_pages(&mut self.cache, self.running.len()) {
                if self.running.is_empty() {
                    next.end = Some(Err(Error::KvExhausted { tokens: next.len() }));
                }
                return;
            }
            if next.cached_tokens.is_none() {
                next.cached_tokens = Some(next.kv.num_computed_tokens);
                self.stats.prompt_tokens += next.kv.tokens.prompt_length() as u64;
                self.stats.cached_tokens += next.kv.num_computed_tokens as u64;
            }
            next.slot = slot;
            self.free_slots.pop();
            self.running.extend(self.waiting.remove(index));
        }
    }

    /// Gives each running sequence a chunk, if there are tokens and pages for it. False if that
    /// changed nothing.
    fn plan(&mut self) -> bool {
        let mut tokens = self.prefill_budget();
        let mut spare_outputs = self.device.info().options.max_outputs() - self.running.len();
        let (mut planned, mut index) = (false, 0);
        while let Some(sequence) = self.running.get_mut(index) {
            let decoding = sequence.num_pending_tokens() == 1;
            let allowed = if decoding { 1 } else { tokens };
            if allowed > 0 && !sequence.is_awaiting_recall() && sequence.end.is_none() {
                match sequence.plan(&mut self.cache, allowed, 1 + spare_outputs) {
                    Plan::Run { tokens: length, outputs } => {
                        tokens -= if decoding { 0 } else { length };
                        spare_outputs -= outputs.saturating_sub(1);
                        planned = true;
                    }
                    Plan::OutOfPages if self.preempt_from(index + 1) => continue,
                    // A sequence that cannot grow keeps its pages and skips this step.
                    Plan::OutOfPages | Plan::Ended => {}
                }
            }
            index += 1;
        }
        let stuck = |sequence: &Sequence| !sequence.is_awaiting_recall() && sequence.end.is_none();
        if planned || self.running.is_empty() || !self.running.iter().all(stuck) {
            return planned;
        }
        // Nothing can run. Preempt even the oldest before dropping virtual KV.
        if self.running.len() > 1 && self.preempt_from(0) {
            return true;
        }
        if self.running.iter_mut().rev().any(|sequence| sequence.shrink_virtual_kv(&mut self.cache))
        {
            self.stats.squeezes += 1;
        } else if let Some(youngest) = self.running.last_mut() {
            youngest.end = Some(Err(Error::KvExhausted { tokens: youngest.len() }));
        }
        true
    }

    /// Sends the youngest sequence from `index` on that can give up its pages back to the queue.
    fn preempt_from(&mut self, index: usize) -> bool {
        let mut younger = self.running.iter_mut().enumerate().skip(index).rev();
        let Some((victim, how)) = younger
            .find_map(|(victim, sequence)| Some((victim, sequence.preempt(&mut self.cache)?)))
        else {
            return false;
        };
        let sequence = self.running.remove(victim);
        self.free_slots.push(sequence.slot);
        self.waiting.push_front(sequence);
        self.stats.preemptions += 1;
        self.stats.spills += u64::from(how == Preempted::Spilled);
        true
    }

    /// Removes the sequences that are over or abandoned, and publishes the load. True if there were
    /// any.
    fn retire(&mut self) -> bool {
        let (max_backlog, now) = (self.options.max_backlog, Instant::now());
        let is_over = |sequence: &mut Sequence| {
            if sequence.end.is_none() && sequence.client.backlog() > max_backlog {
                sequence.end = Some(Err(Error::Stalled(max_backlog)));
            }
            if sequence.end.is_none() && sequence.deadline.is_some_and(|deadline| deadline <= now) {
                sequence.end = Some(Err(Error::Timeout));
            }
            sequence.end.is_some() || sequence.client.is_gone()
        };
        let mut over: Vec<_> = self.running.extract_if(.., is_over).collect();
        for sequence in &mut over {
            sequence.kv.release(&mut self.cache);
            self.free_slots.push(sequence.slot);
        }
        while let Some(index) = self.waiting.iter_mut().position(is_over) {
            over.extend(self.waiting.remove(index));
        }

        let stats = &mut self.stats;
        stats.evicted_tokens += over.iter().map(|sequence| sequence.evicted() as u64).sum::<u64>();
        stats.spilled_bytes = self.cache.spilled_bytes();
        (stats.running, stats.pages_used, stats.pages_total, stats.kv_pressure) =
            (self.running.len(), 0, 0, 0.0);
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
        over.into_iter().for_each(Sequence::close);
        any
    }
}
