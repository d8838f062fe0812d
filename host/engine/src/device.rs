//! The backend, shared by the parts of the engine thread.

use std::sync::{Arc, Mutex, MutexGuard};

use ws_core::{Backend, BackendError, BackendInfo, Token, lock};

/// Only the engine thread ever takes the lock, so it is never contended.
#[derive(Clone)]
pub(crate) struct Device {
    info: Arc<BackendInfo>,
    backend: Arc<Mutex<Box<dyn Backend>>>,
}

impl Device {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self { info: Arc::new(backend.info().clone()), backend: Arc::new(Mutex::new(backend)) }
    }

    pub fn info(&self) -> &Arc<BackendInfo> {
        &self.info
    }

    pub fn backend(&self) -> MutexGuard<'_, Box<dyn Backend>> {
        lock(&self.backend)
    }

    /// `index` counts the last step's outputs.
    pub fn output(&self, index: usize) -> OutputReader {
        OutputReader { device: self.clone(), index }
    }
}

/// Read-only access to one output of the last step, which is all that a guest gets of the device.
/// Values are fetched on demand, since most guests read none.
#[derive(Clone)]
pub(crate) struct OutputReader {
    device: Device,
    index: usize,
}

impl OutputReader {
    pub fn top(&self, count: usize) -> Result<Vec<(Token, f32)>, BackendError> {
        self.device.backend().top(self.index, count)
    }

    pub fn residual(&self, hook: usize) -> Result<Vec<f32>, BackendError> {
        self.device.backend().residual(self.index, hook)
    }
}
