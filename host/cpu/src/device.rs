//! How arithmetic is done: its precision, instructions and threads.

use std::num::NonZero;
use std::thread;

use ws_core::BackendError;

use crate::simd::Isa;
use crate::thread_pool::ThreadPool;

const MAX_THREADS: usize = 1024;

/// The trade between speed and agreement with an F32 reference.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// Quantised weights are multiplied by 8-bit activations, and KV is kept in F16.
    #[default]
    Fast,
    /// Weights are dequantised, and everything is F32.
    F32,
}

/// The settings that only the CPU backend has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuOptions {
    /// How exact the arithmetic is.
    pub precision: Precision,
    /// Threads that work on a step. None takes one for each physical core that may be used.
    pub threads: Option<usize>,
}

/// What every operation runs on.
pub(crate) struct Device {
    pub precision: Precision,
    pub isa: Isa,
    pub thread_pool: ThreadPool,
}

impl Device {
    pub fn new(options: CpuOptions, isa: Isa) -> Result<Self, BackendError> {
        let threads = options.threads.unwrap_or_else(default_threads);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(BackendError::Unsupported(format!(
                "expected 1 to {MAX_THREADS} CPU threads, found {threads}"
            )));
        }
        let thread_pool = ThreadPool::new(threads).map_err(|error| {
            BackendError::Unavailable(format!("cannot start {threads} CPU threads: {error}"))
        })?;
        Ok(Self { precision: options.precision, isa, thread_pool })
    }

    /// A device with two threads for each instruction set that this CPU has.
    #[cfg(test)]
    pub fn each(precision: Precision) -> impl Iterator<Item = Self> {
        let options = CpuOptions { precision, threads: Some(2) };
        Isa::available().into_iter().map(move |isa| Self::new(options, isa).unwrap())
    }
}

fn default_threads() -> usize {
    let allowed = thread::available_parallelism().map_or(1, NonZero::get);
    candle_core::utils::get_num_threads().min(allowed).min(MAX_THREADS)
}
