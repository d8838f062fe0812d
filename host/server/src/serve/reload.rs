//! Keeps a running server in step with its config file and its guests folder.

use std::sync::Arc;

use anyhow::{Context, Result};
use ws_runtime::config::Source;
use ws_wasm::{ConfigWatch, Watcher};

use super::keys::KeyGuard;
use crate::state::AppState;

/// Starts reloading, until the result is dropped.
pub fn watch(source: Source, mut keys: KeyGuard, state: Arc<AppState>) -> Result<Watcher> {
    let guests = state.guests.clone();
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

fn reload(source: &Source, keys: &mut KeyGuard, state: &AppState) -> Result<()> {
    let mut wanted = source.reload(&state.config())?;
    keys.secure(&mut wanted)?;
    let update = state.config().update(&wanted)?;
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
