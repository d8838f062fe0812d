//! The budget for pages in host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ws_core::SpilledPage;

/// A page in host memory, which counts against its budget until it is dropped.
pub(crate) struct Spilled {
    pub page: SpilledPage,
    used: Arc<AtomicU64>,
}

impl Drop for Spilled {
    fn drop(&mut self) {
        self.used.fetch_sub(self.page.bytes as u64, Ordering::Relaxed);
    }
}

pub(crate) struct SpillBudget {
    limit: u64,
    used: Arc<AtomicU64>,
}

impl SpillBudget {
    pub fn new(limit: u64) -> Self {
        Self { limit, used: Arc::default() }
    }

    pub fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    pub fn has_room(&self, bytes: u64) -> bool {
        self.limit > 0 && self.used() + bytes <= self.limit
    }

    pub fn charge(&self, page: SpilledPage) -> Spilled {
        self.used.fetch_add(page.bytes as u64, Ordering::Relaxed);
        Spilled { page, used: self.used.clone() }
    }
}
