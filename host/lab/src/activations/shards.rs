//! The output folder: `manifest.json`, and shards named `FIRST-LAST.safetensors` after their inputs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use ws_runtime::activations::{Captured, Selection};

/// The most inputs in a shard, which keeps its header within what safetensors allows.
pub const MAX_INPUTS: usize = 4096;
const MANIFEST: &str = "manifest.json";
/// Holds the shard that is being written, so that a kill leaves its remains in one place.
const SCRATCH: &str = ".partial";

pub struct Shards {
    folder: PathBuf,
    /// The first input that the shards so far lack.
    pub first_missing: usize,
    /// Keeps a second run out of the folder.
    _lock: File,
}

/// The date of the run that a folder holds, if it holds one.
pub fn date_of(folder: &Path) -> Option<String> {
    let manifest: Value = serde_json::from_slice(&fs::read(folder.join(MANIFEST)).ok()?).ok()?;
    manifest["date"].as_str().map(String::from)
}

impl Shards {
    /// Opens a folder that is empty, or that a run with the same manifest has begun.
    pub fn open(folder: &Path, manifest: &Value) -> Result<Self> {
        let (name, path) = (folder.display(), folder.join(MANIFEST));
        let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder));
        let lock = lock.with_context(|| format!("--out: cannot make the folder {name}"))?;
        lock.try_lock().with_context(|| format!("--out: another run is writing to {name}"))?;
        let mut files = Vec::new();
        for entry in fs::read_dir(folder)? {
            files.extend(
                entry?.file_name().into_string().ok().filter(|file| !file.starts_with('.')),
            );
        }
        if files.iter().any(|file| file == MANIFEST) {
            let earlier: Value = serde_json::from_slice(&fs::read(&path)?)
                .with_context(|| path.display().to_string())?;
            let mut fields = manifest.as_object().into_iter().flatten();
            if let Some((key, _)) = fields.find(|&(key, value)| earlier[key] != *value) {
                bail!("--out: {name} holds another run, whose `{key}` differs; name a new folder");
            }
        } else {
            ensure!(files.is_empty(), "--out: {name} is not empty, and has no {MANIFEST}");
            ws_core::files::write_atomically(&path, format!("{manifest:#}\n").as_bytes(), 0o666)?;
        }
        let range = |file: &String| {
            let (first, last) = file.strip_suffix(".safetensors")?.split_once('-')?;
            Some((first.parse::<usize>().ok()?, last.parse::<usize>().ok()?))
        };
        let mut ranges: HashMap<usize, usize> = files.iter().filter_map(range).collect();
        let mut first_missing = 0;
        while let Some(last) = ranges.remove(&first_missing) {
            first_missing = last.saturating_add(1);
        }
        ensure!(
            ranges.is_empty() && manifest["inputs"].as_u64() >= Some(first_missing as u64),
            "--out: {name} lacks the shard that begins at input {first_missing}; remove the later ones to resume"
        );
        Ok(Self { folder: folder.into(), first_missing, _lock: lock })
    }

    /// Writes a shard whole or not at all.
    pub fn write(&self, selection: &Selection, shard: &[Captured]) -> Result<()> {
        let (first, scratch) = (shard[0].index, self.folder.join(SCRATCH));
        let path =
            self.folder.join(format!("{first:08}-{:08}.safetensors", first + shard.len() - 1));
        let write = || -> Result<()> {
            let partial = scratch.join("shard");
            fs::create_dir_all(&scratch)?;
            selection.write(shard, &partial)?;
            fs::set_permissions(&partial, self.folder.join(MANIFEST).metadata()?.permissions())?;
            File::open(&partial)?.sync_all()?;
            fs::rename(&partial, &path)?;
            Ok(fs::remove_dir_all(&scratch)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
