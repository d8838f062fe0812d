//! Erases deleted data from the database's files.
//!
//! A deletion overwrites its rows. But FTS5 keeps a deleted term until its segments merge, a page
//! keeps stray copies of rows that have moved, and the log keeps old pages. So the database is
//! rewritten afterwards.

use std::time::Instant;

use rusqlite::Connection;
use ws_core::lock;

use super::file::{SqliteFile, truncate_wal};
use crate::Error;

/// The id of the latest pending erasure.
pub(crate) fn pending_erasure(connection: &Connection) -> Result<Option<i64>, Error> {
    Ok(connection.query_row("SELECT max(id) FROM erasures", [], |row| row.get(0))?)
}

impl SqliteFile {
    /// Rewrites the files if an erasure is pending. If the disk has no room for that, it shrinks
    /// them instead, and the erasure stays pending.
    pub(crate) fn erase(&self) -> Result<(), Error> {
        let mut not_before = lock(&self.next_rewrite);
        let connection = self.connect()?;
        if pending_erasure(&connection)?.is_none() {
            return Ok(());
        }
        std::thread::sleep(not_before.saturating_duration_since(Instant::now()));
        let (_writer, started) = (lock(&self.writer), Instant::now());
        let outcome = match self.retry_with_reserve(&connection, || rewrite(&connection)) {
            Err(Error::NoRoom(_)) => release_free_pages(&connection),
            outcome => outcome,
        };
        *not_before = Instant::now() + started.elapsed();
        // If this fails, so will the next write, which tries again.
        let _ = self.reserve.fill(&connection);
        outcome
    }
}

fn rewrite(connection: &Connection) -> Result<(), Error> {
    let last = pending_erasure(connection)?;
    // The pragma upgrades a database that was created without incremental vacuuming.
    connection.execute_batch(
        "INSERT INTO terms (terms) VALUES ('optimize'); PRAGMA auto_vacuum = INCREMENTAL; VACUUM;",
    )?;
    truncate_wal(connection)?;
    connection.execute("DELETE FROM erasures WHERE id <= ?1", [last])?;
    Ok(())
}

/// Gives the database's free pages back to the file system, a few at a time.
fn release_free_pages(connection: &Connection) -> Result<(), Error> {
    let mut released = true;
    loop {
        match truncate_wal(connection) {
            Ok(()) if released => {}
            // The deletion stands, though no room could be made.
            Ok(()) | Err(Error::NoRoom(_)) => return Ok(()),
            Err(error) => return Err(error),
        }
        // The pragma returns a row for each freed page, and none if the database cannot shrink in
        // place.
        let mut vacuum = connection.prepare_cached("PRAGMA incremental_vacuum(32)")?;
        let pages = vacuum.query_map([], |_| Ok(()))?.collect::<Result<Vec<()>, _>>();
        released = pages.is_ok_and(|pages| !pages.is_empty());
    }
}
