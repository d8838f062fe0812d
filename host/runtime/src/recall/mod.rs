//! What the host does with memory for one turn.
//!
//! A process has one [`Memories`], and each prompt a [`Session`]. The request builder attaches the
//! session to each choice, and the server commits it when the choices have ended.

mod layout;
mod memories;
mod passages;
mod policy;
mod search;
mod sequence;
mod session;
mod transcript;
mod wording;
mod workers;

use serde::Serialize;
use ws_memory::{Episode, Hit, Role, Signals};

pub use self::memories::Memories;
pub use self::session::{MAX_WRITES, Session};
pub use self::wording::{as_recalled, put_in_conversation};

/// Something that was recalled, as the reply reports it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RecallReport {
    /// The stored episode's; none for evicted text.
    pub id: Option<i64>,
    /// What it says.
    pub text: String,
    /// When it was said, in seconds since 1970; none for evicted text.
    pub time: Option<i64>,
    /// Who said it.
    pub role: Option<Role>,
    /// The speaker's name.
    pub name: Option<String>,
    /// Of the cue and the text.
    pub similarity: f32,
    /// Where it was found.
    pub source: Source,
    /// The other reasons for it.
    pub why: Signals,
}

impl RecallReport {
    /// As if a user's statement had been recalled.
    pub fn of_statement(text: &str, time: i64) -> Self {
        let episode = Episode { id: 1, time, ..Episode::said_by(Role::User, text) };
        Self::from(&Hit { episode, ..Hit::default() })
    }
}

impl From<&Hit> for RecallReport {
    fn from(Hit { episode, similarity, signals, .. }: &Hit) -> Self {
        let id = Some(episode.id).filter(|&id| id > 0);
        Self {
            id,
            text: episode.statement(),
            time: id.map(|_| episode.time),
            role: episode.role,
            name: episode.name.clone(),
            similarity: *similarity,
            source: id.map_or(Source::Evicted, |_| Source::Store),
            why: *signals,
        }
    }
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
