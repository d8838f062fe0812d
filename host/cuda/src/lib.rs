//! A [`ws_core::Backend`] for NVIDIA GPUs of compute capability 8.0 and later.
//!
//! The driver and NVRTC are loaded at run time, so this builds without CUDA. Kernels are compiled
//! for the model's exact shape at first start and cached on disk. A step is a list of launches
//! (`pass`) that depends only on its size; all else, a guest's decisions included, is data
//! (`batch`). Steps that only decode are replayed as graphs.

mod arena;
mod backend;
mod batch;
mod buffers;
mod driver;
mod hosted;
mod kernels;
mod model;
mod nvrtc;
mod pack;
mod pages;
mod pass;
mod placement;
mod profile;
mod readback;
mod shard;
mod slots;
mod source;
mod student;
mod workspace;

pub use backend::{CudaBackend, CudaOptions, check_gpu};
pub use driver::device_count;
pub use pass::Overrides;
pub use profile::StageTime;
