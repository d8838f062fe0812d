//! A [`ws_core::Backend`] for NVIDIA GPUs of compute capability 8.0 and later.
//!
//! The driver and NVRTC are loaded at run time, so this builds without CUDA. Kernels are compiled
//! for the model's exact shape at first start and cached on disk. A step is a list of launches
//! (`pass`) that depends only on its size; everything else, including a guest's decisions, is
//! metadata (`batch`). Steps that only decode are replayed as CUDA graphs.

mod arena;
mod backend;
mod batch;
mod driver;
mod encoders;
mod host_experts;
mod host_workspace;
mod kernels;
mod loras;
mod model;
mod nvrtc;
mod pack;
mod pages;
mod pass;
mod placement;
mod profile;
mod readback;
mod sampling;
mod shard;
mod sizes;
mod source;
mod steering;
mod taps;
mod workspace;
mod workspace_outputs;

pub use backend::CudaBackend;
pub use driver::device_count;
pub use pass::Overrides;
pub use placement::{CudaOptions, check_gpu};
pub use profile::StageTime;
