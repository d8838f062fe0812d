//! SQLite: connections and transactions here, and each table's statements in its module.

pub(crate) mod episodes;
pub(crate) mod keys;
pub(crate) mod namespaces;
pub(crate) mod postings;
mod schema;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) use namespaces::Shelf;
use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior};

use crate::Error;

/// How long to wait for another process's write.
const PATIENCE: Duration = Duration::from_secs(60);

/// One file, with a connection for each thread that is using it.
pub(crate) struct Database {
    path: PathBuf,
    idle: Mutex<Vec<Connection>>,
    /// Queues this process's writers, which SQLite would leave to sleep and poll.
    writer: Mutex<()>,
}

impl Database {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let refuse = |reason: String| Error::Open { path: path.into(), reason };
        // SQLite gives names such as `:memory:` a meaning of their own.
        let path = std::path::absolute(path).map_err(|error| refuse(error.to_string()))?;
        create_private(&path).map_err(|error| refuse(error.to_string()))?;
        let connection = connect(&path).map_err(|error| refuse(error.to_string()))?;
        schema::migrate(&connection).map_err(|error| refuse(error.to_string()))?;
        Ok(Self { path, idle: Mutex::new(vec![connection]), writer: Mutex::new(()) })
    }

    /// A connection to read with. Each statement sees the latest commit of any process.
    pub(crate) fn connect(&self) -> Result<Lease<'_>, Error> {
        let idle = lock(&self.idle).pop();
        let connection = idle.map_or_else(|| connect(&self.path), Ok)?;
        Ok(Lease { database: self, connection: Some(connection) })
    }

    /// Runs `work` in one transaction, which is on disk if this succeeds and undone if not.
    pub(crate) fn change<T>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _writer = lock(&self.writer);
        let connection = self.connect()?;
        let transaction = Transaction::new_unchecked(&connection, TransactionBehavior::Immediate)?;
        let value = work(&transaction)?;
        transaction.commit()?;
        Ok(value)
    }

    /// If an erasure is owed, rewrites the files so that no deleted byte is left in them, and
    /// calls `also` to do the same for the files beside them.
    pub(crate) fn erase(
        &self,
        also: impl FnOnce(&Connection) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _writer = lock(&self.writer);
        let connection = self.connect()?;
        let last: Option<i64> =
            connection.query_row("SELECT max(id) FROM erasures", [], |row| row.get(0))?;
        let Some(last) = last else { return Ok(()) };
        also(&connection)?;
        // FTS5 keeps a deleted term until its segments merge, a page keeps stray copies of rows
        // that have moved, and the log keeps old pages.
        connection.execute_batch("INSERT INTO terms (terms) VALUES ('optimize'); VACUUM;")?;
        if connection
            .query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0))?
        {
            return Err(std::io::Error::other("another program is reading the database").into());
        }
        connection.execute("DELETE FROM erasures WHERE id <= ?1", [last])?;
        Ok(())
    }
}

/// Notes, in the transaction that deletes, that [`Database::erase`] has work to do.
pub(crate) fn owe_erasure(transaction: &Connection) -> Result<(), Error> {
    Ok(transaction.execute_batch("INSERT INTO erasures DEFAULT VALUES")?)
}

/// A connection that goes back to its pool.
pub(crate) struct Lease<'a> {
    database: &'a Database,
    connection: Option<Connection>,
}

impl Deref for Lease<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection.as_ref().expect("only drop takes the connection")
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        // One that a failed rollback left in its transaction is closed instead.
        let sound = self.connection.take().filter(Connection::is_autocommit);
        lock(&self.database.idle).extend(sound);
    }
}

/// Nothing in this crate is left half changed by a panic, so poison is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(PATIENCE)?;
    connection.set_prepared_statement_cache_capacity(32);
    connection.pragma_update(None, "synchronous", "FULL")?;
    connection.pragma_update(None, "foreign_keys", true)?;
    Ok(connection)
}

/// Makes an empty file that only its user can read, unless there is one.
fn create_private(path: &Path) -> std::io::Result<()> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    let mut options = std::fs::OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}
