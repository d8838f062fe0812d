//! Why a guest could not be found, loaded or started, sorted by whose fault it was.

use std::path::Path;

use crate::Kind;

/// A failure that concerns one guest.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// No guest of this kind has this name.
    #[error("there is no {kind} named `{name}`; the known ones are {}", known.join(", "))]
    Unknown {
        /// The kind asked for.
        kind: Kind,
        /// The name asked for.
        name: String,
        /// The names that this kind has.
        known: Vec<String>,
    },
    /// The text cannot be a guest's name.
    #[error(
        "expected a guest's name (up to 128 letters, digits, `-`, `_` and `.`, with no leading \
         `.`), found `{0}`"
    )]
    BadName(String),
    /// There is no file to delete. Built-ins have none.
    #[error("the guests folder has no guest named `{0}`")]
    NoFile(String),
    /// This guest has no asset of this name to delete.
    #[error("guest `{0}` has no asset named `{1}`")]
    NoAsset(String, String),
    /// The bytes are not a guest that this host can run, or not a recording that it can replay.
    #[error("{0}")]
    Invalid(String),
    /// The guest's `start` returned an error, which is the request's fault.
    #[error("the {kind} guest `{name}` refused to start: {message}")]
    Refused {
        /// Its kind, since guests of different kinds may share a name.
        kind: Kind,
        /// The guest.
        name: String,
        /// What it said.
        message: String,
    },
    /// The guest trapped or overran a budget.
    #[error("guest `{name}` failed: {cause}")]
    Failed {
        /// The guest.
        name: String,
        /// What it did.
        cause: String,
    },
    /// There is no room for another instance of the named guest until some request ends.
    #[error("guest `{0}` cannot start: too many guests are running")]
    Overloaded(String),
    /// The host's own failure, such as a folder that cannot be written.
    #[error("{0}")]
    Host(String),
}

impl Error {
    pub(crate) fn io(path: &Path, error: &std::io::Error) -> Self {
        Self::Host(format!("{}: {error}", path.display()))
    }
}
