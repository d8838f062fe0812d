//! What the host does with memory for one turn.
//!
//! A process has one [`Memories`], and each prompt a [`Session`]. The request builder attaches the
//! session to each choice, and the server commits it when a choice has finished.

mod cue;
mod evicted;
mod layout;
mod memories;
mod passages;
mod policy;
mod search;
mod sequence;
mod session;
mod text;
mod wording;
mod workers;

use serde::Serialize;

pub use self::memories::Memories;
pub use self::session::Session;
pub use self::wording::{as_recalled, put_in_conversation};

/// Something that was recalled, as the reply reports it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RecallReport {
    /// The stored episode's; none for evicted text.
    pub id: Option<i64>,
    /// What it says.
    pub text: String,
    /// Of the cue and the text.
    pub similarity: f32,
    /// Where it was found.
    pub source: Source,
}

/// Where recalled text was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// In the request's namespace.
    Store,
    /// In what had left the request's own context.
    Evicted,
}

/// Why one request's use of memory failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The memory policy refused to start, or failed later.
    #[error(transparent)]
    Guest(#[from] ws_wasm::Error),
    /// The store or its embedder failed.
    #[error(transparent)]
    Store(#[from] ws_memory::Error),
    /// The host's own failure.
    #[error("{0}")]
    Host(String),
}
