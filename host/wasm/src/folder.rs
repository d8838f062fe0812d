//! The guests folder as it was last read: the last good version of each file, and any error since.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::assets::{AssetFolder, Assets};
use crate::files::{FileStamp, Listing, check_name};
use crate::program::{Program, too_large};
use crate::util::sha256;
use crate::{Kind, Limits};

#[derive(Clone)]
pub(crate) struct Folder {
    pub dir: PathBuf,
    pub limits: Limits,
    guests: BTreeMap<String, GuestFile>,
    assets: BTreeMap<String, AssetFolder>,
    /// Why the folder could not be listed. None once any listing has succeeded.
    list_error: Option<String>,
}

impl Folder {
    pub fn new(dir: PathBuf, limits: Limits) -> Self {
        Self {
            dir,
            limits,
            guests: BTreeMap::new(),
            assets: BTreeMap::new(),
            list_error: Some("it has not been read".into()),
        }
    }

    pub fn reconfigure(&mut self, dir: PathBuf, limits: Limits) {
        if dir != self.dir {
            *self = Self::new(dir, limits);
        } else if limits != self.limits {
            // Files that the old limits refused may load now, so read them again.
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

    pub fn assets_path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.assets"))
    }

    /// Takes the compiled form of a file that was just written, so that it is not compiled twice.
    pub fn insert(&mut self, name: &str, program: Arc<Program>) {
        tracing::info!(guest = name, sha256 = %program.sha256, "installed a {}", program.kind);
        let file = GuestFile { program: Some(program), ..GuestFile::default() };
        self.guests.insert(name.into(), file);
    }

    pub fn scan(&mut self) {
        let listing = match Listing::of(&self.dir) {
            Ok(listing) => listing,
            Err(error) => {
                tracing::warn!("guests stay as they are: {}: {error}", self.dir.display());
                if let Some(cause) = &mut self.list_error {
                    *cause = format!("{}: {error}", self.dir.display());
                }
                return;
            }
        };
        let is_first = self.list_error.take().is_some();
        for name in self.guests.keys().filter(|name| !listing.guests.contains_key(*name)) {
            tracing::info!(guest = name.as_str(), "removed");
        }
        self.guests.retain(|name, _| listing.guests.contains_key(name));
        self.assets.retain(|name, _| listing.assets.contains_key(name));
        for (name, path) in &listing.guests {
            let new = || GuestFile { at_startup: is_first, ..GuestFile::default() };
            let file = self.guests.entry(name.clone()).or_insert_with(new);
            let error = file.refresh(name, path, self.limits).err();
            record_error(name, &mut file.error, error);
        }
        for (name, path) in &listing.assets {
            let folder = self.assets.entry(name.clone()).or_default();
            let error = folder.refresh(path, self.limits).err().map(|e| format!("its assets: {e}"));
            record_error(name, &mut folder.error, error);
        }
    }

    pub fn program(&self, kind: Kind, name: &str) -> Option<&Arc<Program>> {
        self.guests.get(name)?.program.as_ref().filter(|program| program.kind == kind)
    }

    pub fn programs(&self) -> impl Iterator<Item = (&str, Option<&Program>)> {
        self.guests.iter().map(|(name, file)| (name.as_str(), file.program.as_deref()))
    }

    /// None if the guest has no assets folder.
    pub fn assets(&self, name: &str) -> Option<Arc<Assets>> {
        self.assets.get(name)?.assets.clone()
    }

    /// The error that stops this guest from running, if any. A file that first appears broken after
    /// startup does not count, because the built-in is then the last good version.
    pub fn load_error(&self, name: &str) -> Option<&str> {
        let file = self.guests.get(name).filter(|file| file.at_startup && file.program.is_none());
        let assets = self.assets.get(name).filter(|folder| folder.assets.is_none());
        (self.list_error.as_deref())
            .or(file.and_then(|file| file.error.as_deref()))
            .or(assets.and_then(|folder| folder.error.as_deref()))
    }

    pub fn file_error(&self, name: &str) -> Option<&str> {
        self.guests.get(name)?.error.as_deref()
    }

    pub fn assets_error(&self, name: &str) -> Option<&str> {
        self.assets.get(name)?.error.as_deref()
    }
}

/// Stores an error, and logs it if it differs from the previous one.
fn record_error(name: &str, kept: &mut Option<String>, error: Option<String>) {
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
    /// Whether it was there when the folder was first read.
    at_startup: bool,
    /// The stamp of the file that `program` was read from. While it matches, nothing is read again.
    stamp: Option<FileStamp>,
    /// The hash and the error of the last content that did not load.
    failed: Option<(String, String)>,
    error: Option<String>,
}

impl GuestFile {
    fn refresh(&mut self, name: &str, path: &Path, limits: Limits) -> Result<(), String> {
        check_name(name).map_err(|error| error.to_string())?;
        let unreadable = |error: std::io::Error| format!("it cannot be read: {error}");
        let stamp = FileStamp::of(path).map_err(unreadable)?;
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
