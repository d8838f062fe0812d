//! Which settings a running server can reload.

use anyhow::Result;

use super::{Config, keys};

/// The keys and sections that are read once, at start. `model.loras` is the one exception.
const NEED_RESTART: &[&str] = &[
    "model",
    "hooks.enabled",
    "hooks.layers",
    "hooks.allow_sliding",
    "hooks.max_write_ratio",
    "hooks.adapter",
    "hooks.device",
    "hooks.probe_dim",
    "hooks.slots",
    "hooks.slot_dim",
    "hooks.iterations",
    "recall",
    "kv",
    "speculation",
    "memory.path",
    "memory.url",
    "memory.connections",
    "memory.embedder",
    "memory.reranker",
    "memory.max_bytes",
    "memory.capacity",
    "memory.threshold",
    "memory.open_indexes",
    "server.host",
    "server.port",
    "server.max_concurrency",
    "server.max_step_tokens",
    "server.max_mixed_tokens",
    "server.max_queue",
    "server.log_format",
];

/// The result of offering new settings to a running server.
pub struct Update {
    /// The settings to put in force.
    pub config: Config,
    /// The changed keys that it has taken.
    pub applied: Vec<String>,
    /// The changed keys that keep their old values until a restart.
    pub deferred: Vec<String>,
}

impl Config {
    /// Takes from `wanted` all that can change while the server runs.
    pub fn update(&self, wanted: &Config) -> Result<Update> {
        let defaults = serde_json::to_value(Config::default())?;
        let (mut settings, wanted) = (serde_json::to_value(self)?, serde_json::to_value(wanted)?);
        let (mut applied, mut deferred) = (Vec::new(), Vec::new());
        for key in keys::list(&defaults, "") {
            let section = keys::get(&defaults, &key).and_then(|value| value.as_object());
            let value = keys::get(&wanted, &key);
            if section.is_some_and(|map| !map.is_empty()) || keys::get(&settings, &key) == value {
                continue;
            }
            if key != "model.loras" && NEED_RESTART.iter().any(|fixed| keys::is_within(&key, fixed))
            {
                deferred.push(key);
            } else {
                keys::set(&mut settings, &key, value.cloned().unwrap_or_default());
                applied.push(key);
            }
        }
        let config = Config {
            data: self.data.clone(),
            had_profiles: self.uses_profiles(),
            had_loras: self.uses_loras(),
            ..serde_json::from_value(settings)?
        };
        Ok(Update { config, applied, deferred })
    }
}
