//! The schema's versions.

use std::time::Duration;

use rusqlite::{Connection, ErrorCode, Transaction, TransactionBehavior};

use crate::Error;
use crate::database::postings;

/// "wsHM", in the file's header.
const APPLICATION_ID: i64 = 0x7773_484D;

/// Entry `n` takes a database from version `n` to `n + 1`. A released entry is never edited.
const MIGRATIONS: [&str; 3] =
    [include_str!("v1.sql"), include_str!("v2.sql"), include_str!("v3.sql")];
/// The version that last changed what a text's terms are.
const TERMS_VERSION: usize = 2;

#[derive(Debug, thiserror::Error)]
pub(super) enum OpenError {
    #[error("it belongs to another program")]
    Foreign,
    #[error("expected schema version {newest} or older, found {found}; use a newer ws-host")]
    Newer { found: i64, newest: usize },
    #[error("its file system does not support SQLite's write-ahead log")]
    NoWal,
    #[error(transparent)]
    Store(#[from] Error),
}

impl From<rusqlite::Error> for OpenError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Store(error.into())
    }
}

/// Brings an empty or older database to the newest version. It writes nothing to one it refuses.
pub(super) fn migrate(connection: &Connection) -> Result<(), OpenError> {
    if version(connection)? == 0 {
        // Lets a deletion give space back on a disk that has no room for a rewrite.
        connection.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
    }
    enable_wal(connection)?;
    // A second read also creates the log, if the file has only now been given one.
    if version(connection)? == MIGRATIONS.len() {
        return Ok(());
    }
    let transaction = Transaction::new_unchecked(connection, TransactionBehavior::Immediate)?;
    // Read again, since another process may have come first.
    let found = version(&transaction)?;
    for migration in &MIGRATIONS[found..] {
        transaction.execute_batch(migration)?;
    }
    if found < TERMS_VERSION {
        postings::rebuild(connection)?;
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", MIGRATIONS.len() as i64)?;
    Ok(transaction.commit()?)
}

fn version(connection: &Connection) -> Result<usize, OpenError> {
    let header: (i64, i64, i64) = connection.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)),
    )?;
    match header {
        (0, 0, 0) => Ok(0),
        (APPLICATION_ID, version @ 1.., _) if version as usize <= MIGRATIONS.len() => {
            Ok(version as usize)
        }
        (APPLICATION_ID, found @ 1.., _) => {
            Err(OpenError::Newer { found, newest: MIGRATIONS.len() })
        }
        _ => Err(OpenError::Foreign),
    }
}

/// Turns on the write-ahead log. SQLite does not wait for another process that is doing the same.
fn enable_wal(connection: &Connection) -> Result<(), OpenError> {
    let mut tries = 0;
    loop {
        let mode =
            connection.query_row("PRAGMA journal_mode = WAL", [], |row| row.get::<_, String>(0));
        match mode {
            Ok(mode) if mode == "wal" => return Ok(()),
            Ok(_) => return Err(OpenError::NoWal),
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) && tries < 5 =>
            {
                tries += 1;
                std::thread::sleep(Duration::from_millis(20 << tries));
            }
            Err(error) => return Err(error.into()),
        }
    }
}
