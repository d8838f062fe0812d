//! Calls one sequence's gate and controller.

use ws_core::policy::{Controller, Fault, Gate, Message, Tick};
use ws_core::reply::FinishReason;

use crate::{ControlHandle, Error, TraceStep};

/// The log target that gets a line for every step of every sequence.
const STEP_LOG: &str = "ws_engine::step";

pub(crate) struct Guests {
    pub gate: Option<Box<dyn Gate>>,
    pub controller: Option<Box<dyn Controller>>,
}

fn blame(name: &str, fault: Fault) -> Error {
    Error::Guest { name: name.into(), cause: fault.0 }
}

impl Guests {
    pub fn controller_name(&self) -> &str {
        self.controller.as_ref().map_or("controller", |guest| guest.name())
    }

    /// Runs the gate, traces the step, and runs the controller.
    pub fn tick(&mut self, control: &ControlHandle, tick: Tick, forced: bool) -> Result<(), Error> {
        let gate = self.gate.as_mut();
        let gate = gate.map(|gate| gate.open(tick).map_err(|fault| blame(gate.name(), fault)));
        let gate = gate.transpose()?;
        let mut state = control.state();
        let workspace = &mut state.workspace;
        workspace.carried.strength = gate.unwrap_or(workspace.carried.strength);
        if control.is_traced() || tracing::enabled!(target: STEP_LOG, tracing::Level::DEBUG) {
            let step = TraceStep {
                tick,
                forced,
                rewound: false,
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
        let Some(controller) = &mut self.controller else { return Ok(()) };
        controller.step(tick).map_err(|fault| blame(controller.name(), fault))
    }

    /// Makes the controller's last call.
    pub fn finish(&mut self, reason: FinishReason, reply: &Message) -> Result<(), Error> {
        let Some(controller) = &mut self.controller else { return Ok(()) };
        let reason = match reason {
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
            FinishReason::ToolCalls => "tool_calls",
        };
        controller.finish(reason, reply).map_err(|fault| blame(controller.name(), fault))
    }
}
