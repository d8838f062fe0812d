//! A guest's assets, and the folder that they are read from.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::Limits;
use crate::files::{FileStamp, entries};
use crate::util::sha256;

/// A guest's assets by name. They are held in memory, so that a running request keeps its version
/// of them and the engine's thread reads no file.
#[derive(Default)]
pub(crate) struct Assets {
    files: BTreeMap<String, Arc<[u8]>>,
    sha256: Option<String>,
}

impl Assets {
    /// The digest is that of what `sha256sum` prints for the files, in the order of their names.
    fn new(files: BTreeMap<String, Arc<[u8]>>) -> Self {
        let lines = files.iter().map(|(name, bytes)| format!("{}  {name}\n", sha256(bytes)));
        let listing: String = lines.collect();
        Self { sha256: (!files.is_empty()).then(|| sha256(listing.as_bytes())), files }
    }

    pub fn get(&self, name: &str) -> Option<Arc<[u8]>> {
        self.files.get(name).cloned()
    }

    /// None if there are no files.
    pub fn sha256(&self) -> Option<&str> {
        self.sha256.as_deref()
    }
}

/// The files of an assets folder, by name.
pub(crate) fn list(dir: &Path) -> Result<Vec<(String, FileStamp)>, String> {
    let mut stamps = Vec::new();
    for (name, path) in entries(dir).map_err(|error| error.to_string())? {
        let stamp = FileStamp::of(&path).map_err(|error| format!("{name}: {error}"))?;
        if stamp.is_file {
            stamps.push((name, stamp));
        }
    }
    Ok(stamps)
}

/// Refuses files of these lengths as one guest's assets, if they are over its limit together.
pub(crate) fn check_size(lengths: impl Iterator<Item = u64>, limits: Limits) -> Result<(), String> {
    let (total, limit) = (lengths.fold(0, u64::saturating_add), limits.assets_mib);
    if total <= limits.assets_bytes() as u64 {
        return Ok(());
    }
    Err(format!("expected at most {limit} MiB (guests.limits.assets_mib), found {total} bytes"))
}

#[derive(Clone, Default)]
pub(crate) struct AssetFolder {
    /// None until a version has loaded.
    pub assets: Option<Arc<Assets>>,
    /// The stamps of the files that `assets` was read from. While they match, nothing is read
    /// again.
    pub stamps: Option<Vec<(String, FileStamp)>>,
    pub error: Option<String>,
}

impl AssetFolder {
    pub fn refresh(&mut self, dir: &Path, limits: Limits) -> Result<(), String> {
        let stamps = list(dir)?;
        if self.stamps.as_ref() == Some(&stamps) {
            return Ok(());
        }
        check_size(stamps.iter().map(|(_, stamp)| stamp.length), limits)?;
        let settled = stamps.iter().all(|(_, stamp)| stamp.is_settled());
        let mut files = BTreeMap::new();
        for (name, stamp) in &stamps {
            let bytes = stamp.read(&dir.join(name)).map_err(|error| format!("{name}: {error}"))?;
            files.insert(name.clone(), bytes.into());
        }
        // Requests keep sharing one copy for as long as the content is the same.
        if self.assets.as_ref().is_none_or(|assets| assets.files != files) {
            self.assets = Some(Arc::new(Assets::new(files)));
        }
        self.stamps = settled.then_some(stamps);
        Ok(())
    }
}
