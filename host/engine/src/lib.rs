//! Continuous batching over a [`ws_core::Backend`], with a policy around each token.
//!
//! Make a [`Turn`], start guests on it, put both in a [`Request`], and read [`Event`]s from the
//! [`Generation`] that [`Engine::submit`] returns.

mod cache;
mod context;
mod device;
mod error;
mod handle;
mod inflow;
mod latent;
mod offsets;
mod reply;
mod request;
mod scheduler;
mod sequence;
mod steering;
mod turn;
mod virtual_kv;
mod warning;

pub use error::Error;
pub use handle::{Engine, EngineOptions, Generation, Overflow, Reservation, Stats};
pub use request::{
    Event, Finish, Note, Outcome, Proposal, Request, Sampling, Scored, Trace, TraceStep,
};
pub use turn::{Hooks, Turn, TurnOptions};
pub use warning::Warning;
