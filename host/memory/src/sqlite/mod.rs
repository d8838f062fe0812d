//! The embedded database: one SQLite file, and a FAISS index for each namespace beside it.

mod connection;
mod erasure;
mod file;
mod index;
mod reserve;
mod schema;

use std::path::Path;
use std::sync::Arc;

use self::file::SqliteFile;
use self::index::Indexes;
use crate::database::{Connection, Database, Lock, NamespaceRow, Pooled, Purpose, Work};
use crate::{Error, Scope};

pub(crate) struct Sqlite {
    file: Arc<SqliteFile>,
    indexes: Indexes,
}

impl Sqlite {
    /// Opens or creates the file, with its folder. Indexes go in the folder `PATH.index`.
    pub fn open(path: &Path, open_indexes: usize) -> Result<Self, Error> {
        let file = Arc::new(SqliteFile::open(path)?);
        let indexes = Indexes::new(file.clone(), path.with_added_extension("index"), open_indexes);
        Ok(Self { file, indexes })
    }
}

impl Database for Sqlite {
    fn connect(&self) -> Result<Box<dyn Pooled + '_>, Error> {
        Ok(Box::new(self.file.connect()?))
    }

    /// SQLite has one writer at a time, whatever the lock.
    fn transact(&self, purpose: Purpose, _: Lock<'_>, work: Work<'_>) -> Result<(), Error> {
        match purpose {
            Purpose::Writing => self.file.write(work),
            Purpose::Deleting => self.file.delete(work),
            Purpose::Counting => self.file.try_write(work),
        }
    }

    /// The index catches up through a connection of its own, so it takes nothing uncommitted.
    fn nearest(
        &self,
        _: &dyn Connection,
        ns: &NamespaceRow,
        vector: &[f32],
        count: usize,
    ) -> Result<Vec<i64>, Error> {
        let committed = self.file.connect()?;
        self.indexes.with(&ns.scope, |slot| slot.current(&*committed, ns)?.nearest(vector, count))
    }

    fn refresh_index(&self, scope: &Scope, to_the_end: bool) -> Result<(), Error> {
        let connection = self.file.connect()?;
        self.indexes.with(scope, |slot| match to_the_end {
            true => slot.complete(&*connection),
            false => slot.refresh(&*connection),
        })
    }

    fn close_index(&self, scope: &Scope) {
        self.indexes.with(scope, |slot| slot.clear());
    }

    fn erase(&self) -> Result<(), Error> {
        self.indexes.sweep(&*self.file.connect()?)?;
        self.file.erase()
    }

    fn empty_log(&self) -> Result<(), Error> {
        file::truncate_wal(&*self.file.connect()?)
    }

    fn has_pending_erasure(&self) -> Result<bool, Error> {
        Ok(erasure::pending_erasure(&*self.file.connect()?)?.is_some())
    }
}
