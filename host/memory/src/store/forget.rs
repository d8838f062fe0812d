//! Erasing episodes.

use std::time::Duration;

use rusqlite::Connection;

use super::Store;
use crate::database::{episodes, keys, namespaces, owe_erasure};
use crate::{Error, Scope};

/// The most episodes deleted in one transaction, so that other writers get their turns.
const BATCH: usize = 512;

/// Erases the episodes with these ids, or with none the whole namespace.
pub(super) fn forget(store: &Store, scope: &Scope, ids: Option<&[i64]>) -> Result<usize, Error> {
    let count = match ids {
        Some(ids) => store.database.delete(|transaction| {
            let shelf = namespaces::find(transaction, scope)?;
            shelf.map_or(Ok(0), |shelf| delete_episodes(transaction, shelf.id, ids))
        })?,
        None => delete_namespace(store, scope)?,
    };
    if count > 0 {
        store.indexes.with(scope, |slot| slot.clear());
    }
    // Even if nothing was deleted now, an earlier call may have been cut short.
    erase(store).map(|()| count)
}

/// Gets what has been deleted out of the files.
pub(super) fn erase(store: &Store) -> Result<(), Error> {
    let swept = store.indexes.sweep(&*store.database.connect()?);
    swept.and_then(|()| store.database.erase()).map_err(|error| Error::Erase(Box::new(error)))
}

/// On a full disk, the batches shrink until their log fits.
fn delete_namespace(store: &Store, scope: &Scope) -> Result<usize, Error> {
    let Some(shelf) = namespaces::find(&*store.database.connect()?, scope)? else { return Ok(0) };
    let mut batch = BATCH;
    loop {
        let goes_on = store.database.delete(|transaction| {
            owe_erasure(transaction)?;
            namespaces::renew_epoch(transaction, shelf.id)?;
            let any = namespaces::delete_some(transaction, shelf.id, batch)?;
            if !any {
                namespaces::delete(transaction, shelf.id)?;
            }
            Ok(any)
        });
        match goes_on {
            Ok(false) => return Ok(shelf.stored),
            // The writers' lock is not fair, and would come straight back to this thread.
            Ok(true) => std::thread::sleep(Duration::from_millis(1)),
            Err(Error::NoRoom(_)) if batch > 1 => batch /= 2,
            Err(error) => return Err(error),
        }
    }
}

fn delete_episodes(transaction: &Connection, shelf: i64, ids: &[i64]) -> Result<usize, Error> {
    let mut count = 0;
    for &id in ids {
        if let Some(key) = episodes::key(transaction, shelf, id)? {
            keys::mark_unwanted(transaction, shelf, key)?;
            episodes::delete(transaction, id)?;
            count += 1;
        }
    }
    if count > 0 {
        // A vector gives away much of its text, and a graph cannot drop one.
        namespaces::renew_epoch(transaction, shelf)?;
        owe_erasure(transaction)?;
    }
    Ok(count)
}
