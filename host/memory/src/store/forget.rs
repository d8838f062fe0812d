//! Erasing episodes.

use std::time::Duration;

use rusqlite::Connection;

use super::Store;
use crate::database::{episodes, keys, namespaces, pending_erasure, schedule_erasure};
use crate::{Error, Scope};

/// The most episodes deleted in one transaction, so that other writers are not starved.
const BATCH: usize = 512;

impl Store {
    /// Erases the episodes of `scope` with these ids from every file, and returns how many there
    /// were. Their keys stay, so that a resent history does not bring them back.
    pub fn forget(&self, scope: &Scope, ids: &[i64]) -> Result<usize, Error> {
        let count = self.database.delete(|transaction| {
            let ns = namespaces::find(transaction, scope)?;
            ns.map_or(Ok(0), |ns| delete_episodes(transaction, ns.id, ids))
        })?;
        self.finish_forgetting(scope, count)
    }

    /// Erases `scope` and its keys from every file, and returns how many episodes it had.
    pub fn forget_namespace(&self, scope: &Scope) -> Result<usize, Error> {
        self.finish_forgetting(scope, delete_namespace(self, scope)?)
    }

    fn finish_forgetting(&self, scope: &Scope, count: usize) -> Result<usize, Error> {
        if count > 0 {
            self.indexes.with(scope, |slot| slot.clear());
        }
        // Even if nothing was deleted now, an earlier call may have been cut short.
        self.erase().map(|()| count)
    }

    /// Whether the files may still hold traces of forgotten episodes, because the disk had no room
    /// to rewrite them. The next `forget` tries again.
    pub fn has_pending_erasure(&self) -> Result<bool, Error> {
        Ok(pending_erasure(&*self.database.connect()?)?.is_some())
    }

    /// Finishes any pending erasure, if the disk now has room.
    pub fn erase(&self) -> Result<(), Error> {
        let swept = self.indexes.sweep(&*self.database.connect()?);
        swept.and_then(|()| self.database.erase()).map_err(|error| Error::Erase(Box::new(error)))
    }
}

/// Deletes a namespace in batches. On a full disk, the batches shrink until their log fits.
fn delete_namespace(store: &Store, scope: &Scope) -> Result<usize, Error> {
    let Some(ns) = namespaces::find(&*store.database.connect()?, scope)? else { return Ok(0) };
    let mut batch = BATCH;
    loop {
        let has_more = store.database.delete(|transaction| {
            schedule_erasure(transaction)?;
            namespaces::renew_epoch(transaction, ns.id)?;
            let any = namespaces::delete_some(transaction, ns.id, batch)?;
            if !any {
                namespaces::delete(transaction, ns.id)?;
            }
            Ok(any)
        });
        match has_more {
            Ok(false) => return Ok(ns.stored),
            // The writers' lock is not fair, and would come straight back to this thread.
            Ok(true) => std::thread::sleep(Duration::from_millis(1)),
            Err(Error::NoRoom(_)) if batch > 1 => batch /= 2,
            Err(error) => return Err(error),
        }
    }
}

fn delete_episodes(transaction: &Connection, ns: i64, ids: &[i64]) -> Result<usize, Error> {
    let mut count = 0;
    for &id in ids {
        if let Some(key) = episodes::key(transaction, ns, id)? {
            keys::mark_rejected(transaction, ns, key)?;
            episodes::delete(transaction, id)?;
            count += 1;
        }
    }
    if count > 0 {
        // Discard the index, because a vector reveals much of its text and HNSW cannot delete one.
        namespaces::renew_epoch(transaction, ns)?;
        schedule_erasure(transaction)?;
    }
    Ok(count)
}
