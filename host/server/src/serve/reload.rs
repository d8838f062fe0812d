//! Keeps a running server in step with its config file, its guests folder and its LoRAs.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use ws_runtime::Loras;
use ws_runtime::config::Source;
use ws_wasm::{ConfigWatch, Watcher};

use super::keys::KeyGuard;
use crate::state::{AppState, ModelState};

const LORA_POLL: Duration = Duration::from_millis(200);

/// Starts reloading, until the result is dropped.
pub fn watch(source: Source, mut keys: KeyGuard, state: Arc<AppState>) -> Result<Watcher> {
    let guests = state.guests.clone();
    let polled = Arc::downgrade(&state);
    std::thread::Builder::new()
        .name("loras".into())
        .spawn(move || poll_loras(&polled))
        .context("cannot watch the LoRAs")?;
    // A pipe cannot be read again.
    let path = source.path().filter(|path| path.is_file());
    let on_change = Box::new(move || {
        if let Err(error) = reload(&source, &mut keys, &state) {
            tracing::error!("the config was not reloaded, and the last good one stays: {error:#}");
        }
    });
    let config = path.map(|path| ConfigWatch { path, on_change });
    Watcher::start(guests, config).context("cannot watch for changes")
}

/// A LoRA can take seconds to read, so it has a thread apart from the guests'.
fn poll_loras(state: &Weak<AppState>) {
    while let Some(state) = state.upgrade() {
        if let ModelState::Ready(runtime) = state.model() {
            runtime.loras.refresh(&state.config().model.loras);
        }
        drop(state);
        std::thread::sleep(LORA_POLL);
    }
}

fn reload(source: &Source, keys: &mut KeyGuard, state: &AppState) -> Result<()> {
    let mut wanted = source.reload(&state.config())?;
    keys.secure(&mut wanted)?;
    let update = state.config().update(&wanted)?;
    if let ModelState::Ready(runtime) = state.model() {
        Loras::check(&update.config.model, &runtime.name)?;
    }
    for key in &update.deferred {
        tracing::warn!("{key} has changed, and keeps its old value until a restart");
    }
    if update.applied.is_empty() {
        return Ok(());
    }
    let (folder, limits) = (update.config.guests.folder(), update.config.guests.limits);
    if folder != state.guests.dir() || limits != state.guests.limits() {
        state.guests.reconfigure(folder, limits);
    }
    state.set_config(update.config);
    state.memories.migrate_to_tenants(&state.config().server.api_keys);
    tracing::info!(keys = %update.applied.join(", "), "the config was reloaded");
    Ok(())
}
