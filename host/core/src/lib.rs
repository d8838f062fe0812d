//! The types and traits that the other crates share.
//!
//! [`ModelSpec`] describes a decoder, a [`Backend`] runs it, and [`policy`] has the traits through
//! which guests, grammars and memory take part in a step.

mod backend;
mod error;
mod family;
pub mod files;
mod lora;
pub mod policy;
mod pools;
pub mod reply;
mod sae;
mod seeded;
mod spec;
mod tap;
mod workspace;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backend::*;
pub use error::{Error, Result};
pub use family::{Family, FeedForward, SWIGLU_LIMIT, Traits, Windows};
pub use lora::{Lora, LoraTarget, LowRank, MAX_LORA_RANK};
pub use pools::PoolSizes;
pub use sae::*;
pub use seeded::SplitMix64;
pub use spec::*;
pub use tap::*;
pub use workspace::*;

/// An index into the vocabulary.
pub type Token = u32;

/// Locks a mutex and ignores poisoning: a panic fails its own request, and must not fail the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
