//! The layout of the guests folder: `NAME.wasm`, and the files in `NAME.assets/`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::Error;
use crate::util::abbreviate;

const MAX_NAME_BYTES: usize = 128;

/// Accepts only what is safe as a file's stem, so that a name is never a path.
pub(crate) fn check_name(name: &str) -> Result<(), Error> {
    let plain = |character: char| character.is_alphanumeric() || "-_.".contains(character);
    let fits = (1..=MAX_NAME_BYTES).contains(&name.len());
    if fits && !name.starts_with('.') && name.chars().all(plain) {
        return Ok(());
    }
    Err(Error::BadName(abbreviate(name.into(), MAX_NAME_BYTES)))
}

pub(crate) fn check_asset_name(name: &str) -> Result<(), Error> {
    check_name(name)
        .map_err(|error| Error::Invalid(format!("an asset is named as a guest is: {error}")))
}

/// A folder's entries by name. Hidden ones, such as editors' drafts and Kubernetes' `..data`, are
/// left out, and a folder that is not there is empty.
pub(crate) fn entries(dir: &Path) -> io::Result<BTreeMap<String, PathBuf>> {
    let mut entries = BTreeMap::new();
    let listing = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(entries),
        listing => listing?,
    };
    for entry in listing {
        let entry = entry?;
        if let Ok(name) = entry.file_name().into_string()
            && !name.starts_with('.')
        {
            entries.insert(name, entry.path());
        }
    }
    Ok(entries)
}

/// What a guests folder holds, by guest.
#[derive(Default)]
pub(crate) struct Listing {
    pub guests: BTreeMap<String, PathBuf>,
    pub assets: BTreeMap<String, PathBuf>,
}

impl Listing {
    pub fn of(dir: &Path) -> io::Result<Self> {
        let mut listing = Self::default();
        for (name, path) in entries(dir)? {
            if let Some(guest) = name.strip_suffix(".wasm") {
                listing.guests.insert(guest.into(), path);
            } else if let Some(guest) = name.strip_suffix(".assets") {
                listing.assets.insert(guest.into(), path);
            }
        }
        Ok(listing)
    }
}

/// File metadata that changes when the content does, or when the path leads to another file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStamp {
    identity: (u64, u64),
    pub length: u64,
    /// The inode's change time, which copying tools cannot preserve.
    changed: (i64, i64),
    pub is_file: bool,
}

impl FileStamp {
    pub fn of(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        Ok(Self {
            identity: (metadata.dev(), metadata.ino()),
            length: metadata.len(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
            is_file: metadata.is_file(),
        })
    }

    /// Whether the stamp is old enough to trust. File times are coarse, so a file that has just
    /// changed can change again without getting a new stamp.
    pub fn is_settled(&self) -> bool {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        now.as_secs().abs_diff(self.changed.0.unsigned_abs()) > 2
    }

    /// Reads the stamped file, and no more of it than the stamp says.
    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        if !self.is_file {
            return Err(io::Error::other("expected a regular file"));
        }
        let mut bytes = Vec::new();
        File::open(path)?.take(self.length).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
