//! What the host does with memory for one turn.
//!
//! A process has one [`Memories`], and each prompt a [`Session`]. Every call below but `attach`
//! and `recalled` blocks.
//!
//! ```text
//! let memories = Memories::new(path, settings);          // opens nothing yet; cheap to clone
//! let store: Arc<ws_memory::Store> = memories.store()?;  // to list or forget
//!
//! // `scope` is an Option<ws_memory::Scope>; with none, only evicted text is recalled.
//! // `context` is a ws_wasm::Context: any turn of the request, and the messages as they were sent.
//! let session = Session::open(&memories, scope, options, &policy_guest, "{}", context)?;
//! session.add_to_conversation(&mut conversation)?;       // both do nothing unless
//! session.add_to_prompt(&mut raw_tokens)?;               // options.prompt_tokens > 0
//! let prepared = chat.prepare(&conversation, stops)?;
//! let mut request = Request { recall_at: prepared.recall_at(), ..Request::new(prompt, turn) };
//! session.attach(&mut request, &cut, owner)?;            // each choice, before it is submitted
//! let stored: usize = session.commit(&outcome)?;         // each choice that finishes; durable
//! let recalled: Vec<Recollection> = session.recalled();
//!
//! // For controls: a given text, worded and placed as if it had been recalled.
//! turn.broadcast(recall::as_recalled(&tokenizer, text)?)?;
//! recall::put_in_conversation(&mut conversation, &[text]);
//! ```

mod cue;
mod evicted;
mod lane;
mod layout;
mod memories;
mod passages;
mod policy;
mod search;
mod sequence;
mod session;
mod text;
mod wording;

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;

pub use self::memories::Memories;
pub use self::session::Session;
pub use self::wording::{as_recalled, put_in_conversation};

/// The most that [`Options::prompt_tokens`] may be.
pub const MAX_PROMPT_TOKENS: usize = 200;
/// The most that [`Options::top_k`] may be.
pub const MAX_TOP_K: usize = 32;

/// What a request asks of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// Whether anything is recalled, by the host or by the controller.
    pub recall: bool,
    /// Whether anything is stored.
    pub write: bool,
    /// The most episodes that one cue recalls.
    pub top_k: usize,
    /// Above 0, the turn's own recall goes into the prompt as text, and takes at most this many
    /// tokens.
    pub prompt_tokens: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self { recall: true, write: true, top_k: 1, prompt_tokens: 0 }
    }
}

/// Something that was recalled, as the reply reports it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Recollection {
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

/// A panic has failed the request that it was in, and must not fail the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
