//! One repository's part of the shared cache.
//!
//! `blobs/ETAG` holds a file's bytes, `snapshots/COMMIT/NAME` links to them, and `refs/REVISION`
//! names a commit. `.listings/COMMIT`, which only ws-host reads, has the names of all its files, a
//! line each. Each is created atomically.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use ws_core::files::write_atomically;

use super::is_hash;

const LISTINGS: &str = ".listings";

pub(super) struct Cache {
    pub folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// What a revision was when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_hash(revision, 40) {
            return Some(revision.to_owned());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_hash(commit.trim(), 40).then(|| commit.trim().to_owned())
    }

    /// The folder of that commit.
    pub fn snapshot_of(&self, revision: &str) -> Option<PathBuf> {
        Some(self.snapshot(&self.commit_of(revision)?))
    }

    /// The names of a commit's files, fetched or not, if they were kept.
    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        let text = fs::read_to_string(self.folder.join(LISTINGS).join(commit)).ok()?;
        Some(text.lines().map(str::to_owned).collect())
    }

    pub fn set_listing(&self, commit: &str, names: &[String]) -> io::Result<()> {
        let path = self.folder.join(LISTINGS).join(commit);
        write_atomically(&path, names.join("\n").as_bytes(), 0o666)
    }

    pub fn set_ref(&self, revision: &str, commit: &str) -> io::Result<()> {
        if revision == commit {
            return Ok(());
        }
        let _lock = self.lock("refs")?;
        let partial = self.folder.join("ref.incomplete");
        let path = self.folder.join("refs").join(revision);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(&partial, commit)?;
        fs::rename(partial, path)
    }

    /// Puts a file in a snapshot. Unless its blob is there already, `fill` completes it, and is
    /// given whatever an interrupted download left, open for reading and appending.
    pub fn add(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let _lock = self.lock(etag)?;
        let blobs = self.folder.join("blobs");
        let blob = blobs.join(etag);
        if !blob.exists() {
            fs::create_dir_all(&blobs)?;
            let partial = blobs.join(format!("{etag}.incomplete"));
            let mut file = File::options().read(true).append(true).create(true).open(&partial)?;
            fill(&mut file)?;
            file.sync_all()?;
            fs::rename(partial, &blob)?;
        }

        let link = self.snapshot(commit).join(name);
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        // A relative link survives a move of the cache.
        let target = format!("{}blobs/{etag}", "../".repeat(name.split('/').count() + 1));
        match std::os::unix::fs::symlink(target, link) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome,
        }
    }

    /// Takes a file lock, which the Python client also honours. Dropping the file releases it.
    fn lock(&self, name: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(format!("{name}.lock"));
        let file = File::create(&path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!(lock = %path.display(), "waiting for another download");
                file.lock()?;
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
        Ok(file)
    }
}
