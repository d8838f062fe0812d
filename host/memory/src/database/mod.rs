//! What the store asks of a database, and each table's statements in SQL that SQLite and PostgreSQL
//! both take.

pub(crate) mod episodes;
pub(crate) mod keys;
pub(crate) mod namespaces;
pub(crate) mod postings;
pub(crate) mod responses;
pub(crate) mod turns;
mod value;

use std::ops::Deref;

pub(crate) use self::namespaces::NamespaceRow;
pub(crate) use self::value::{Row, Value, to_blob, to_floats, values};
use crate::{Error, Scope};

/// Runs statements, whose parameters are written `?1`, `?2` and so on.
pub(crate) trait Connection {
    fn query(&self, sql: &str, values: &[Value<'_>]) -> Result<Vec<Row>, Error>;

    /// Returns how many rows it changed.
    fn execute(&self, sql: &str, values: &[Value<'_>]) -> Result<usize, Error>;

    /// The first column of each row.
    fn ids(&self, sql: &str, values: &[Value<'_>]) -> Result<Vec<i64>, Error> {
        self.query(sql, values)?.into_iter().map(|mut row| row.take()).collect()
    }

    /// The SQL that follows a column to say that it is among the [`Value::Ids`] of `?1`.
    fn among(&self) -> &'static str;

    /// The id that this transaction's next episode will get. It is above all of its namespace's.
    fn next_id(&self) -> Result<i64, Error>;

    /// The same, for an episode that is about to be inserted.
    fn take_id(&self) -> Result<i64, Error> {
        self.next_id()
    }

    /// Indexes a live episode under these terms, in place of whatever its id had.
    fn put_terms(&self, ns: i64, id: i64, terms: &[String]) -> Result<(), Error>;

    /// Up to `limit` live episodes that hold a term, newest first.
    fn holders(&self, ns: i64, term: &str, limit: usize) -> Result<Vec<i64>, Error>;

    /// Makes any separate index of the namespace's vectors stale, in every process.
    fn renew_epoch(&self, _ns: i64) -> Result<(), Error> {
        Ok(())
    }

    /// Has [`Database::erase`] wipe what this transaction deletes.
    fn schedule_erasure(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// A connection that goes back to its pool when dropped.
pub(crate) trait Pooled {
    fn connection(&self) -> &(dyn Connection + 'static);
}

impl Deref for dyn Pooled + '_ {
    type Target = dyn Connection;

    fn deref(&self) -> &Self::Target {
        self.connection()
    }
}

/// What a transaction is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Writing,
    /// It must work on a full disk too, where it may be run twice.
    Deleting,
    /// It is skipped if it would have to wait.
    Counting,
}

/// The other writers that a transaction shuts out, at least.
#[derive(Clone, Copy)]
pub(crate) enum Lock<'a> {
    Nobody,
    Namespace(&'a Scope),
    Everybody,
}

pub(crate) type Work<'a> = &'a mut dyn FnMut(&dyn Connection) -> Result<(), Error>;

/// Holds the tables, and finds the nearest vectors. Threads may share one.
pub(crate) trait Database: Send + Sync {
    /// A connection to read with. Each statement sees the latest commit of any process. A thread
    /// must hold only one at a time.
    fn connect(&self) -> Result<Box<dyn Pooled + '_>, Error>;

    /// Runs `work` in one transaction, which is durable if this succeeds.
    fn transact(&self, purpose: Purpose, lock: Lock<'_>, work: Work<'_>) -> Result<(), Error>;

    /// The ids of about the `count` episodes nearest to a vector, best first. Some may no longer be
    /// live, and those of an open transaction may be missing.
    fn nearest(
        &self,
        connection: &dyn Connection,
        ns: &NamespaceRow,
        vector: &[f32],
        count: usize,
    ) -> Result<Vec<i64>, Error>;

    /// Brings a separate index of vectors up to date, so that the next search need not. With
    /// `to_the_end`, it also waits for any work in the background.
    fn refresh_index(&self, _scope: &Scope, _to_the_end: bool) -> Result<(), Error> {
        Ok(())
    }

    /// Drops such an index from RAM.
    fn close_index(&self, _scope: &Scope) {}

    /// Wipes the traces of what was deleted from files of its own, if the disk has room.
    fn erase(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Wipes the old pages in a log of its own.
    fn empty_log(&self) -> Result<(), Error> {
        Ok(())
    }

    fn has_pending_erasure(&self) -> Result<bool, Error> {
        Ok(false)
    }
}

impl dyn Database {
    pub fn write<T: Default>(
        &self,
        lock: Lock<'_>,
        work: impl FnOnce(&dyn Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (mut work, mut value) = (Some(work), T::default());
        self.transact(Purpose::Writing, lock, &mut |transaction| {
            work.take().map_or(Ok(()), |work| work(transaction).map(|made| value = made))
        })?;
        Ok(value)
    }

    pub fn delete<T: Default>(
        &self,
        lock: Lock<'_>,
        work: impl Fn(&dyn Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut value = T::default();
        self.transact(Purpose::Deleting, lock, &mut |transaction| {
            work(transaction).map(|made| value = made)
        })?;
        Ok(value)
    }
}
