//! Checkpoints and their weights.
//!
//! [`Checkpoint::open`] turns a GGUF file, a Hugging Face folder or a hub id into [`Weights`] and a
//! tokenizer. [`synth`] makes random weights for tests.

pub mod adapter_file;
mod assemble;
mod blocks;
mod bytes;
mod checkpoint;
mod dtype;
pub mod export;
mod fingerprint;
mod gguf;
mod heads;
mod hf;
mod inventory;
mod limits;
mod loaded;
mod matrix;
mod names;
mod quantize;
pub mod sae;
mod sampling;
pub mod student;
pub mod synth;
mod tensors;
mod weights;

pub use blocks::low_bit;
pub use checkpoint::{Checkpoint, LoadOptions};
pub use dtype::DType;
pub use gguf::{control_vector, read_gguf_tensor};
pub use hf::lora;
pub use matrix::Matrix;
pub use sampling::SamplingDefaults;
pub use weights::*;
