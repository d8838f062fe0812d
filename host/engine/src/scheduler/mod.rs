//! The step loop: admit, plan, run the forward pass, sample, tick, retire.

mod plan;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use ws_core::{BackendError, SamplingMetadata, lock};

use crate::cache::KvCache;
use crate::channel::{EngineCommand, EventSender};
use crate::device::Device;
use crate::draft::{StepCost, StepLoad};
use crate::group::SequenceGroup;
use crate::sequence::{Offsets, Sequence, StepOutputs};
use crate::stats::SharedStats;
use crate::workers::{Workers, is_quick};
use crate::{EngineOptions, Error, Request, Stats};

/// Between steps, guests may delay the batch by a step's time divided by this.
const LOCKSTEP_SHARE: u32 = 8;
/// The same while the device works.
const OVERLAPPED_SHARE: u32 = 2;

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
    cost: StepCost,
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
            cost: StepCost::new(device.info()),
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
                let (options, engine) = (&self.options, self.commands.clone());
                let group = SequenceGroup::new(self.arrivals, family, request, options, engine);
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
        self.collect(None);
        self.retire();
        self.admit();
        let changed = self.plan();
        if let Err(error) = self.run_batch() {
            tracing::error!(%error, "a step failed");
            // A CUDA error is sticky: only a new process can use the device again.
            if matches!(error, BackendError::Device(_)) {
                self.shared.failure.get_or_init(|| error.clone());
            }
            self.fail_running(&error.into());
        }
        self.defer();
        let ran_guests = self.run_guests(None);
        self.retire() || changed || ran_guests
    }

    fn sequences(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.running.iter_mut().flat_map(|group| &mut group.branches)
    }

    /// Runs the planned chunks, if there are any, and gives each sequence its outputs.
    fn run_batch(&mut self) -> Result<(), BackendError> {
        let mut totals = Offsets::default();
        self.sequences().for_each(|sequence| sequence.place_chunks(&mut totals));
        if totals.entry == 0 {
            return Ok(());
        }
        self.stats.steps += 1;
        self.running.iter_mut().for_each(|group| group.last_step = self.stats.steps);
        let sequences = self.running.iter().flat_map(|group| &group.branches);
        let batch: Vec<_> = sequences.flat_map(Sequence::batch_entries).collect();
        let started = Instant::now();
        self.device.forward(&batch)?;

        self.run_guests(Some(self.stats.steps));
        // A pass that has been dropped meanwhile samples nothing.
        let mut rules = vec![SamplingMetadata::forced(0); totals.sample];
        self.sequences().for_each(|sequence| sequence.write_rules(&mut rules));
        let outputs = self.device.backend().sample(&rules)?;
        self.step_time = started.elapsed();
        self.stats.device_seconds += self.step_time.as_secs_f64();

        let clamped = self.device.backend().clamped_entries();
        if self.stats.clamps == 0 && !clamped.is_empty() {
            tracing::warn!("activations passed F16's range and were clamped; replies say when");
        }
        self.stats.clamps += clamped.len() as u64;
        let outputs = StepOutputs { device: &self.device, outputs, clamped };
        for group in &mut self.running {
            self.stats.generated_tokens += group.advance(&outputs, &mut self.cache) as u64;
        }
        Ok(())
    }

    /// Leaves the drawn tokens that can wait for their guests to the next forward pass. None does when
    /// pages are short, since its request could not be preempted.
    fn defer(&mut self) {
        let rows = self.slots_taken();
        if !self.options.overlap || !self.cache.has_spare(2 * rows) {
            return;
        }
        let room = self.device.info().options.max_outputs() - rows;
        let (load, share) =
            (StepLoad { rows, useful: rows as f32, room }, self.step_time / OVERLAPPED_SHARE);
        for group in self.running.iter_mut().filter(|group| is_quick(group, share)) {
            group.leading().defer(&self.cost, load);
        }
    }

    /// Runs the guests that are due, and waits for those that are quick. True if any was due.
    fn run_guests(&mut self, under_way: Option<u64>) -> bool {
        let mut any = false;
        for group in self.running.iter_mut().filter(|group| group.wants_guests()) {
            any = true;
            if group.has_trivial_guests() {
                group.run_guests();
                group.settle(&mut self.cache);
            }
        }
        let due = self.running.extract_if(.., |group| group.wants_guests());
        let share = if under_way.is_some() { OVERLAPPED_SHARE } else { LOCKSTEP_SHARE };
        self.workers.run(due.collect(), self.step_time / share);
        self.collect(under_way) || any
    }

    /// Takes back the requests whose guests have returned. True if there were any. One that has
    /// missed the end of its step runs that pass again.
    fn collect(&mut self, under_way: Option<u64>) -> bool {
        let mut returned = self.workers.collect();
        if returned.is_empty() {
            return false;
        }
        for group in &mut returned {
            if under_way != Some(group.last_step) {
                group.leading().drop_lookahead();
            }
            group.settle(&mut self.cache);
        }
        self.running.append(&mut returned);
        self.running.sort_by_key(|group| group.arrival);
        true
    }

    fn fail_running(&mut self, error: &Error) {
        self.running.iter_mut().for_each(|group| group.fail(error.clone()));
    }

    /// Removes the requests that are over or abandoned, and publishes the load. True if there were
    /// any.
    fn retire(&mut self) -> bool {
        let (max_backlog, now) = (self.options.max_backlog, Instant::now());
        let is_over = |group: &mut SequenceGroup| group.is_over(max_backlog, now);
        let verified = self.running.iter_mut().map(|group| std::mem::take(&mut group.verified));
        let verified = verified.sum::<usize>() as u64;
        self.stats.verified_tokens += verified;
        self.stats.generated_tokens += verified;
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
