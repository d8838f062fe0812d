//! What can go wrong.

use std::path::PathBuf;

/// A failure of memory. Unless the variant says otherwise, the call changed nothing.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A bad name, setting or id.
    #[error("{0}")]
    Invalid(String),
    /// A bad line in an import.
    #[error("line {line}: {message}")]
    Import {
        /// Counted from 1.
        line: usize,
        /// What is wrong with it.
        message: String,
    },
    /// The policy failed, or gave an answer that cannot be used.
    #[error("the memory policy failed: {0}")]
    Policy(String),
    /// The embedder could not be loaded or run.
    #[error("the embedder failed: {0}")]
    Embedder(String),
    /// A text has more tokens than a model has positions.
    #[error("expected at most {limit} tokens")]
    TooLong {
        /// Which of the texts.
        index: usize,
        /// The positions.
        limit: usize,
    },
    /// The reranker could not be loaded or run.
    #[error("the reranker failed: {0}")]
    Reranker(String),
    /// A namespace's vectors cannot be compared with this embedder's.
    #[error(
        "the namespace `{namespace}` was embedded by {stored}, and memory.embedder is another \
         model; set it back, or export the namespace, forget it and import it again"
    )]
    OtherEmbedder {
        /// Its name.
        namespace: String,
        /// The embedder that it was written with.
        stored: String,
    },
    /// The file is not a database that this version can use.
    #[error("cannot open the memory database {}: {reason}", path.display())]
    Open {
        /// The file.
        path: PathBuf,
        /// Why not.
        reason: String,
    },
    /// The disk, or the user's share of it, is full.
    #[error("the memory database cannot grow, as on a full disk; forgetting still works: {0}")]
    NoRoom(String),
    /// The file that was opened is no longer at its path, so nothing written to it would last.
    #[error("{} was removed or replaced while it was open; put it back, and restart", .0.display())]
    Moved(PathBuf),
    /// SQLite failed.
    #[error("the memory database failed: {0}")]
    Database(rusqlite::Error),
    /// PostgreSQL refused something.
    #[error("the database at memory.url failed: {0}")]
    Postgres(String),
    /// PostgreSQL cannot be reached for now. If it was lost during a commit, the write may stand.
    #[error("the database at memory.url is unavailable: {0}")]
    Unavailable(String),
    /// A row does not hold what it should.
    #[error("the memory database is damaged: {0}")]
    Damaged(String),
    /// FAISS failed.
    #[error("the memory index failed: {0}")]
    Index(String),
    /// A file or stream could not be read or written.
    #[error("{0}")]
    Io(std::io::Error),
    /// A write is durable, but left its namespace over capacity.
    #[error("the episodes were stored, but the full namespace could not be folded: {0}")]
    Fold(Box<Error>),
    /// Forgotten episodes are never found again, but the files may still hold their bytes.
    #[error("the episodes were deleted, but are not yet erased from disk; forget again: {0}")]
    Erase(Box<Error>),
}

impl Error {
    /// Whether the same call may work once the database is back.
    pub fn is_unavailable(&self) -> bool {
        match self {
            Self::Fold(cause) | Self::Erase(cause) => cause.is_unavailable(),
            other => matches!(other, Self::Unavailable(_)),
        }
    }

    /// Whether a full disk is the cause.
    pub fn is_no_room(&self) -> bool {
        match self {
            Self::Fold(cause) | Self::Erase(cause) => cause.is_no_room(),
            other => matches!(other, Self::NoRoom(_)),
        }
    }
}

// Not `#[from]`: the messages above hold their causes, which a chain would print again.
impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ffi::{SQLITE_FULL, SQLITE_IOERR_SHMSIZE, SQLITE_IOERR_WRITE};
        // SQLite reports a quota, or a limit on a file's size, as a failed write.
        match error.sqlite_error().map(|cause| cause.extended_code.get()) {
            Some(SQLITE_FULL | SQLITE_IOERR_WRITE | SQLITE_IOERR_SHMSIZE) => {
                Self::NoRoom(error.to_string())
            }
            _ => Self::Database(error),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<faiss::error::Error> for Error {
    fn from(error: faiss::error::Error) -> Self {
        Self::Index(error.to_string())
    }
}
