//! Stores one prompt's turn when its request ends, or when its client leaves.

use std::mem::take;

use tokio::runtime::Handle;
use ws_core::reply::Delta;
use ws_engine::{Outcome, Proposal};
use ws_runtime::recall::{self, Session};

/// Gathers what a prompt's choices add to memory. Dropping it stores the turn in the background.
pub struct TurnWriter {
    /// None once the turn is stored or discarded.
    session: Option<Session>,
    /// Whether the client gets the reply as it is written, rather than at its end.
    is_streamed: bool,
    /// These two are the first choice's.
    reply: String,
    snapshot: Vec<f32>,
    proposals: Vec<Proposal>,
}

impl TurnWriter {
    pub fn new(session: Session, is_streamed: bool) -> Self {
        let (reply, snapshot, proposals) = Default::default();
        Self { session: Some(session), is_streamed, reply, snapshot, proposals }
    }

    /// Takes text of the first choice that is on its way to the client.
    pub fn send(&mut self, deltas: &[Delta]) {
        for delta in deltas {
            if let Delta::Content(text) = delta {
                self.reply.push_str(text);
            }
        }
    }

    pub fn end_choice(&mut self, is_first: bool, outcome: &mut Outcome) {
        self.proposals.append(&mut outcome.proposals);
        if is_first {
            self.snapshot = take(&mut outcome.snapshot);
        }
    }

    /// Stores the turn, and returns how many episodes that made. It blocks.
    pub fn commit(&mut self) -> Result<usize, recall::Error> {
        let Some(session) = self.session.take() else { return Ok(0) };
        session.commit(&self.reply, Some(&self.snapshot), take(&mut self.proposals))
    }

    /// Stores nothing. A client that gets an error will send its turn again.
    pub fn discard(&mut self) {
        self.session = None;
    }
}

impl Drop for TurnWriter {
    fn drop(&mut self) {
        let Some((session, runtime)) = self.session.take().zip(Handle::try_current().ok()) else {
            return;
        };
        let reply = if self.is_streamed { take(&mut self.reply) } else { String::new() };
        runtime.spawn_blocking(move || {
            if let Err(error) = session.commit(&reply, None, Vec::new()) {
                tracing::warn!(%error, "cannot store the turn of a client that left");
            }
        });
    }
}
