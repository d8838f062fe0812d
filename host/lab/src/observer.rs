//! A controller that reads each step and changes nothing.

use ws_core::policy::{Fault, Message, Tick};
use ws_engine::Controller;

/// Calls `on_step` at each step.
pub struct Observer<F> {
    pub name: &'static str,
    pub on_step: F,
}

impl<F: FnMut(Tick) -> Result<(), Fault> + Send> Controller for Observer<F> {
    fn name(&self) -> &str {
        self.name
    }

    fn step(&mut self, now: Tick) -> Result<(), Fault> {
        (self.on_step)(now)
    }

    fn finish(&mut self, _reason: &str, _reply: &Message) -> Result<(), Fault> {
        Ok(())
    }
}
