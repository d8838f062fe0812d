//! The channels to and from the engine's thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::{Error, Event, Outcome, Request, TokenLogprob};

/// The events of one request. Dropping it cancels the request, wherever it is.
pub struct Generation {
    events: UnboundedReceiver<Event>,
    backlog: Arc<AtomicUsize>,
}

impl Generation {
    fn taken(&self, event: Option<Event>) -> Event {
        let Some(event) = event else { return Event::Failed(Error::Stopped) };
        self.backlog.fetch_sub(1, Ordering::Relaxed);
        event
    }

    /// Waits for the next event. It is cancel-safe.
    pub async fn next(&mut self) -> Event {
        let event = self.events.recv().await;
        self.taken(event)
    }

    /// Waits for the next event, on a thread outside an async runtime.
    pub fn blocking_next(&mut self) -> Event {
        let event = self.events.blocking_recv();
        self.taken(event)
    }

    /// Blocks until the request ends, and passes each token to `on_token`.
    pub fn wait(mut self, mut on_token: impl FnMut(TokenLogprob)) -> Result<Outcome, Error> {
        loop {
            match self.blocking_next() {
                Event::Prompt(_) => {}
                Event::Token(token, _) => on_token(token),
                Event::Finished(outcome) => return Ok(*outcome),
                Event::Failed(error) => return Err(error),
            }
        }
    }
}

/// The engine's end of a [`Generation`].
pub(crate) struct EventSender {
    events: UnboundedSender<Event>,
    backlog: Arc<AtomicUsize>,
}

impl EventSender {
    pub fn new() -> (Self, Generation) {
        let ((sender, events), backlog) = (unbounded_channel(), Arc::<AtomicUsize>::default());
        (Self { events: sender, backlog: backlog.clone() }, Generation { events, backlog })
    }

    pub fn send(&self, event: Event) {
        self.backlog.fetch_add(1, Ordering::Relaxed);
        // A client that has left is noticed by `is_gone` before the next step.
        let _ = self.events.send(event);
    }

    pub fn is_gone(&self) -> bool {
        self.events.is_closed()
    }

    pub fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Relaxed)
    }
}

/// What the engine's thread is sent.
pub(crate) enum EngineCommand {
    /// Requests that arrive together.
    Submit(Vec<(Request, EventSender)>),
    /// A recall has been answered, or a slow guest has returned.
    Wake,
    Stop,
}
