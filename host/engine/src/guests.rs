//! Calls one sequence's gate and controllers.

use std::mem::take;

use ws_core::policy::{Fault, Message, Tick};
use ws_core::reply::{Place, Section};

use crate::control::{StepKind, StepView};
use crate::device::OutputReader;
use crate::tokens::SequenceTokens;
use crate::workspace_step::uses_adapter;
use crate::{ControlHandle, Controller, Error, Finish, Gate, TraceStep};

/// The log target that gets a line for every step of every sequence.
const STEP_LOG: &str = "ws_engine::step";

/// One controller of a chain.
pub struct Link {
    /// The handle that it was started on.
    pub control: ControlHandle,
    /// The guest.
    pub controller: Box<dyn Controller>,
}

impl Link {
    fn call(
        &mut self,
        call: impl FnOnce(&mut dyn Controller) -> Result<(), Fault>,
    ) -> Result<(), Error> {
        call(&mut *self.controller)
            .map_err(|fault| self.control.blame(self.controller.name(), fault))
    }

    /// Whether it gets the tick of a token with which an earlier guest has ended the turn.
    fn is_guard(&self) -> bool {
        self.control.is_required()
            || self.control.state().chain.members[self.control.member()].reviews_calls
    }

    fn fork(&self, branch: &ControlHandle) -> Result<Self, Error> {
        let blame = |fault| self.control.blame(self.controller.name(), fault);
        let controller = self.controller.fork(branch).map_err(blame)?;
        Ok(Self { control: self.control.on(branch), controller })
    }
}

pub(crate) struct Guests {
    pub gate: Option<Box<dyn Gate>>,
    pub controllers: Vec<Link>,
}

impl Guests {
    pub fn are_trivial(&self) -> bool {
        self.gate.iter().all(|gate| gate.is_trivial())
            && self.controllers.iter().all(|link| link.controller.is_trivial())
    }

    pub fn read_device(&self) -> bool {
        self.gate.iter().any(|gate| gate.reads_device())
            || self.controllers.iter().any(|link| link.controller.reads_device())
    }

    /// Copies of them all, which act on `branch`.
    pub fn fork(&self, branch: &ControlHandle) -> Result<Self, Error> {
        let gate = self.gate.as_ref();
        let gate =
            gate.map(|gate| gate.fork(branch).map_err(|fault| branch.blame(gate.name(), fault)));
        let controllers = self.controllers.iter().map(|link| link.fork(branch));
        Ok(Self { gate: gate.transpose()?, controllers: controllers.collect::<Result<_, _>>()? })
    }

    /// Runs the gate, traces the step, and runs the controllers.
    pub fn tick(&mut self, control: &ControlHandle, tick: Tick, forced: bool) -> Result<(), Error> {
        let gate = self.gate.as_mut();
        let gate =
            gate.map(|gate| gate.open(tick).map_err(|fault| control.blame(gate.name(), fault)));
        let gate = gate.transpose()?;
        let mut state = control.state();
        if self.controllers.len() > 1 {
            state.chain.checkpoint();
        }
        if let Some(member) = state.chain.forcing().filter(|_| forced) {
            member.settings.forced.pop_front();
        }
        let actions = take(&mut state.early_actions);
        let is_moved = gate.is_some_and(|gate| gate != state.workspace.carried.strength);
        state.chain.stale.workspace |= is_moved && uses_adapter(control);
        let workspace = &mut state.workspace;
        workspace.carried.strength = gate.unwrap_or(workspace.carried.strength);
        if control.is_traced() || tracing::enabled!(target: STEP_LOG, tracing::Level::DEBUG) {
            let step = TraceStep {
                tick,
                forced,
                rewound: false,
                actions,
                gate,
                write_norms: workspace.output.write_norms.clone(),
                kv_norms: workspace.output.kv_norms.clone(),
                slot_drift: workspace.drift(control.workspace()),
                recalled_entries: workspace.entries.0,
                synthesised_entries: workspace.entries.1,
                memory_hits: workspace.memory_hits,
            };
            // The token is left out, so that the log holds none of the text.
            tracing::debug!(
                target: STEP_LOG, seed = control.seed(), step = tick.step, entropy = tick.entropy, ?gate,
                write_norms = ?step.write_norms, kv_norms = ?step.kv_norms, recalled_entries = step.recalled_entries,
                synthesised_entries = step.synthesised_entries, memory_hits = step.memory_hits, "step"
            );
            state.trace.steps.extend(control.is_traced().then_some(step));
        }
        drop(state);
        self.tick_controllers(control, tick)
    }

    /// After a guest ends the turn only guards get the tick, and after a rewind none does.
    fn tick_controllers(&mut self, control: &ControlHandle, tick: Tick) -> Result<(), Error> {
        // The controllers from here on are skipped, unless they are guards.
        let mut skipped_from = usize::MAX;
        for index in 0..self.controllers.len() {
            let link = &mut self.controllers[index];
            if index >= skipped_from && !link.is_guard() {
                continue;
            }
            link.call(|guest| guest.step(tick))?;
            let state = control.state();
            let undone = state.chain.rewind as u32;
            if state.chain.members[link.control.member()].finish.is_some() {
                skipped_from = skipped_from.min(index + 1);
            }
            drop(state);
            if undone == 0 {
                continue;
            }
            for (other, link) in self.controllers.iter_mut().enumerate() {
                let has_ticked = other < index && (other < skipped_from || link.is_guard());
                if other != index && (has_ticked || undone > 1) {
                    link.call(|guest| guest.take_back(tick.step + 1 - undone))?;
                }
            }
            break;
        }
        Ok(())
    }

    /// Shows the question that a member ends the turn with to the required guests, as ticks after
    /// the reply. If one objects, the turn ends without the question.
    pub fn review(
        &mut self,
        control: &ControlHandle,
        (asker, finish): (usize, Finish),
        tokens: &mut SequenceTokens,
        output: Option<OutputReader>,
    ) -> Result<Finish, Error> {
        let question = control.state().questions.remove(&asker);
        let (Finish::Asked(_), Some(question)) = (&finish, question) else { return Ok(finish) };
        let reviewers = self.controllers.iter_mut().filter(|link| link.control.is_required());
        for link in reviewers.filter(|link| link.control.member() != asker) {
            let (first, mut objects) = (tokens.num_generated(), false);
            for (shown, &token) in question.iter().enumerate() {
                tokens.push(token);
                let (step, unsent) = ((first + shown) as u32, shown + 1);
                let view = StepView {
                    kind: StepKind::Question,
                    step,
                    output: output.clone(),
                    unsent,
                    place: Place { token: Some(Section::Content), next: Some(Section::Content) },
                    finished_calls: Vec::new(),
                };
                let tick = Tick { step, token, logprob: 0.0, entropy: 0.0 };
                control.lend(tokens, Some(view), || link.call(|guest| guest.step(tick)))?;
                let commands = control.take_commands();
                objects = commands.rewind > 0 || commands.finish.is_some();
                if objects {
                    break;
                }
            }
            tokens.rewind(tokens.num_generated() - first);
            if objects {
                let name = link.controller.name();
                return Ok(Finish::Halted(format!(
                    "the required guest `{name}` refused a question"
                )));
            }
        }
        Ok(finish)
    }

    /// Makes each guest's last call.
    pub fn finish(&mut self, reason: &str, reply: &Message) -> Result<(), Error> {
        self.gate.iter_mut().for_each(|gate| gate.finish());
        let mut links = self.controllers.iter_mut();
        links.try_for_each(|link| link.call(|guest| guest.finish(reason, reply)))
    }
}
