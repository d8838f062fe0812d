//! Handing namespaces from one owner to another.

use super::Store;
use crate::database::namespaces;
use crate::{Error, Scope};

pub(super) fn transfer(store: &Store, from: &str, to: &str) -> Result<usize, Error> {
    if from == to || store.namespaces(from)?.is_empty() {
        return Ok(0);
    }
    let count = store.database.change(|transaction| {
        let shelves = namespaces::of_owner(transaction, from)?;
        let count = shelves.len();
        for shelf in shelves {
            match namespaces::find(transaction, &Scope::new(to, &shelf.name)?)? {
                Some(existing) => namespaces::merge(transaction, shelf, &existing)?,
                None => namespaces::set_owner(transaction, shelf.id, to)?,
            }
        }
        Ok(count)
    })?;
    store.indexes.sweep(&*store.database.connect()?)?;
    Ok(count)
}
