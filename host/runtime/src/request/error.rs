//! Why a request could not be built.

use ws_wasm::Kind;

/// Why a request could not be built.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The conversation or its schemas are not valid.
    #[error(transparent)]
    Chat(#[from] ws_chat::Error),
    /// No cut makes a conversation fit in a context of this many tokens.
    #[error(
        "the system prompt and the tools, which are never cut, leave no room for the last message in the context's {0} tokens"
    )]
    NoRoom(usize),
    /// A guest was not found, or did not start.
    #[error("{1}")]
    Guest(Kind, ws_wasm::Error),
    /// The same, of the required guest of this name.
    #[error("the required guest `{0}` cannot run: {1}")]
    Required(String, ws_wasm::Error),
    /// A chain has two guests that fork.
    #[error("`{0}` and `{1}` both search, and a reply can have only one search")]
    TwoSearchers(String, String),
    /// A guest was named where none can run.
    #[error("this server runs no guests, because hooks.enabled is false")]
    GuestsDisabled(Kind),
    /// `ignore_eos` was set beside a grammar.
    #[error("a reply that has a required format must be able to end")]
    IgnoredEos,
    /// The memory session could not be attached.
    #[error(transparent)]
    Memory(#[from] crate::recall::Error),
}
