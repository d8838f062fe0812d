//! A running guest: each call to it is budgeted, checked and recorded here.

use std::sync::Arc;

use wasmtime::component::Resource;
use wasmtime::{PoolConcurrencyLimitError, Result, Store, Trap, UpdateDeadline, bail, ensure};
use ws_engine::BranchEnd;

use crate::bindings::exports::ws::host::{control, curation, gating, lifecycle, search};
use crate::bindings::ws::host::{branches, types};
use crate::call::{Branch, Export, Facts, Imports, Next, Outcome};
use crate::exact::Float;
use crate::linked::{Linked, WorldIndices};
use crate::meter::{Budget, Meter};
use crate::recording::RecordingWriter;
use crate::resources::{EpisodeResource, HitResource};
use crate::state::State;
use crate::util::abbreviate;
use crate::{Admission, Error, Limits};

/// The longest error that a guest can send to a client.
const MAX_MESSAGE_BYTES: usize = 2000;

pub(crate) struct Instance {
    pub name: Arc<str>,
    /// Whether each call is known to take microseconds.
    pub is_trivial: bool,
    /// Whether it imports a function that needs the device.
    pub reads_device: bool,
    limits: Limits,
    store: Store<State>,
    lifecycle: lifecycle::Guest,
    world: World,
}

enum World {
    Control(control::Guest),
    Search(search::Guest),
    Gating(gating::Guest),
    Curation(curation::Guest),
}

impl Instance {
    pub fn new(
        name: Arc<str>,
        linked: &Linked,
        limits: Limits,
        facts: Facts,
    ) -> Result<Self, Error> {
        let mut store = Store::new(linked.pre.engine(), State::new(name.clone(), &limits, facts));
        store.limiter(|state| &mut state.limiter);
        store.set_max_component_handles(limits.resources);
        store.epoch_deadline_callback(|mut store| {
            store.data_mut().meter.tick().map(|()| UpdateDeadline::Continue(1))
        });
        let reads_device = linked.imports_any(&["top", "residual", "lens", "features"]);
        match instantiate(&mut store, linked, &limits) {
            Ok((lifecycle, world)) => {
                Ok(Self { name, is_trivial: false, reads_device, limits, store, lifecycle, world })
            }
            Err(error) if error.is::<PoolConcurrencyLimitError>() => {
                Err(Error::Overloaded(name.to_string()))
            }
            Err(error) => {
                let cause = explain(&error, store.data(), &limits);
                let cause = format!("it cannot be instantiated as a {}: {cause}", linked.kind);
                Err(Error::Failed { name: name.to_string(), cause })
            }
        }
    }

    /// Sets what answers the guest's imports, and where its calls are recorded.
    pub fn connect(&mut self, imports: Box<dyn Imports>, writer: Option<RecordingWriter>) {
        let state = self.store.data_mut();
        (state.imports, state.writer) = (Some(imports), writer);
    }

    pub fn facts(&self) -> Facts {
        self.store.data().facts.clone()
    }

    /// Carries on as `other`, which has repeated this instance's first `calls` calls.
    pub fn replace(&mut self, other: Self, calls: usize) {
        let mut old = std::mem::replace(self, other);
        let (state, old) = (self.store.data_mut(), old.store.data_mut());
        state.wasi.swap_logs(&old.wasi);
        state.writer = old.writer.take();
        state.writer.iter().for_each(|writer| writer.truncate(calls));
    }

    /// Records from here on in a copy of `original`'s recording.
    pub fn fork_recording(&mut self, original: &Self) {
        self.store.data_mut().writer =
            original.store.data().writer.as_ref().map(RecordingWriter::fork);
    }

    /// Makes its recording the request's, since its branch is the reply.
    pub fn keep_recording(&self) {
        self.store.data().writer.iter().for_each(RecordingWriter::keep);
    }

    pub fn invoke(&mut self, export: &Export) -> Outcome {
        let outcome = self.call(export).unwrap_or_else(|error| {
            tracing::debug!(guest = &*self.name, "{error:?}");
            let cause = explain(&error, self.store.data(), &self.limits);
            Outcome::Fault(format!("in `{}`: {cause}", export.name()))
        });
        if let Some(writer) = &mut self.store.data_mut().writer {
            writer.export(export, &outcome);
        }
        outcome
    }

    fn call(&mut self, export: &Export) -> Result<Outcome> {
        let store = &mut self.store;
        let budget = match export {
            Export::Start { .. } => Budget::start(&self.limits),
            Export::Explore(branches) => Budget::step(&self.limits).times(branches.len() as u64),
            _ => Budget::step(&self.limits),
        };
        reset_budget(store, budget)?;
        let outcome = match (export, &self.world) {
            (Export::Start { options }, _) => {
                match self.lifecycle.call_start(&mut *store, options)? {
                    Ok(()) => Outcome::Done,
                    Err(message) => Outcome::Refused(abbreviate(message, MAX_MESSAGE_BYTES)),
                }
            }
            (Export::Step(now), World::Control(guest)) => {
                guest.call_step(&mut *store, tick(now))?;
                Outcome::Done
            }
            (Export::Finish { reason, reply }, World::Control(guest)) => {
                store.data_mut().reply = Some(reply.clone());
                guest.call_finish(&mut *store, reason)?;
                Outcome::Done
            }
            (Export::Explore(branches), World::Search(guest)) => {
                guest
                    .call_explore(&mut *store, &branches.iter().map(branch).collect::<Vec<_>>())?;
                Outcome::Done
            }
            (Export::Finish { reason, reply }, World::Search(guest)) => {
                store.data_mut().reply = Some(reply.clone());
                guest.call_finish(&mut *store, reason)?;
                Outcome::Done
            }
            (Export::Open(now), World::Gating(guest)) => {
                let gating::Strength { kv, residual } = guest.call_open(&mut *store, tick(now))?;
                ensure!(
                    (0.0..=1.0).contains(&kv) && (0.0..=1.0).contains(&residual),
                    "expected strengths from 0 to 1, found {kv} and {residual}"
                );
                Outcome::Strength { kv: Float(kv), residual: Float(residual) }
            }
            (_, World::Curation(guest)) => call_policy(store, guest, export)?,
            _ => bail!("it is not an export of this guest's world"),
        };
        store.data().meter.check()?;
        Ok(outcome)
    }
}

