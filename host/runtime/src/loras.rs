//! The LoRAs that are served, kept in step with their folders.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use ws_core::{Lora, ModelSpec, lock};
use ws_model::lora;

use crate::config::ModelConfig;

/// How long a folder's files must stay as they are before they are read.
const QUIET: Duration = Duration::from_millis(40);

/// For each file of a folder that is there: its device, inode, length and change time.
type Stamp = [Option<(u64, u64, u64, i64, i64)>; 2];

#[derive(Default)]
struct Entry {
    /// The folder as it was when it was last read, well or not.
    tried: Option<(PathBuf, Stamp)>,
    last_good: Option<Arc<Lora>>,
}

/// The newest good version of each configured LoRA.
pub struct Loras {
    spec: ModelSpec,
    entries: Mutex<BTreeMap<String, Entry>>,
}

impl Loras {
    pub(crate) fn new(spec: ModelSpec) -> Self {
        Self { spec, entries: Mutex::default() }
    }

    /// Fails if these settings' LoRAs cannot be served beside the model that is named `base`,
    /// whatever their folders hold.
    pub fn check(model: &ModelConfig, base: &str) -> Result<()> {
        for name in model.loras.keys() {
            ensure!(
                name != base && !model.aliases.contains(name),
                "model.loras: `{name}` is already a name of the model"
            );
        }
        Ok(())
    }

    /// The version for a new request; none until one has loaded.
    pub fn get(&self, name: &str) -> Option<Arc<Lora>> {
        lock(&self.entries).get(name)?.last_good.clone()
    }

    /// Reads the folders that are new or have changed, and forgets those that are not listed. A bad
    /// one is logged. This blocks, but never holds up [`Self::get`].
    pub fn refresh(&self, folders: &BTreeMap<String, PathBuf>) {
        lock(&self.entries).retain(|name, _| folders.contains_key(name));
        for (name, folder) in folders {
            let seen = (folder.clone(), stamp(folder));
            let tried = lock(&self.entries).get(name).and_then(|entry| entry.tried.clone());
            if tried.as_ref() == Some(&seen) {
                continue;
            }
            std::thread::sleep(QUIET);
            let outcome = lora::load(folder, &self.spec);
            if stamp(folder) != seen.1 {
                continue;
            }
            let mut entries = lock(&self.entries);
            let entry = entries.entry(name.clone()).or_default();
            entry.tried = Some(seen);
            match outcome {
                Ok(version) => {
                    entry.last_good = Some(Arc::new(version));
                    tracing::info!("the LoRA {name} was loaded");
                }
                Err(error) => tracing::error!("the LoRA {name} was not loaded: {error:#}"),
            }
        }
    }
}

/// A bound on what the configured LoRAs take in F32, whose files may hold 16-bit numbers.
pub(crate) fn most_bytes(model: &ModelConfig) -> u64 {
    let files = model.loras.values().flat_map(|folder| lora::FILES.map(|name| folder.join(name)));
    files.filter_map(|file| file.metadata().ok()).map(|file| 2 * file.len()).sum()
}

fn stamp(folder: &Path) -> Stamp {
    lora::FILES.map(|name| {
        let file = folder.join(name).metadata().ok()?;
        Some((file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
    })
}
