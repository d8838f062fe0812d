//! The output folder, which one run holds at a time.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ws_train::student::Phase;

const LOCK: &str = ".lock";
const CHECKPOINT: &str = "checkpoint.bin";
/// This file makes a folder a model, so it is published last.
const CONFIG: &str = "config.json";

/// Holds the lock until it is dropped, or the process ends.
pub struct Folder {
    path: PathBuf,
    /// Whether this run made it.
    made: bool,
    _lock: File,
}

impl Folder {
    /// Refuses a folder that has anything in it, unless it is a run's.
    pub fn check(path: &Path) -> Result<()> {
        let entries = match fs::read_dir(path) {
            Ok(entries) => entries,
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            Err(cause) => bail!("--out: cannot use {}: {cause}", path.display()),
        };
        // A run may have been killed while it wrote its first checkpoint.
        let foreign = |name: &str| name != LOCK && !name.starts_with(CHECKPOINT);
        let mut names = entries.flatten().map(|entry| entry.file_name());
        if !path.join(CHECKPOINT).exists() && names.any(|name| foreign(&name.to_string_lossy())) {
            bail!(
                "--out: {} is not empty, and has no {CHECKPOINT} to resume from; name a new or empty folder",
                path.display()
            );
        }
        Ok(())
    }

    /// Makes the folder if need be, and locks it.
    pub fn lock(path: &Path) -> Result<Self> {
        let made = !path.exists();
        let lock = fs::create_dir_all(path).and_then(|()| File::create(path.join(LOCK)));
        let lock = lock.with_context(|| format!("--out: cannot write in {}", path.display()))?;
        // A file system that has no locks is no reason to stop.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("--out: another distillation is running in {}", path.display());
        }
        Ok(Self { path: path.to_owned(), made, _lock: lock })
    }

    /// Leaves things as they were before the lock, unless the run has written a checkpoint.
    pub fn discard_if_unused(self) {
        if !self.path.join(CHECKPOINT).exists() {
            // The caller is about to report a more useful error.
            let _ = fs::remove_file(self.path.join(LOCK));
            if self.made {
                let _ = fs::remove_dir(&self.path);
            }
        }
    }

    /// A file's text.
    pub fn read(&self, name: &str) -> Result<String> {
        let path = self.path.join(name);
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Replaces a file whole.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        self.replace(name.as_ref(), |temp| fs::write(temp, text))
    }

    fn replace(&self, name: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let path = self.path.join(name);
        let temp = path.with_added_extension("part");
        // A stale temporary file is rare. If it cannot be removed, the next line reports the error.
        let _ = fs::remove_file(&temp);
        let made = make(&temp).and_then(|()| fs::rename(&temp, &path));
        made.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Makes the folder itself a model, with a phase's files. They are linked where that works.
    pub fn publish(&self, phase: Phase) -> Result<()> {
        if self.path.join(CONFIG).exists() {
            return Ok(());
        }
        let source = self.path.join(format!("phase-{phase}").to_lowercase());
        let entries =
            fs::read_dir(&source).with_context(|| format!("cannot read {}", source.display()))?;
        let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
        names.sort_by_key(|name| name == CONFIG);
        for name in names {
            let file = source.join(&name);
            // A rename does nothing if both names are already links to one file.
            let _ = fs::remove_file(self.path.join(&name));
            self.replace(name.as_ref(), |temp| {
                fs::hard_link(&file, temp).or_else(|_| fs::copy(&file, temp).map(drop))
            })?;
        }
        Ok(())
    }
}
