//! Continuous batching over a [`ws_model::Backend`], with a policy around each token.
//!
//! Make a [`Turn`], start guests on it, put both in a [`Request`], and read [`Event`]s from the
//! [`Generation`] that [`Engine::submit`] returns.

mod cache;
mod device;
mod error;
mod handle;
mod offsets;
mod policy;
mod pool;
mod reply;
mod request;
mod scheduler;
mod sequence;
mod steering;
mod turn;

pub use error::Error;
pub use handle::{Engine, EngineOptions, Generation, Stats};
pub use policy::{Constraint, Controller, Fault, Gate, Message, Strength, Tick, Transcript};
pub use request::{Event, Finish, Note, Outcome, Request, Sampling, Scored, Trace, TraceStep};
pub use turn::{Turn, TurnOptions};
