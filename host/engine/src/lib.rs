//! Continuous batching over a [`ws_core::Backend`], with a policy around each token.
//!
//! Make a [`ControlHandle`], start guests on it, put both in a [`Request`], and read [`Event`]s
//! from the [`Generation`] that [`Engine::submit`] returns.

mod cache;
mod channel;
mod control;
mod device;
mod draft;
mod engine;
mod error;
mod event;
mod group;
mod guests;
mod logit_bias;
mod options;
mod policy;
mod recall_queue;
mod request;
mod sampler;
mod scheduler;
mod search;
mod sequence;
mod sequence_kv;
mod stats;
mod steering;
mod taps;
mod tokens;
mod trace;
mod virtual_kv;
mod warning;
mod workers;
mod workspace_step;

pub use channel::Generation;
pub use control::{ControlHandle, ControlOptions, Edit, HookConfig, Pooling, Positions};
pub use engine::{Engine, Reservation};
pub use error::Error;
pub use event::{Event, Finish, Outcome, Proposal, TokenLogprob};
pub use guests::Link;
pub use options::{EngineOptions, Overflow};
pub use policy::{Controller, Gate, Searcher};
pub use request::{Request, SamplingParams};
pub use search::{Branch, BranchEnd, Candidate, Search, SearchHandle};
pub use stats::Stats;
pub use trace::{Action, Note, Trace, TraceStep};
pub use warning::Warning;