fn tick(now: &ws_core::policy::Tick) -> types::Tick {
    types::Tick { step: now.step, token: now.token, logprob: now.logprob, entropy: now.entropy }
}

fn branch(Branch { id, length, logprob, next }: &Branch) -> branches::Branch {
    let next = match next {
        Next::Drawn(now) => branches::Next::Drawn(tick(now)),
        Next::Ended(BranchEnd::Stop) => branches::Next::Ended(branches::Ending::Stop),
        Next::Ended(BranchEnd::Length) => branches::Next::Ended(branches::Ending::Length),
        Next::Ended(BranchEnd::Halt) => branches::Next::Ended(branches::Ending::Halt),
    };
    branches::Branch { id: *id, length: *length, logprob: logprob.0, next }
}

fn reset_budget(store: &mut Store<State>, budget: Budget) -> Result<()> {
    let meter = Meter::new(budget);
    // Stops an oversized argument before it is copied out of the guest.
    store.set_hostcall_fuel(meter.bytes_left());
    store.data_mut().meter = meter;
    store.set_epoch_deadline(1);
    store.set_fuel(budget.fuel)
}

fn instantiate(
    store: &mut Store<State>,
    linked: &Linked,
    limits: &Limits,
) -> Result<(lifecycle::Guest, World)> {
    reset_budget(store, Budget::start(limits))?;
    let instance = linked.pre.instantiate(&mut *store)?;
    let world = match &linked.world {
        WorldIndices::Control(indices) => World::Control(indices.load(&mut *store, &instance)?),
        WorldIndices::Search(indices) => World::Search(indices.load(&mut *store, &instance)?),
        WorldIndices::Gating(indices) => World::Gating(indices.load(&mut *store, &instance)?),
        WorldIndices::Curation(indices) => World::Curation(indices.load(&mut *store, &instance)?),
    };
    Ok((linked.lifecycle.load(store, &instance)?, world))
}

fn call_policy(
    store: &mut Store<State>,
    guest: &curation::Guest,
    export: &Export,
) -> Result<Outcome> {
    let finite = |value: f32| -> Result<f32> {
        ensure!(value.is_finite(), "expected a finite number, found {value}");
        Ok(value)
    };
    let score = match export {
        Export::Weigh(found) => {
            lend(store, HitResource(found.clone()), |store, hit| guest.call_weigh(store, hit))?
        }
        Export::Worth(stored) => {
            let stored = EpisodeResource(Arc::new(stored.clone()));
            lend(store, stored, |store, episode| guest.call_worth(store, episode))?
        }
        Export::Admit { proposed, nearest } => {
            let table = &mut store.data_mut().table;
            let hits = nearest.iter().map(|hit| table.push(HitResource(hit.clone())));
            let hits = hits.collect::<Result<Vec<_>, _>>()?;
            let proposed = EpisodeResource(Arc::new(proposed.clone()));
            let answer = lend(store, proposed, |store, lent| guest.call_admit(store, lent, &hits))?;
            let Some(curation::Admission { importance, supersedes }) = answer else {
                return Ok(Outcome::Admission(None));
            };
            if let Some(index) = supersedes.iter().find(|&&index| index as usize >= hits.len()) {
                bail!("expected to supersede an index below {}, found {index}", hits.len());
            }
            let admission = Admission { importance: finite(importance)?, supersedes };
            return Ok(Outcome::Admission(Some(admission)));
        }
        _ => bail!("it is not an export of a memory policy"),
    };
    Ok(Outcome::Score(Float(finite(score)?)))
}

/// Gives `call` a borrowed handle on `value`.
fn lend<T: Send + 'static, R>(
    store: &mut Store<State>,
    value: T,
    call: impl FnOnce(&mut Store<State>, Resource<T>) -> Result<R>,
) -> Result<R> {
    let owned = store.data_mut().table.push(value)?;
    let result = call(store, Resource::new_borrow(owned.rep()))?;
    store.data_mut().table.delete(owned)?;
    Ok(result)
}

/// What went wrong, in the guest author's terms, with the key of any limit that it met.
fn explain(error: &wasmtime::Error, state: &State, limits: &Limits) -> String {
    let Budget { phase, fuel, .. } = state.meter.budget;
    match error.downcast_ref::<Trap>() {
        Some(Trap::OutOfFuel) => {
            format!("it used more than {fuel} units of fuel (guests.limits.{phase}_fuel)")
        }
        Some(Trap::UnreachableCodeReached) => match &state.panic {
            Some(message) => abbreviate(format!("it panicked: {message}"), MAX_MESSAGE_BYTES),
            None => "it panicked or trapped (`unreachable`)".into(),
        },
        Some(trap) => trap.to_string(),
        None => {
            // wasmtime has no public types for these two errors.
            let cause = error.root_cause().to_string();
            if cause.contains("fuel allocated for hostcalls") {
                state.meter.too_much_data()
            } else if cause.contains("store handle limit") {
                format!("it held more than {} handles (guests.limits.resources)", limits.resources)
            } else {
                abbreviate(cause, MAX_MESSAGE_BYTES)
            }
        }
    }
}
