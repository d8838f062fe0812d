//! Checkpoints, tokenizers, the decoder description and the backend contract.
//!
//! [`Checkpoint::open`] turns a GGUF file, a Hugging Face folder or a hub id into [`Weights`] and a
//! [`Tokenizer`]. A [`Backend`] runs those weights. [`synth`] makes random ones for tests.

mod adapter_file;
mod assemble;
mod backend;
mod blocks;
mod bytes;
mod checkpoint;
mod dtype;
mod error;
pub mod export;
mod family;
mod fields;
mod fingerprint;
mod gguf;
mod hf;
mod home;
mod inventory;
pub mod json;
mod limits;
mod matrix;
mod names;
mod pools;
mod sampling;
mod seeded;
mod spec;
pub mod student;
pub mod synth;
mod tensors;
mod tokenizer;
mod weights;
mod workspace;

pub use backend::*;
pub use checkpoint::{Checkpoint, LoadOptions};
pub use dtype::DType;
pub use error::Error;
pub use gguf::read_gguf_tensor;
pub use hf::fetch_files;
pub use home::{expand_home, path_variable};
pub use matrix::Matrix;
pub use pools::PoolSizes;
pub use sampling::SamplingDefaults;
pub use spec::*;
pub use tokenizer::{Part, Proceed, Tokenizer};
pub use weights::*;
pub use workspace::*;

/// An index into the vocabulary.
pub type Token = u32;
