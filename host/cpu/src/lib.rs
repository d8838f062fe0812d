//! The CPU backend: the reference that other backends are checked against, and the default
//! without a GPU.
//!
//! `forward.rs` is the model. All else serves it: matrix products, attention over KV pages,
//! hooks, sampling, and the vector instructions and threads that those run on.

#![allow(clippy::needless_range_loop, reason = "kernels index several register tiles in step")]

mod attention;
mod backend;
mod batch;
mod cache;
mod check;
mod device;
mod forward;
mod hooks;
mod layer_embeddings;
mod logits;
mod lora;
mod matmul;
mod ops;
mod recurrence;
mod sample;
mod simd;
mod student;
mod taps;
mod thread_pool;

pub use backend::CpuBackend;
pub use device::{CpuOptions, Precision};
