//! Keeps a running server in step with its config file and its guests folder.

use std::sync::Arc;

use anyhow::{Context, Result};
use rand::distr::{Alphanumeric, SampleString};
use ws_wasm::{ConfigWatch, Watcher};

use super::announce;
use crate::config::{Config, Source};
use crate::state::AppState;

/// Sees to it that a server which other machines can reach always has an API key.
pub struct KeyGuard {
    loopback: bool,
    generated: Option<String>,
}

impl KeyGuard {
    /// A guard that has generated nothing yet.
    pub fn new(loopback: bool) -> Self {
        Self { loopback, generated: None }
    }

    /// Adds a key if one is needed. It is made and printed once, and outlasts reloads.
    pub fn secure(&mut self, config: &mut Config) {
        if self.loopback || !config.server.api_keys.is_empty() {
            return;
        }
        let key = self.generated.get_or_insert_with(|| {
            let key = format!("ws-{}", Alphanumeric.sample_string(&mut rand::rng(), 40));
            tracing::warn!("no API key is set, so one was generated and printed to stdout");
            announce(&format!("generated API key: {key}"));
            key
        });
        config.server.api_keys.push(key.clone());
    }
}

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
    let mut wanted = source.reload()?;
    keys.secure(&mut wanted);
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
    tracing::info!(keys = %update.applied.join(", "), "the config was reloaded");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_after(guard: &mut KeyGuard, configured: &[&str]) -> Vec<String> {
        let mut config = Config::default();
        config.server.api_keys = configured.iter().map(|&key| key.to_owned()).collect();
        guard.secure(&mut config);
        config.server.api_keys
    }

    #[test]
    fn off_loopback_one_generated_key_stands_in_whenever_none_is_configured() {
        let mut guard = KeyGuard::new(false);
        let generated = keys_after(&mut guard, &[]);
        assert_eq!(generated.len(), 1);
        assert_eq!(keys_after(&mut guard, &["mine"]), ["mine"]);
        assert_eq!(keys_after(&mut guard, &[]), generated);
        assert_ne!(keys_after(&mut KeyGuard::new(false), &[]), generated);
    }

    #[test]
    fn on_loopback_no_key_is_generated() {
        assert!(keys_after(&mut KeyGuard::new(true), &[]).is_empty());
    }
}
