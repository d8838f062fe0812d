//! A folder that is written under a temporary name, so that readers never see it half written.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use ws_core::{Error, Result};

/// Fails unless [`write_folder`](super::write_folder) would accept `out`, so that a caller can
/// find out before it does long work.
pub fn check_vacant(out: &Path) -> Result<()> {
    destination(out).map(drop)
}

/// The absolute path that the finished folder is renamed to.
fn destination(out: &Path) -> Result<PathBuf> {
    let failed = |cause: io::Error| Error::write(out, cause);
    match out.symlink_metadata() {
        Ok(_) => {}
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            return std::path::absolute(out).map_err(failed);
        }
        Err(cause) => return Err(failed(cause)),
    }
    if !out.is_dir() {
        return Err(Error::write(out, "it exists and is not a folder; name a new or empty folder"));
    }
    if fs::read_dir(out).map_err(failed)?.next().is_some() {
        return Err(Error::write(out, "it is not empty; name a new or empty folder"));
    }
    let folder = out.canonicalize().map_err(failed)?;
    if is_mount_point(&folder) {
        return Err(Error::write(out, "it is a mount point; name a new folder inside it"));
    }
    Ok(folder)
}

/// A folder cannot be renamed onto a mount point.
fn is_mount_point(folder: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
    device(folder) != folder.parent().and_then(device)
}

/// The temporary folder. Dropping it removes it, unless it has been published.
pub(super) struct StagingDir {
    folder: TempDir,
    destination: PathBuf,
}

impl StagingDir {
    /// Makes an empty sibling of `out`.
    pub(super) fn begin(out: &Path) -> Result<Self> {
        let destination = destination(out)?;
        let (Some(parent), Some(name)) = (destination.parent(), destination.file_name()) else {
            return Err(Error::write(out, "the path does not end in a folder's name"));
        };
        let failed = |cause: io::Error| Error::write(out, cause);
        fs::create_dir_all(parent).map_err(failed)?;
        let prefix = format!("{}.partial-", name.display());
        // A killed process cannot clean up, and what it leaves may be large.
        for sibling in fs::read_dir(parent).into_iter().flatten().flatten() {
            if sibling.file_name().to_string_lossy().starts_with(&prefix) {
                let path = sibling.path();
                tracing::warn!("{} is unfinished; delete it if its run has ended", path.display());
            }
        }
        let folder = tempfile::Builder::new().prefix(&prefix).tempdir_in(parent).map_err(failed)?;
        Ok(Self { folder, destination })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Renaming replaces an empty folder, and fails if something has been put there meanwhile.
    pub(super) fn publish(&self) -> io::Result<()> {
        fs::rename(self.path(), &self.destination)
    }
}
