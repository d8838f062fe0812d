//! Guests on wasmtime: registry, reload, sandbox and replay.
//!
//! [`Registry::get`] gives the current version of a [`Guest`], which is started once for each
//! sequence. A [`Watcher`] keeps the registry in step with its folder. A [`Recorder`] keeps what
//! guests saw and decided, and [`replay`] runs a guest against that with no model.
//!
//! Whatever compiles or runs a guest blocks, and must not be called from async code.

mod assets;
mod bindings;
mod builtin;
mod call;
mod curation;
mod error;
mod exact;
mod files;
mod folder;
mod guest;
mod imports;
mod instance;
mod kind;
mod limits;
mod live;
mod meter;
mod player;
mod program;
mod recording;
mod registry;
mod replay;
mod runtime;
mod state;
mod wasi;
mod watcher;

pub use builtin::built_in_bytes;
pub use curation::{Admission, Episode, Hit, MemoryPolicy};
pub use error::Error;
pub use guest::{Context, Guest};
pub use kind::Kind;
pub use limits::Limits;
pub use program::{Checked, check};
pub use recording::{Recorder, Recording};
pub use registry::{GuestStatus, Registry, Source};
pub use replay::{AssetOrigin, Difference, Place, Replay, Verdict, replay};
pub use watcher::{ConfigWatch, Watcher};
