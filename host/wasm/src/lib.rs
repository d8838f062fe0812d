//! Guests on wasmtime: registry, reload, sandbox and replay.
//!
//! [`Registry::get`] gives the current version of a [`Guest`], which is started once for each
//! sequence. A [`Watcher`] keeps the registry in step with its folder. A [`Recorder`] keeps what
//! guests saw and decided, and [`Registry::replay`] runs a guest against that with no model.
//!
//! Whatever compiles or runs a guest blocks, and must not be called from async code.

mod activations;
mod assets;
mod bindings;
mod builtin;
mod call;
mod error;
mod exact;
mod files;
mod folder;
mod guest;
mod instance;
mod journal;
mod kind;
mod limits;
mod linked;
mod live;
mod meter;
mod player;
mod program;
mod recording;
mod registry;
mod replay;
mod resources;
mod runtime;
mod saes;
mod state;
mod util;
mod watcher;

pub use builtin::built_in_bytes;
pub use error::Error;
pub use guest::{Context, Guest, MemoryPolicy};
pub use kind::Kind;
pub use limits::Limits;
pub use player::AssetOrigin;
pub use program::{Checked, check};
pub use recording::{Recorder, Recording};
pub use registry::{GuestStatus, Registry, Source};
pub use replay::{CallSite, Difference, Replay, Verdict};
pub use resources::{Admission, Episode, Hit};
pub use watcher::{ConfigWatch, Watcher};
