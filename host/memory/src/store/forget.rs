//! Erasing episodes.

use rusqlite::Connection;

use super::Store;
use crate::database::{episodes, keys, namespaces, owe_erasure};
use crate::{Error, Scope};

/// Erases the episodes with these ids, or with none the whole namespace.
pub(super) fn forget(store: &Store, scope: &Scope, ids: Option<&[i64]>) -> Result<usize, Error> {
    let count = store.database.change(|transaction| {
        let Some(shelf) = namespaces::find(transaction, scope)? else { return Ok(0) };
        match ids {
            Some(ids) => delete_episodes(transaction, shelf.id, ids),
            None => {
                namespaces::delete(transaction, shelf.id)?;
                owe_erasure(transaction)?;
                Ok(shelf.stored)
            }
        }
    })?;
    if count > 0 {
        store.indexes.with(scope, |slot| slot.clear());
    }
    // Even if nothing was deleted now, an earlier call may have been cut short.
    let erased = store.database.erase(|connection| store.indexes.sweep(connection));
    erased.map_err(|error| Error::Erase(Box::new(error)))?;
    Ok(count)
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
