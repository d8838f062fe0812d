//! The backend, shared between the step loop and the turns that pull from it during a tick.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ws_core::{Backend, BackendInfo};

/// Locks a mutex whose contents stay valid if a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Only the engine thread ever takes the lock, so it is never contended.
#[derive(Clone)]
pub(crate) struct Device(Arc<(BackendInfo, Mutex<Box<dyn Backend>>)>);

impl Device {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self(Arc::new((backend.info().clone(), Mutex::new(backend))))
    }

    pub fn info(&self) -> &BackendInfo {
        &self.0.0
    }

    pub fn backend(&self) -> MutexGuard<'_, Box<dyn Backend>> {
        lock(&self.0.1)
    }
}
