//! Why a request failed, sorted by whose doing it was.

use ws_core::BackendError;

/// A failure of one request. The engine carries on, unless its device failed in a step.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The request makes no sense.
    #[error("{message}")]
    Invalid {
        /// The field at fault, under OpenAI's name for it.
        field: &'static str,
        /// What is wrong with it.
        message: String,
    },
    /// The prompt leaves no room for a reply.
    #[error("the prompt has {prompt} tokens, and the context holds {context} with the reply")]
    ContextLength {
        /// Tokens in the prompt.
        prompt: usize,
        /// Tokens in the context.
        context: usize,
    },
    /// The sequence would not fit in the KV pool even alone.
    #[error(
        "VRAM_OOM: the sequence needs KV for {tokens} tokens, which the whole pool cannot hold; raise kv.pool_mib or shorten the request"
    )]
    KvExhausted {
        /// The length that could not be reached.
        tokens: usize,
    },
    /// Too many requests are waiting.
    #[error("the queue is full: {0} requests are waiting")]
    Overloaded(usize),
    /// A guest trapped, overran a budget or made an impossible demand.
    #[error("guest `{name}` failed: {cause}")]
    Guest {
        /// The guest.
        name: String,
        /// What it did.
        cause: String,
    },
    /// The request's grammar could not be followed.
    #[error("the reply's format could not be enforced: {0}")]
    Constraint(String),
    /// A search of the memory failed.
    #[error("memory failed: {0}")]
    Memory(String),
    /// The memory's store cannot be reached for now.
    #[error("{0}")]
    MemoryUnavailable(String),
    /// The client stopped reading without leaving.
    #[error("the client fell {0} tokens behind")]
    Stalled(usize),
    /// The request's deadline passed.
    #[error("the request did not end in time")]
    Timeout,
    /// A fault in the engine's own code ended the step.
    #[error("a step panicked; see the log")]
    Panic,
    /// The model's arithmetic overflowed, or its weights are damaged.
    #[error("the model produced logits that are not finite; its weights may be damaged")]
    NotFinite,
    /// The device failed.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// The engine's thread is gone.
    #[error("the engine has stopped")]
    Stopped,
}
