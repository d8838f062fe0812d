//! A controller that can be taken back to an earlier step, when another guest rewinds.
//!
//! wasmtime cannot copy a component's state. But a guest is deterministic, so a new instance that is
//! given the same calls and the same answers ends up in the same state.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ws_core::lock;
use ws_core::policy::{Controller, Fault, Message, Tick};

use crate::call::{Call, Export, Imports, Value};
use crate::instance::Instance;
use crate::limits::mib;
use crate::live::LiveImports;
use crate::{Guest, Limits};

/// The calls to one instance, and the answers that it could not be given again.
pub(crate) struct Journal {
    /// Each with how many answers, and how many bytes, came before it.
    calls: Vec<(Export, usize, usize)>,
    answers: Vec<Value>,
    bytes: usize,
    limit: usize,
    /// During a replay, the index of the next answer.
    next: Option<usize>,
}

impl Journal {
    /// The journal of an instance that is about to be started with `start`.
    pub fn new(start: Export, limits: &Limits) -> Arc<Mutex<Self>> {
        let (calls, limit) = (vec![(start, 0, 0)], mib(limits.journal_mib));
        Arc::new(Mutex::new(Self { calls, answers: Vec::new(), bytes: 0, limit, next: None }))
    }

    /// Counts an entry. One that does not fit ends the journal, and frees it.
    fn has_room(&mut self, bytes: usize) -> bool {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > self.limit {
            (self.calls, self.answers) = Default::default();
        }
        self.bytes <= self.limit
    }

    fn begin(&mut self, export: Export) {
        let entry = (export, self.answers.len(), self.bytes);
        if self.has_room(size_of_val(&entry)) {
            self.calls.push(entry);
        }
    }

    /// Removes the latest tick of `step` and all that followed. Returns the calls that are left.
    fn cut(&mut self, step: u32) -> Option<Vec<Export>> {
        let is_tick = |export: &Export| export.tick().is_some_and(|tick| tick.step == step);
        let index = self.calls.iter().rposition(|entry| is_tick(&entry.0))?;
        let (_, answers, bytes) = self.calls.drain(index..).next()?;
        self.answers.truncate(answers);
        self.bytes = bytes;
        Some(self.calls.iter().map(|entry| entry.0.clone()).collect())
    }
}

#[derive(Clone)]
pub(crate) struct JournaledImports {
    pub live: LiveImports,
    pub journal: Arc<Mutex<Journal>>,
}

impl Imports for JournaledImports {
    fn answer(&mut self, call: Call, max_bytes: usize) -> Result<Value, Fault> {
        let journal = &mut *lock(&self.journal);
        let is_kept = call.is_observation() || matches!(call, Call::Rewind(_));
        match &mut journal.next {
            Some(next) if is_kept => {
                *next += 1;
                let answer = journal.answers.get(*next - 1).cloned();
                answer.ok_or_else(|| Fault("it did not repeat its own run".into()))
            }
            Some(_) if !call.is_constant() => Ok(Value::Nothing),
            _ => {
                let value = self.live.answer(call, max_bytes)?;
                if is_kept && journal.has_room(size_of::<Value>() + value.size()) {
                    journal.answers.push(value.clone());
                }
                Ok(value)
            }
        }
    }
}

pub(crate) struct JournaledController {
    pub guest: Arc<Guest>,
    pub instance: Instance,
    pub imports: JournaledImports,
}

impl JournaledController {
    fn replay(&self, calls: &[Export]) -> Result<Instance, Fault> {
        let (began, limits) = (Instant::now(), self.guest.limits);
        // What it logged the first time is not logged again.
        let silent = Limits { log_kib: 0, ..limits };
        let instance = (self.guest.program.linked()).and_then(|linked| {
            Instance::new(self.guest.name.clone(), linked, silent, self.instance.facts())
        });
        let mut instance = instance.map_err(|error| Fault(error.to_string()))?;
        instance.connect(Box::new(self.imports.clone()), None);
        for export in calls {
            instance.invoke(export).done()?;
            if began.elapsed() > Duration::from_millis(limits.step_timeout_ms) {
                return Err(Fault(format!(
                    "taking it back after another guest's rewind took more than {} ms \
                     (guests.limits.step_timeout_ms)",
                    limits.step_timeout_ms
                )));
            }
        }
        Ok(instance)
    }
}

impl Controller for JournaledController {
    fn name(&self) -> &str {
        self.guest.name()
    }

    fn step(&mut self, now: Tick) -> Result<(), Fault> {
        lock(&self.imports.journal).begin(Export::Step(now));
        self.instance.step(now)
    }

    fn take_back(&mut self, step: u32) -> Result<(), Fault> {
        let journal = &self.imports.journal;
        let calls = lock(journal).cut(step).ok_or_else(|| {
            Fault(format!(
                "it has read more than {} MiB, and so cannot be taken back after another guest's \
                 rewind (guests.limits.journal_mib)",
                self.guest.limits.journal_mib
            ))
        })?;
        lock(journal).next = Some(0);
        let instance = self.replay(&calls)?;
        lock(journal).next = None;
        self.instance.replace(instance, calls.len());
        Ok(())
    }

    fn finish(&mut self, reason: &str, reply: &Message) -> Result<(), Fault> {
        self.instance.finish(reason, reply)
    }
}
