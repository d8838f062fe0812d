//! Shared, read-only bytes: part of a mapped file or of a buffer.

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use ws_core::{Error, Result};

enum Storage {
    Mapped(Mmap),
    Owned(Vec<u8>),
}

/// A range of bytes that keeps its storage alive.
#[derive(Clone)]
pub(crate) struct Bytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a whole file.
    pub(crate) fn map(path: &Path) -> Result<Self> {
        let io = |cause| Error::io(path, cause);
        // Opening a pipe would block.
        if !path.metadata().map_err(io)?.is_file() {
            return Err(Error::invalid(path.display(), "expected a regular file"));
        }
        let file = File::open(path).map_err(io)?;
        // SAFETY: the map is only read. Nothing can stop another process from changing the file
        // under it, so the manual requires that a loaded checkpoint is not rewritten in place.
        let map = unsafe { Mmap::map(&file) }.map_err(io)?;
        Ok(Self { range: 0..map.len(), storage: Arc::new(Storage::Mapped(map)) })
    }

    /// Lets the OS drop the first `len` bytes of a mapped file from memory until they are next
    /// read.
    pub(crate) fn release_first(&self, len: usize) {
        if let Storage::Mapped(map) = &*self.storage {
            let (advice, len) = (memmap2::UncheckedAdvice::DontNeed, len.min(self.range.len()));
            // SAFETY: the map is of a file and is never written, so the same bytes come back.
            // If the advice is refused, they only stay.
            let _ = unsafe { map.unchecked_advise_range(advice, self.range.start, len) };
        }
    }

    /// `len` bytes from `start`, if there are that many.
    pub(crate) fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.range.len())?;
        let range = self.range.start + start..self.range.start + end;
        Some(Self { storage: Arc::clone(&self.storage), range })
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), storage: Arc::new(Storage::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &*self.storage {
            Storage::Mapped(map) => &map[self.range.clone()],
            Storage::Owned(bytes) => &bytes[self.range.clone()],
        }
    }
}
