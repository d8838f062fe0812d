//! The SQLite file: its connections and transactions.

use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, TryLockError};
use std::time::{Duration, Instant};

use rusqlite::ErrorCode::DatabaseBusy;
use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior};
use ws_core::lock;

use super::reserve::Reserve;
use super::schema::{self, OpenError};
use crate::Error;
use crate::database::{self, Pooled, Work};

/// How long to wait for another process's write.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

/// One file, with a connection for each thread that is using it.
pub(crate) struct SqliteFile {
    path: PathBuf,
    /// The database and its log, each with the device and inode that it had when it was opened.
    files: [(PathBuf, Option<(u64, u64)>); 2],
    idle: Mutex<Vec<Connection>>,
    /// Stays open because SQLite removes the write-ahead log when its last connection closes.
    keep_alive: Mutex<Connection>,
    /// Queues this process's writers, which SQLite would leave to sleep and poll.
    pub(super) writer: Mutex<()>,
    /// The earliest time for the next rewrite. Rewrites block writers, so they get at most half of
    /// the time.
    pub(super) next_rewrite: Mutex<Instant>,
    pub(super) reserve: Reserve,
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

impl SqliteFile {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let refuse = |reason: String| Error::Open { path: path.into(), reason };
        let unwritable = |error: std::io::Error| match error.kind() {
            std::io::ErrorKind::StorageFull => Error::NoRoom(error.to_string()),
            _ => refuse(error.to_string()),
        };
        create_private(path).map_err(unwritable)?;
        // SQLite gives names such as `:memory:` a meaning of their own, and follows links.
        let path = path.canonicalize().map_err(unwritable)?;
        let open = || {
            let connection = connect(&path).map_err(OpenError::from);
            let migrated = connection.and_then(|made| schema::migrate(&made).map(|()| made));
            migrated.map_err(|cause| match cause {
                OpenError::Store(error @ Error::NoRoom(_)) => error,
                OpenError::Store(Error::Database(error)) => refuse(error.to_string()),
                other => refuse(other.to_string()),
            })
        };
        let reserve = Reserve::beside(&path);
        let keep_alive = match open() {
            Err(Error::NoRoom(_)) if reserve.release() => open(),
            opened => opened,
        }?;
        // Reserve space now, so that a store that never writes can still delete on a full disk.
        let _ = reserve.fill(&keep_alive);
        let mut log = path.clone().into_os_string();
        log.push("-wal");
        Ok(Self {
            files: [path.clone(), log.into()].map(|file| (file.clone(), identity(&file))),
            path,
            idle: Mutex::default(),
            keep_alive: Mutex::new(keep_alive),
            writer: Mutex::new(()),
            next_rewrite: Mutex::new(Instant::now()),
            reserve,
        })
    }

    /// Fails if a commit would go to a file that no later process can find.
    fn check_files(&self) -> Result<(), Error> {
        let moved = self.files.iter().find(|(file, opened)| identity(file) != *opened);
        let Some((file, _)) = moved else { return Ok(()) };
        // A removed log holds acknowledged writes that would be lost at exit, so move them into the
        // database. If the database itself was removed, leave its log for when it is put back.
        if *file != self.path {
            let _ = truncate_wal(&lock(&self.keep_alive));
        }
        Err(Error::Moved(file.clone()))
    }

    /// A connection to read with. Each statement sees the latest commit of any process.
    pub(crate) fn connect(&self) -> Result<PooledConnection<'_>, Error> {
        self.check_files()?;
        let idle = lock(&self.idle).pop();
        let connection = idle.map_or_else(|| connect(&self.path), Ok)?;
        Ok(PooledConnection { database: self, connection: Some(connection) })
    }

    /// Runs `work` in one transaction, which is on disk if this succeeds and undone if not. It
    /// fails rather than take the space that deleting needs.
    pub(crate) fn write(&self, work: Work<'_>) -> Result<(), Error> {
        let (_writer, connection) = (lock(&self.writer), self.connect()?);
        self.transact(&connection, &mut |transaction| {
            work(transaction).and_then(|()| self.reserve.fill(&connection))
        })
    }

    /// Runs `work` in one transaction, unless that would mean waiting for another writer.
    pub(crate) fn try_write(&self, work: Work<'_>) -> Result<(), Error> {
        let writer = self.writer.try_lock();
        if matches!(writer, Err(TryLockError::WouldBlock)) {
            return Ok(());
        }
        let connection = self.connect()?;
        connection.busy_timeout(Duration::ZERO)?;
        let outcome = self.transact(&connection, work);
        connection.busy_timeout(BUSY_TIMEOUT)?;
        match outcome {
            Err(Error::Database(error)) if error.sqlite_error_code() == Some(DatabaseBusy) => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Runs a deletion in one transaction, with the reserve's space if the disk is full.
    pub(crate) fn delete(&self, work: Work<'_>) -> Result<(), Error> {
        let _writer = lock(&self.writer);
        let connection = self.connect()?;
        self.retry_with_reserve(&connection, || self.transact(&connection, work))
    }

    pub(super) fn retry_with_reserve<T>(
        &self,
        connection: &Connection,
        mut work: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        match work() {
            Err(Error::NoRoom(_)) => {
                self.reserve.release();
                // Even if the log cannot be emptied, it may be able to grow now.
                let _ = truncate_wal(connection);
                work()
            }
            outcome => outcome,
        }
    }

    fn transact(&self, connection: &Connection, work: Work<'_>) -> Result<(), Error> {
        let transaction = Transaction::new_unchecked(connection, TransactionBehavior::Immediate)?;
        work(connection)?;
        transaction.commit()?;
        self.check_files()
    }
}

/// Checkpoints the write-ahead log into the database, and truncates the log.
pub(super) fn truncate_wal(connection: &Connection) -> Result<(), Error> {
    let started = Instant::now();
    // SQLite waits for readers and writers, but not for another process's checkpoint.
    while connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))? {
        if started.elapsed() > BUSY_TIMEOUT {
            return Err(std::io::Error::other("another program is reading the database").into());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// A connection that goes back to its pool.
pub(crate) struct PooledConnection<'a> {
    database: &'a SqliteFile,
    connection: Option<Connection>,
}

impl Deref for PooledConnection<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection.as_ref().expect("only drop takes the connection")
    }
}

impl Pooled for PooledConnection<'_> {
    fn connection(&self) -> &(dyn database::Connection + 'static) {
        &**self
    }
}

impl Drop for PooledConnection<'_> {
    fn drop(&mut self) {
        // A connection that a failed rollback left inside a transaction is closed, not pooled.
        let sound = self.connection.take().filter(Connection::is_autocommit);
        lock(&self.database.idle).extend(sound);
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(64);
    connection.pragma_update(None, "synchronous", "FULL")?;
    connection.pragma_update(None, "secure_delete", true)?;
    connection.pragma_update(None, "foreign_keys", true)?;
    Ok(connection)
}

/// Makes an empty file that only its user can read, unless there is one.
fn create_private(path: &Path) -> std::io::Result<()> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    let mut options = std::fs::OpenOptions::new();
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}
