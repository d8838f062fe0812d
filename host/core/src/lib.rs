//! The types and traits that the other crates share.
//!
//! [`ModelSpec`] describes a decoder, a [`Backend`] runs it, and [`policy`] has the traits through
//! which guests, grammars and memory take part in a step.

mod backend;
mod error;
mod family;
pub mod files;
pub mod policy;
mod pools;
pub mod reply;
mod seeded;
mod spec;
mod workspace;

pub use backend::*;
pub use error::{Error, Result};
pub use family::SWIGLU_LIMIT;
pub use pools::PoolSizes;
pub use seeded::SplitMix64;
pub use spec::*;
pub use workspace::*;

/// An index into the vocabulary.
pub type Token = u32;
