//! The imports that tell a guest what the reply is, and let it refuse a call.

use ws_core::policy::Fault;
use ws_core::reply::{FinishedCall, Place};

use super::{ControlHandle, fault};

impl ControlHandle {
    /// The parts of the reply that the token being handled, and the next text, belong to.
    pub fn place(&self) -> Place {
        self.state().current.as_ref().map(|now| now.place).unwrap_or_default()
    }

    /// Keeps each call from the client until it is finished, and this guest has seen it.
    pub fn review_calls(&self) -> Result<(), Fault> {
        let mut state = self.act("review-calls");
        if state.started {
            return fault("review-calls: it can only be called in `start`".into());
        }
        let member = &mut state.chain.members[self.member];
        if member.is_searcher {
            return fault("review-calls: a search sees a token before it is parsed".into());
        }
        member.reviews_calls = true;
        Ok(())
    }

    /// The calls that the token being handled finishes.
    pub fn finished_calls(&self) -> Vec<FinishedCall> {
        self.state().current.as_ref().map(|now| now.finished_calls.clone()).unwrap_or_default()
    }

    /// Ends the turn without one of those calls, or any later one.
    pub fn refuse(&self, index: usize, reason: String) -> Result<(), Fault> {
        if !self.state().chain.members[self.member].reviews_calls {
            return fault("refuse: call `review-calls` in `start` first".into());
        }
        if !self.finished_calls().iter().any(|call| call.index == index) {
            return fault(format!("refuse: this token does not finish call {index}"));
        }
        self.end_turn("refuse", reason);
        let mut state = self.state();
        let refused = &mut state.chain.members[self.member].refused_call;
        *refused = Some(refused.map_or(index, |earlier| earlier.min(index)));
        Ok(())
    }
}
