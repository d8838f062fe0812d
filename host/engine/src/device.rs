//! The backend, shared by the engine's thread and the guests that read its outputs.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use ws_core::{Backend, BackendError, BackendInfo, BatchEntry, Token, lock};

#[derive(Clone)]
pub(crate) struct Device {
    info: Arc<BackendInfo>,
    backend: Arc<Mutex<Box<dyn Backend>>>,
    /// Passed on the way to `backend`, so that the engine cannot shut a guest out step after step.
    turnstile: Arc<Mutex<()>>,
    /// The readers of the last step's outputs.
    readers: Arc<Mutex<Vec<Weak<Mutex<Source>>>>>,
}

impl Device {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        let info = Arc::new(backend.info().clone());
        let (turnstile, readers) = Default::default();
        Self { info, backend: Arc::new(Mutex::new(backend)), turnstile, readers }
    }

    pub fn info(&self) -> &Arc<BackendInfo> {
        &self.info
    }

    pub fn backend(&self) -> MutexGuard<'_, Box<dyn Backend>> {
        let _next = lock(&self.turnstile);
        lock(&self.backend)
    }

    /// Begins a step, which overwrites the last one's outputs. Those that a guest may still read are
    /// copied to the host first.
    pub fn forward(&self, batch: &[BatchEntry<'_>]) -> Result<(), BackendError> {
        for reader in lock(&self.readers).drain(..).filter_map(|reader| reader.upgrade()) {
            let source = &mut *lock(&reader);
            let hooks = 0..self.info.options.hooked_layers.len();
            let residuals = hooks.map(|hook| source.residual(hook)).collect::<Result<_, _>>()?;
            *source = Source::Host { top: source.top(u8::MAX.into())?, residuals };
        }
        self.backend().forward(batch)
    }

    /// `index` counts the last step's outputs.
    pub fn output(&self, index: usize) -> OutputReader {
        let source = Arc::new(Mutex::new(Source::Device { device: self.clone(), index }));
        lock(&self.readers).push(Arc::downgrade(&source));
        OutputReader(source)
    }
}

enum Source {
    Device { device: Device, index: usize },
    Host { top: Vec<(Token, f32)>, residuals: Vec<Vec<f32>> },
}

impl Source {
    fn top(&self, count: usize) -> Result<Vec<(Token, f32)>, BackendError> {
        match self {
            Self::Device { device, index } => device.backend().top(*index, count),
            Self::Host { top, .. } => Ok(top.iter().copied().take(count).collect()),
        }
    }

    fn residual(&self, hook: usize) -> Result<Vec<f32>, BackendError> {
        match self {
            Self::Device { device, index } => device.backend().residual(*index, hook),
            Self::Host { residuals, .. } => Ok(residuals[hook].clone()),
        }
    }
}

/// Read-only access to one output of a step, which is all that a guest gets of the device. Values
/// are fetched on demand, since most guests read none.
#[derive(Clone)]
pub(crate) struct OutputReader(Arc<Mutex<Source>>);

impl OutputReader {
    /// `count` is at most 255.
    pub fn top(&self, count: usize) -> Result<Vec<(Token, f32)>, BackendError> {
        lock(&self.0).top(count)
    }

    pub fn residual(&self, hook: usize) -> Result<Vec<f32>, BackendError> {
        lock(&self.0).residual(hook)
    }
}
