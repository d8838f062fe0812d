//! What a running server shares between its routes, its loader and its reloader.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

use ws_runtime::Runtime;
use ws_runtime::config::Config;
use ws_runtime::recall::Memories;
use ws_wasm::{Kind, Registry};

/// How far loading has come. The state leaves `Loading` only once.
#[derive(Clone)]
pub enum ModelState {
    /// It is being fetched or placed on its device.
    Loading,
    /// It can generate.
    Ready(Arc<Runtime>),
    /// It does not fit on the GPU. The message starts with `VRAM_OOM`.
    OutOfMemory(String),
}

/// The server's state. `serve` passes it to `crate::api::router` in an [`Arc`].
pub struct AppState {
    pub guests: Arc<Registry>,
    /// The store, which opens when it is first used.
    pub memories: Memories,
    /// Whether the listener can be reached only from this machine.
    pub loopback: bool,
    config: RwLock<Arc<Config>>,
    model: OnceLock<ModelState>,
    draining: AtomicBool,
    started: Instant,
}

impl AppState {
    /// The state of a server whose model is still to be loaded.
    pub fn new(config: Config, guests: Arc<Registry>, loopback: bool) -> Self {
        Self {
            guests,
            memories: Memories::new(config.memory_file(), config.memory.clone()),
            loopback,
            config: RwLock::new(Arc::new(config)),
            model: OnceLock::new(),
            draining: AtomicBool::new(false),
            started: Instant::now(),
        }
    }

    /// The settings in force. A reload replaces them, so take them once for each request.
    pub fn config(&self) -> Arc<Config> {
        self.config.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Puts new settings in force for the requests to come.
    pub fn set_config(&self, config: Config) {
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(config);
    }

    /// Fails if the operator's `default` guest did not load. It may be there to guard every reply,
    /// so the built-in must not stand in for it.
    pub fn check_default_guests(&self) -> Result<(), ws_wasm::Error> {
        if !self.config().hooks.enabled {
            return Ok(());
        }
        self.guests.get(Kind::Controller, "default").map(drop)
    }

    /// The model, or why there is none.
    pub fn model(&self) -> ModelState {
        self.model.get().cloned().unwrap_or(ModelState::Loading)
    }

    /// Records how loading ended. Only the first call counts.
    pub fn finish_loading(&self, outcome: ModelState) {
        self.model.get_or_init(|| outcome);
    }

    /// Whether the server is finishing its requests in order to stop.
    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    /// Marks the server as stopping.
    pub fn start_draining(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }

    /// The time since the server started.
    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }
}
