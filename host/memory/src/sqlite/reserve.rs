//! Disk space that is held back for deleting.
//!
//! SQLite writes a deletion to its log before any space comes free, and cannot empty that log
//! unless the database can take the pages that wait in it. On a full disk both need room.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use rusqlite::Connection;

use crate::Error;

/// Room for the log of a small deletion.
const LOG_BYTES: u64 = 1 << 20;
/// The cap on the reserve. It exceeds what the log holds between two automatic checkpoints.
const MAX_BYTES: u64 = 8 << 20;

/// The file `DATABASE.reserve`, which holds zeros.
pub(super) struct Reserve {
    database: PathBuf,
    path: PathBuf,
}

impl Reserve {
    pub(super) fn beside(database: &Path) -> Self {
        Self { database: database.into(), path: database.with_added_extension("reserve") }
    }

    /// Grows the file to what the database, as `connection` sees it, would need.
    pub(super) fn fill(&self, connection: &Connection) -> Result<(), Error> {
        let sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let size: i64 = connection.prepare_cached(sql)?.query_row([], |row| row.get(0))?;
        let length = |path: &Path| path.metadata().map_or(0, |file| file.len());
        let waiting = size.unsigned_abs().saturating_sub(length(&self.database));
        let missing = (LOG_BYTES + waiting).min(MAX_BYTES).saturating_sub(length(&self.path));
        if missing == 0 {
            return Ok(());
        }
        let file = OpenOptions::new().create(true).append(true).open(&self.path);
        match file.and_then(|mut file| io::copy(&mut io::repeat(0).take(missing), &mut file)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) =>
            {
                Err(Error::NoRoom(error.to_string()))
            }
            // Any other failure says nothing about the space that is left, so the write goes on.
            _ => Ok(()),
        }
    }

    /// Gives the space back. False if none was held.
    pub(super) fn release(&self) -> bool {
        fs::remove_file(&self.path).is_ok()
    }
}
