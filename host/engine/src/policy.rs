//! The traits through which guests take part in a request. Their calls run on a worker thread, so
//! they may be slow.

use ws_core::policy::{Fault, Message, Strength, Tick};

use crate::{Branch, ControlHandle};

/// Decides what happens around each token of one sequence, through that sequence's
/// [`ControlHandle`].
pub trait Controller: Send {
    /// The name that errors give.
    fn name(&self) -> &str;
    /// Handles a token before the client sees it.
    fn step(&mut self, now: Tick) -> Result<(), Fault>;
    /// The last call, made when the turn ends well. `reason` is OpenAI's `finish_reason`.
    fn finish(&mut self, reason: &str, reply: &Message) -> Result<(), Fault>;
    /// Forgets its latest tick of `step`, and all that followed, which another guest has undone.
    fn take_back(&mut self, _step: u32) -> Result<(), Fault> {
        Err(Fault("it cannot run beside a guest that rewinds".into()))
    }
    /// A copy in the same state, which acts on `branch`. See [`ControlHandle::on`].
    fn fork(&self, _branch: &ControlHandle) -> Result<Box<dyn Controller>, Fault> {
        Err(cannot_fork())
    }
    /// Whether each call is known to take microseconds, so that the engine's thread may make it.
    fn is_trivial(&self) -> bool {
        false
    }
    /// Whether it may call [`ControlHandle::top`], `residual`, `lens` or `features`. If not, it can
    /// run while the device does.
    fn reads_device(&self) -> bool {
        true
    }
}

/// Decides how strongly the adapter writes to one sequence.
pub trait Gate: Send {
    /// The name that errors give.
    fn name(&self) -> &str;
    /// Returns the adapter's strengths for the next step. It runs before the controllers.
    fn open(&mut self, now: Tick) -> Result<Strength, Fault>;
    /// Notes that the turn has ended well, with this gate's sequence as the reply.
    fn finish(&mut self) {}
    /// As [`Controller::fork`].
    fn fork(&self, _branch: &ControlHandle) -> Result<Box<dyn Gate>, Fault> {
        Err(cannot_fork())
    }
    /// As [`Controller::is_trivial`].
    fn is_trivial(&self) -> bool {
        false
    }
    /// As [`Controller::reads_device`].
    fn reads_device(&self) -> bool {
        true
    }
}

/// Drives all the branches of one reply, through a [`SearchHandle`](crate::SearchHandle).
pub trait Searcher: Send {
    /// The name that errors give.
    fn name(&self) -> &str;
    /// Runs once every branch has drawn a token or ended, before any of those tokens is taken.
    fn explore(&mut self, branches: &[Branch]) -> Result<(), Fault>;
    /// As [`Controller::finish`].
    fn finish(&mut self, reason: &str, reply: &Message) -> Result<(), Fault>;
    /// As [`Controller::is_trivial`].
    fn is_trivial(&self) -> bool {
        false
    }
}

fn cannot_fork() -> Fault {
    Fault("it cannot run beside a guest that forks".into())
}
