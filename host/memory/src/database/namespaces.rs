//! The table of namespaces.

use std::collections::HashSet;

use rusqlite::{Connection, OptionalExtension, Row, params};

use crate::{Error, Scope};

const COLUMNS: &str = "id, name, embedder, embedder_name, width, epoch, stored, live";

/// A namespace's row.
pub(crate) struct Shelf {
    pub(crate) id: i64,
    pub(crate) name: String,
    embedder: String,
    embedder_name: String,
    pub(crate) width: usize,
    pub(crate) epoch: String,
    pub(crate) stored: usize,
    pub(crate) live: usize,
}

/// Where some vectors came from.
pub(crate) struct Origin<'a> {
    pub(crate) identity: String,
    pub(crate) name: &'a str,
    pub(crate) width: usize,
}

impl Shelf {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let count = |column: usize| row.get::<_, u32>(column).map(|count| count as usize);
        Ok(Self {
            id: row.get(0)?,
            name: row.get(1)?,
            embedder: row.get(2)?,
            embedder_name: row.get(3)?,
            width: count(4)?,
            epoch: row.get(5)?,
            stored: count(6)?,
            live: count(7)?,
        })
    }

    /// Refuses vectors that cannot be compared with this namespace's.
    pub(crate) fn accept(self, origin: &Origin) -> Result<Self, Error> {
        if self.embedder == origin.identity && self.width == origin.width {
            return Ok(self);
        }
        Err(Error::OtherEmbedder { namespace: self.name, stored: self.embedder_name })
    }
}

pub(crate) fn find(connection: &Connection, scope: &Scope) -> Result<Option<Shelf>, Error> {
    let sql = format!("SELECT {COLUMNS} FROM namespaces WHERE owner = ?1 AND name = ?2");
    let mut select = connection.prepare_cached(&sql)?;
    Ok(select.query_row([scope.owner(), scope.namespace()], Shelf::read).optional()?)
}

pub(crate) fn find_or_create(
    transaction: &Connection,
    scope: &Scope,
    origin: &Origin,
) -> Result<Shelf, Error> {
    if let Some(shelf) = find(transaction, scope)? {
        return shelf.accept(origin);
    }
    let sql = format!(
        "INSERT INTO namespaces (owner, name, embedder, embedder_name, width)
         VALUES (?1, ?2, ?3, ?4, ?5) RETURNING {COLUMNS}"
    );
    let width = origin.width as i64;
    let values = params![scope.owner(), scope.namespace(), origin.identity, origin.name, width];
    Ok(transaction.query_row(&sql, values, Shelf::read)?)
}

pub(crate) fn of_owner(connection: &Connection, owner: &str) -> Result<Vec<Shelf>, Error> {
    let sql = format!("SELECT {COLUMNS} FROM namespaces WHERE owner = ?1 ORDER BY name");
    let mut select = connection.prepare(&sql)?;
    let shelves = select.query_map([owner], Shelf::read)?;
    Ok(shelves.collect::<Result<_, _>>()?)
}

/// The epoch of every namespace.
pub(crate) fn epochs(connection: &Connection) -> Result<HashSet<String>, Error> {
    let mut select = connection.prepare("SELECT epoch FROM namespaces")?;
    let epochs = select.query_map([], |row| row.get::<_, String>(0))?;
    Ok(epochs.collect::<Result<_, _>>()?)
}

/// Makes every index of the namespace stale, in every process.
pub(crate) fn renew_epoch(transaction: &Connection, id: i64) -> Result<(), Error> {
    let sql = "UPDATE namespaces SET epoch = lower(hex(randomblob(16))) WHERE id = ?1";
    transaction.execute(sql, [id])?;
    Ok(())
}

/// Deletes a namespace with its episodes and keys.
pub(crate) fn delete(transaction: &Connection, id: i64) -> Result<(), Error> {
    transaction.execute("DELETE FROM episodes WHERE namespace = ?1", [id])?;
    transaction.execute("DELETE FROM namespaces WHERE id = ?1", [id])?;
    Ok(())
}
