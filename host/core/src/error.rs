//! Why a model could not be loaded or written, or a text tokenised.

use std::fmt::Display;
use std::path::Path;

/// A result whose error is an [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be loaded or written, or a text tokenised. Each message is complete in
/// itself.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read.
    #[error("cannot read {file}: {cause}")]
    Io {
        /// The file or folder.
        file: String,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A model could not be saved.
    #[error("cannot write {folder}: {cause}")]
    Write {
        /// Where it was to go.
        folder: String,
        /// What stood in the way.
        cause: String,
    },
    /// A file is damaged, or contradicts itself or its neighbours.
    #[error("{file}: {cause}")]
    Invalid {
        /// The file or folder.
        file: String,
        /// What was expected, and what was found.
        cause: String,
    },
    /// A valid file needs something that cannot be run exactly.
    #[error("{file}: unsupported {feature}")]
    Unsupported {
        /// The file or folder.
        file: String,
        /// What it needs.
        feature: String,
    },
    /// The model is neither on disk nor to be had from the hub.
    #[error("cannot find the model {name}: {cause}")]
    NotFound {
        /// The path or hub id.
        name: String,
        /// What was tried.
        cause: String,
    },
    /// The caller asked for something impossible.
    #[error("{0}")]
    Argument(String),
    /// The tokenizer failed on a text.
    #[error("cannot tokenise the text: {0}")]
    Tokenize(String),
    /// The caller stopped the tokenizer before the end of a text.
    #[error("tokenising was stopped after {tokens} tokens")]
    Interrupted {
        /// How many there were by then.
        tokens: usize,
    },
}

impl Error {
    /// An [`Error::Io`].
    pub fn io(path: &Path, cause: std::io::Error) -> Self {
        Self::Io { file: path.display().to_string(), cause }
    }

    /// An [`Error::Write`].
    pub fn write(folder: &Path, cause: impl Display) -> Self {
        Self::Write { folder: folder.display().to_string(), cause: cause.to_string() }
    }

    /// An [`Error::Invalid`].
    pub fn invalid(file: impl Display, cause: impl Display) -> Self {
        Self::Invalid { file: file.to_string(), cause: cause.to_string() }
    }

    /// An [`Error::Unsupported`].
    pub fn unsupported(file: impl Display, feature: impl Display) -> Self {
        Self::Unsupported { file: file.to_string(), feature: feature.to_string() }
    }

    /// An [`Error::NotFound`].
    pub fn not_found(name: &str, cause: impl Display) -> Self {
        Self::NotFound { name: name.to_owned(), cause: cause.to_string() }
    }
}
