//! The guests folder as it was last read: the last good version of each file, and any error since.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::files::{Listing, Stamp, check_name, entries};
use crate::limits::mib;
use crate::program::{Program, sha256, too_large};
use crate::{Kind, Limits};

/// A guest's assets by name. They are held in memory, so that a running request keeps its version
/// of them and the engine's thread reads no file.
pub(crate) type Assets = BTreeMap<String, Arc<[u8]>>;

#[derive(Clone)]
pub(crate) struct Folder {
    pub dir: PathBuf,
    pub limits: Limits,
    guests: BTreeMap<String, GuestFile>,
    assets: BTreeMap<String, AssetFolder>,
}

impl Folder {
    pub fn new(dir: PathBuf, limits: Limits) -> Self {
        Self { dir, limits, guests: BTreeMap::new(), assets: BTreeMap::new() }
    }

    pub fn reconfigure(&mut self, dir: PathBuf, limits: Limits) {
        if dir != self.dir {
            *self = Self::new(dir, limits);
        } else if limits != self.limits {
            // What the old limits refused may load now.
            self.limits = limits;
            for file in self.guests.values_mut() {
                (file.stamp, file.failed) = (None, None);
            }
            for folder in self.assets.values_mut() {
                folder.stamps = None;
            }
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.wasm"))
    }

    /// Takes the compiled form of a file that was just written, so that it is not compiled twice.
    pub fn adopt(&mut self, name: &str, program: Arc<Program>) {
        tracing::info!(guest = name, sha256 = %program.sha256, "installed a {}", program.kind);
        let file = GuestFile { program: Some(program), ..GuestFile::default() };
        self.guests.insert(name.into(), file);
    }

    pub fn scan(&mut self) {
        let listing = match Listing::of(&self.dir) {
            Ok(listing) => listing,
            Err(error) => {
                tracing::warn!("guests stay as they are: {}: {error}", self.dir.display());
                return;
            }
        };
        for name in self.guests.keys().filter(|name| !listing.guests.contains_key(*name)) {
            tracing::info!(guest = name.as_str(), "removed");
        }
        self.guests.retain(|name, _| listing.guests.contains_key(name));
        self.assets.retain(|name, _| listing.assets.contains_key(name));
        for (name, path) in &listing.guests {
            let file = self.guests.entry(name.clone()).or_default();
            let error = file.refresh(name, path, self.limits).err();
            report(name, &mut file.error, error);
        }
        for (name, path) in &listing.assets {
            let folder = self.assets.entry(name.clone()).or_default();
            let error = folder.refresh(path, self.limits).err();
            report(name, &mut folder.error, error.map(|error| format!("its assets: {error}")));
        }
    }

    pub fn program(&self, kind: Kind, name: &str) -> Option<&Arc<Program>> {
        self.guests.get(name)?.program.as_ref().filter(|program| program.kind == kind)
    }

    pub fn programs(&self) -> impl Iterator<Item = (&str, Option<&Program>)> {
        self.guests.iter().map(|(name, file)| (name.as_str(), file.program.as_deref()))
    }

    pub fn assets(&self, name: &str) -> Arc<Assets> {
        self.assets.get(name).map(|folder| folder.assets.clone()).unwrap_or_default()
    }

    pub fn file_error(&self, name: &str) -> Option<&str> {
        self.guests.get(name)?.error.as_deref()
    }

    pub fn assets_error(&self, name: &str) -> Option<&str> {
        self.assets.get(name)?.error.as_deref()
    }
}

/// Keeps an error, and logs it if it is news.
fn report(name: &str, kept: &mut Option<String>, error: Option<String>) {
    if let Some(cause) = &error
        && error != *kept
    {
        tracing::warn!(guest = name, "not loaded, so any earlier version stays: {cause}");
    }
    *kept = error;
}

#[derive(Clone, Default)]
struct GuestFile {
    program: Option<Arc<Program>>,
    /// While the file has this stamp, it holds `program`.
    stamp: Option<Stamp>,
    /// The hash and the error of the last content that did not load.
    failed: Option<(String, String)>,
    error: Option<String>,
}

impl GuestFile {
    fn refresh(&mut self, name: &str, path: &Path, limits: Limits) -> Result<(), String> {
        check_name(name).map_err(|error| error.to_string())?;
        let unreadable = |error: std::io::Error| format!("it cannot be read: {error}");
        let stamp = Stamp::of(path).map_err(unreadable)?;
        if self.stamp == Some(stamp) {
            return Ok(());
        }
        if stamp.length > limits.module_bytes() as u64 {
            return Err(too_large(stamp.length, limits));
        }
        let settled = stamp.is_settled();
        let bytes = stamp.read(path).map_err(unreadable)?;
        let hash = sha256(&bytes);
        if let Some((_, error)) = self.failed.as_ref().filter(|(failed, _)| *failed == hash) {
            return Err(error.clone());
        }
        if self.program.as_ref().is_none_or(|program| program.sha256 != hash) {
            let program = Program::load(name, &bytes, limits)
                .map_err(|error| error.to_string())
                .inspect_err(|error| self.failed = Some((hash, error.clone())))?;
            tracing::info!(guest = name, sha256 = %program.sha256, "loaded a {}", program.kind);
            self.program = Some(Arc::new(program));
        }
        self.stamp = settled.then_some(stamp);
        Ok(())
    }
}

#[derive(Clone, Default)]
struct AssetFolder {
    assets: Arc<Assets>,
    /// While the files are these, they hold `assets`.
    stamps: Option<Vec<(String, Stamp)>>,
    error: Option<String>,
}

impl AssetFolder {
    fn refresh(&mut self, dir: &Path, limits: Limits) -> Result<(), String> {
        let mut stamps = Vec::new();
        for (name, path) in entries(dir).map_err(|error| error.to_string())? {
            let stamp = Stamp::of(&path).map_err(|error| format!("{name}: {error}"))?;
            if stamp.is_file {
                stamps.push((name, stamp));
            }
        }
        if self.stamps.as_ref() == Some(&stamps) {
            return Ok(());
        }
        let total =
            stamps.iter().fold(0, |total: u64, (_, stamp)| total.saturating_add(stamp.length));
        let limit = limits.assets_mib;
        if total > mib(limit) as u64 {
            return Err(format!(
                "expected at most {limit} MiB (guests.limits.assets_mib), found {total} bytes"
            ));
        }
        let settled = stamps.iter().all(|(_, stamp)| stamp.is_settled());
        let mut assets = Assets::new();
        for (name, stamp) in &stamps {
            let bytes = stamp.read(&dir.join(name)).map_err(|error| format!("{name}: {error}"))?;
            assets.insert(name.clone(), bytes.into());
        }
        // Requests keep sharing one copy for as long as the content is the same.
        if *self.assets != assets {
            self.assets = Arc::new(assets);
        }
        self.stamps = settled.then_some(stamps);
        Ok(())
    }
}
