//! The budgets that fuel does not cover: host calls, time and memory.

use std::time::Duration;

use wasmtime::{ResourceLimiter, Result, bail, ensure};

use crate::Limits;
use crate::limits::mib;

/// Core instances in one component. An interpreter and its libraries need a few dozen.
pub(crate) const MAX_CORE_INSTANCES: u32 = 256;

/// The processor time that this thread has used. Unlike the clock's, it does not depend on the
/// server's load, or on a slow guest's low priority.
pub(crate) fn thread_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for the write.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The limits of one call to a guest.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// The prefix of these limits' config keys: `start` or `step`.
    pub phase: &'static str,
    pub fuel: u64,
    calls: u64,
    data_mib: u64,
    timeout_ms: u64,
}

impl Budget {
    pub fn start(limits: &Limits) -> Self {
        Self {
            phase: "start",
            fuel: limits.start_fuel,
            calls: limits.start_host_calls,
            data_mib: limits.start_host_mib,
            timeout_ms: limits.start_timeout_ms,
        }
    }

    pub fn step(limits: &Limits) -> Self {
        Self {
            phase: "step",
            fuel: limits.step_fuel,
            calls: limits.step_host_calls,
            data_mib: limits.step_host_mib,
            timeout_ms: limits.step_timeout_ms,
        }
    }

    /// The budget of a call that handles this many branches. Its time stays the same.
    pub fn times(self, branches: u64) -> Self {
        let [fuel, calls, data_mib] =
            [self.fuel, self.calls, self.data_mib].map(|limit| limit.saturating_mul(branches));
        Self { fuel, calls, data_mib, ..self }
    }
}

/// What the call in progress has used.
pub(crate) struct Meter {
    pub budget: Budget,
    calls: u64,
    bytes: usize,
    /// Set by the first epoch that passes, so that a short call never reads the clock.
    since: Option<Duration>,
}

impl Meter {
    pub fn new(budget: Budget) -> Self {
        Self { budget, calls: 0, bytes: 0, since: None }
    }

    /// Bytes that may still pass between host and guest.
    pub fn bytes_left(&self) -> usize {
        mib(self.budget.data_mib).saturating_sub(self.bytes)
    }

    /// Counts a host call that has no way to fail. The next [`Self::check`] sees it.
    pub fn count(&mut self) {
        self.calls += 1;
    }

    /// Counts a host call that costs `bytes`.
    pub fn call(&mut self, bytes: usize) -> Result<()> {
        self.count();
        self.charge(bytes)
    }

    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        self.check()
    }

    pub fn check(&self) -> Result<()> {
        let Budget { phase, calls, data_mib, .. } = self.budget;
        if self.calls > calls {
            bail!("it made more than {calls} host calls (guests.limits.{phase}_host_calls)");
        }
        if self.bytes > mib(data_mib) {
            return Err(wasmtime::Error::msg(self.too_much_data()));
        }
        Ok(())
    }

    pub fn too_much_data(&self) -> String {
        let Budget { phase, data_mib, .. } = self.budget;
        format!("its host calls cost more than {data_mib} MiB (guests.limits.{phase}_host_mib)")
    }

    /// Runs at each epoch that passes during a call.
    pub fn tick(&mut self) -> Result<()> {
        let Budget { phase, timeout_ms, .. } = self.budget;
        let now = thread_time();
        if now - *self.since.get_or_insert(now) > Duration::from_millis(timeout_ms) {
            bail!("it ran for more than {timeout_ms} ms (guests.limits.{phase}_timeout_ms)");
        }
        self.check()
    }
}

/// One limit for all of an instance's memories and tables. Exceeding it traps, because a trap can
/// name the limit and a failed allocation inside the guest cannot.
pub(crate) struct MemoryLimiter {
    limit_mib: u64,
    used: usize,
}

impl MemoryLimiter {
    pub fn new(limit_mib: u64) -> Self {
        Self { limit_mib, used: 0 }
    }

    /// Grows a memory or a table whose elements take `size` bytes each.
    fn grow(&mut self, from: usize, to: usize, max: Option<usize>, size: usize) -> Result<bool> {
        if max.is_some_and(|max| to > max) {
            return Ok(false);
        }
        let bytes = to.saturating_sub(from).saturating_mul(size);
        let (wanted, limit) = (self.used.saturating_add(bytes), self.limit_mib);
        ensure!(
            wanted <= mib(limit),
            "it asked for more than {limit} MiB of memory (guests.limits.memory_mib)"
        );
        self.used = wanted;
        Ok(true)
    }
}

impl ResourceLimiter for MemoryLimiter {
    fn memory_growing(&mut self, from: usize, to: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow(from, to, maximum, 1)
    }

    fn table_growing(&mut self, from: usize, to: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow(from, to, maximum, size_of::<usize>())
    }

    fn instances(&self) -> usize {
        MAX_CORE_INSTANCES as usize
    }
}
