//! A guest that can be taken back when another one rewinds, and copied when another one forks.
//!
//! wasmtime cannot copy a component's state. But a guest is deterministic, so a new instance that is
//! given the same calls and the same answers ends up in the same state.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ws_core::lock;
use ws_core::policy::{Fault, Message, Strength, Tick};
use ws_engine::{ControlHandle, Controller, Gate};

use crate::call::{Call, Export, Imports, Outcome, Value};
use crate::instance::Instance;
use crate::limits::mib;
use crate::live::LiveImports;
use crate::meter::thread_time;
use crate::{Guest, Limits};

/// The calls to one instance, and the answers that it could not be given again.
#[derive(Clone)]
pub(crate) struct Journal {
    /// Each with how many answers, and how many bytes, came before it.
    calls: Vec<(Export, usize, usize)>,
    answers: Vec<Arc<Value>>,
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

    /// Removes the latest tick of `step` and all that followed.
    fn cut(&mut self, step: u32) {
        let is_tick = |export: &Export| export.tick().is_some_and(|tick| tick.step == step);
        if let Some(index) = self.calls.iter().rposition(|entry| is_tick(&entry.0)) {
            self.answers.truncate(self.calls[index].1);
            self.bytes = self.calls[index].2;
            self.calls.truncate(index);
        }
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
                let answer = journal.answers.get(*next - 1).map(|answer| Value::clone(answer));
                answer.ok_or_else(|| Fault("it did not repeat its own run".into()))
            }
            Some(_) if !call.is_constant() => Ok(Value::Nothing),
            _ => {
                let value = self.live.answer(call, max_bytes)?;
                if is_kept && journal.has_room(size_of::<Value>() + value.size()) {
                    journal.answers.push(value.clone().into());
                }
                Ok(value)
            }
        }
    }
}

pub(crate) struct Journaled {
    pub guest: Arc<Guest>,
    pub instance: Instance,
    pub imports: JournaledImports,
}

impl Journaled {
    /// A new instance that has repeated the calls in the journal of `imports`, and their number.
    /// `purpose` completes "it cannot be".
    fn replay(
        &self,
        imports: &JournaledImports,
        purpose: &str,
    ) -> Result<(Instance, usize), Fault> {
        let (began, limits) = (thread_time(), self.guest.limits);
        let calls = lock(&imports.journal).calls.clone();
        if calls.is_empty() {
            return Err(Fault(format!(
                "it has read more than {} MiB, and so cannot be {purpose} (guests.limits.journal_mib)",
                limits.journal_mib
            )));
        }
        // What it logged the first time is not logged again.
        let silent = Limits { log_kib: 0, ..limits };
        let instance = (self.guest.program.linked()).and_then(|linked| {
            Instance::new(self.guest.name.clone(), linked, silent, self.instance.facts())
        });
        let mut instance = instance.map_err(|error| Fault(error.to_string()))?;
        instance.connect(Box::new(imports.clone()), None);
        lock(&imports.journal).next = Some(0);
        for (index, (export, ..)) in calls.iter().enumerate() {
            if let Outcome::Fault(cause) = instance.invoke(export) {
                return Err(Fault(cause));
            }
            // Reading this clock costs about as much as a call.
            if index % 16 == 0
                && thread_time() - began > Duration::from_millis(limits.step_timeout_ms)
            {
                return Err(Fault(format!(
                    "it cannot be {purpose}, since repeating its calls took more than {} ms \
                     (guests.limits.step_timeout_ms)",
                    limits.step_timeout_ms
                )));
            }
        }
        lock(&imports.journal).next = None;
        Ok((instance, calls.len()))
    }

    fn copy(&self, branch: &ControlHandle) -> Result<Self, Fault> {
        let JournaledImports { live, journal } = &self.imports;
        let imports = JournaledImports {
            live: LiveImports { control: live.control.on(branch), ..live.clone() },
            journal: Arc::new(Mutex::new(lock(journal).clone())),
        };
        let (mut instance, _) = self.replay(&imports, "copied for another branch")?;
        instance.fork_recording(&self.instance);
        Ok(Self { guest: self.guest.clone(), instance, imports })
    }
}

impl Controller for Journaled {
    fn name(&self) -> &str {
        self.guest.name()
    }

    fn step(&mut self, now: Tick) -> Result<(), Fault> {
        lock(&self.imports.journal).begin(Export::Step(now));
        self.instance.step(now)
    }

    fn finish(&mut self, reason: &str, reply: &Message) -> Result<(), Fault> {
        self.instance.keep_recording();
        Controller::finish(&mut self.instance, reason, reply)
    }

    fn take_back(&mut self, step: u32) -> Result<(), Fault> {
        lock(&self.imports.journal).cut(step);
        let (instance, calls) =
            self.replay(&self.imports, "taken back after another guest's rewind")?;
        self.instance.replace(instance, calls);
        Ok(())
    }

    fn fork(&self, branch: &ControlHandle) -> Result<Box<dyn Controller>, Fault> {
        Ok(Box::new(self.copy(branch)?))
    }

    fn reads_device(&self) -> bool {
        self.instance.reads_device
    }
}

impl Gate for Journaled {
    fn name(&self) -> &str {
        self.guest.name()
    }

    fn open(&mut self, now: Tick) -> Result<Strength, Fault> {
        lock(&self.imports.journal).begin(Export::Open(now));
        self.instance.open(now)
    }

    fn finish(&mut self) {
        self.instance.keep_recording();
    }

    fn fork(&self, branch: &ControlHandle) -> Result<Box<dyn Gate>, Fault> {
        Ok(Box::new(self.copy(branch)?))
    }
}
