//! What one guest may use.

use serde::{Deserialize, Serialize};

/// The config's `guests.limits`. The `start_` budgets apply to instantiation and to `start`, and
/// the `step_` budgets to each later call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Computation in `start`. A unit is about one instruction, or one byte of a bulk copy.
    pub start_fuel: u64,
    /// Computation in a later call.
    pub step_fuel: u64,
    /// Calls to the host in `start`.
    pub start_host_calls: u64,
    /// Calls to the host in a later call.
    pub step_host_calls: u64,
    /// Data passed to and from the host in `start`. Imports that cost the host more than a copy,
    /// such as `encode` and `top`, count for more than their size.
    pub start_host_mib: u64,
    /// Data passed to and from the host in a later call.
    pub step_host_mib: u64,
    /// Processor time in `start`: a backstop for work that fuel underrates.
    pub start_timeout_ms: u64,
    /// Processor time in a later call.
    pub step_timeout_ms: u64,
    /// All of an instance's memories and tables together.
    pub memory_mib: u64,
    /// A guest's file.
    pub module_mib: u64,
    /// All of a guest's assets together.
    pub assets_mib: u64,
    /// Handles that an instance holds at once, such as messages.
    pub resources: usize,
    /// What an instance may write to the log through WASI. The rest is dropped.
    pub log_kib: usize,
    /// One guest's recording, as JSON. A longer one is cut short.
    pub recording_mib: u64,
    /// What a controller has read, which is kept while another one of its chain may rewind or fork.
    pub journal_mib: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            start_fuel: 5_000_000_000,
            step_fuel: 50_000_000,
            start_host_calls: 1_000_000,
            step_host_calls: 10_000,
            start_host_mib: 256,
            step_host_mib: 16,
            start_timeout_ms: 20_000,
            step_timeout_ms: 1_000,
            memory_mib: 128,
            module_mib: 64,
            assets_mib: 64,
            resources: 65_536,
            log_kib: 16,
            recording_mib: 16,
            journal_mib: 128,
        }
    }
}

impl Limits {
    /// The size of the largest guest file.
    pub fn module_bytes(&self) -> usize {
        mib(self.module_mib)
    }

    /// The size of all of a guest's assets together, at most.
    pub fn assets_bytes(&self) -> usize {
        mib(self.assets_mib)
    }
}

/// Mebibytes in bytes.
pub(crate) fn mib(count: u64) -> usize {
    usize::try_from(count.saturating_mul(1 << 20)).unwrap_or(usize::MAX)
}
