//! The table of namespaces.

use std::collections::HashSet;

use rusqlite::{Connection, OptionalExtension, Row, params};

use super::postings;
use crate::{Error, Scope};

const COLUMNS: &str = "id, name, embedder, embedder_name, width, epoch, stored, live";

/// A namespace's row.
pub(crate) struct NamespaceRow {
    pub(crate) id: i64,
    pub(crate) name: String,
    embedder: String,
    embedder_name: String,
    pub(crate) width: usize,
    pub(crate) epoch: String,
    pub(crate) stored: usize,
    pub(crate) live: usize,
}

/// Identifies the embedder that produced some vectors.
pub(crate) struct EmbedderInfo<'a> {
    pub(crate) identity: String,
    pub(crate) name: &'a str,
    pub(crate) width: usize,
}

impl NamespaceRow {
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
    pub(crate) fn check_embedder(self, embedder: &EmbedderInfo) -> Result<Self, Error> {
        if self.embedder == embedder.identity && self.width == embedder.width {
            return Ok(self);
        }
        Err(Error::OtherEmbedder { namespace: self.name, stored: self.embedder_name })
    }
}

pub(crate) fn find(connection: &Connection, scope: &Scope) -> Result<Option<NamespaceRow>, Error> {
    let sql = format!("SELECT {COLUMNS} FROM namespaces WHERE owner = ?1 AND name = ?2");
    let mut select = connection.prepare_cached(&sql)?;
    Ok(select.query_row([scope.owner(), scope.namespace()], NamespaceRow::read).optional()?)
}

pub(crate) fn find_or_create(
    transaction: &Connection,
    scope: &Scope,
    embedder: &EmbedderInfo,
) -> Result<NamespaceRow, Error> {
    if let Some(ns) = find(transaction, scope)? {
        return ns.check_embedder(embedder);
    }
    let sql = format!(
        "INSERT INTO namespaces (owner, name, embedder, embedder_name, width)
         VALUES (?1, ?2, ?3, ?4, ?5) RETURNING {COLUMNS}"
    );
    let width = embedder.width as i64;
    let values = params![scope.owner(), scope.namespace(), embedder.identity, embedder.name, width];
    Ok(transaction.query_row(&sql, values, NamespaceRow::read)?)
}

pub(crate) fn of_owner(connection: &Connection, owner: &str) -> Result<Vec<NamespaceRow>, Error> {
    let sql = format!("SELECT {COLUMNS} FROM namespaces WHERE owner = ?1 ORDER BY name");
    let mut select = connection.prepare(&sql)?;
    let rows = select.query_map([owner], NamespaceRow::read)?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// Each owner that has a namespace.
pub(crate) fn owners(connection: &Connection) -> Result<Vec<String>, Error> {
    let mut select = connection.prepare("SELECT DISTINCT owner FROM namespaces ORDER BY owner")?;
    let owners = select.query_map([], |row| row.get(0))?;
    Ok(owners.collect::<Result<_, _>>()?)
}

pub(crate) fn set_owner(transaction: &Connection, id: i64, owner: &str) -> Result<(), Error> {
    transaction.execute("UPDATE namespaces SET owner = ?2 WHERE id = ?1", params![id, owner])?;
    Ok(())
}

/// Moves the episodes and keys of `from` into `to`, and deletes `from`. Ids stay as they are.
pub(crate) fn merge(
    transaction: &Connection,
    from: NamespaceRow,
    to: &NamespaceRow,
) -> Result<(), Error> {
    let embedder =
        EmbedderInfo { identity: to.embedder.clone(), name: &to.embedder_name, width: to.width };
    let from = from.check_embedder(&embedder)?;
    // Both owners may have imported one file. With two copies of an episode, forgetting one would
    // leave the other to be recalled.
    let duplicates = "DELETE FROM episodes WHERE namespace = ?1
                 AND key IN (SELECT key FROM episodes WHERE namespace = ?2)";
    transaction.execute(duplicates, [from.id, to.id])?;
    postings::put_all(transaction, from.id, to.id)?;
    for sql in [
        "UPDATE episodes SET namespace = ?2 WHERE namespace = ?1",
        "UPDATE OR IGNORE keys SET namespace = ?2 WHERE namespace = ?1",
        "UPDATE namespaces SET (stored, live) =
             (SELECT sum(stored), sum(live) FROM namespaces WHERE id IN (?1, ?2)) WHERE id = ?2",
    ] {
        transaction.execute(sql, [from.id, to.id])?;
    }
    renew_epoch(transaction, to.id)?;
    delete(transaction, from.id)
}

/// Deletes up to `limit` of a namespace's episodes, or else of its keys; false if it had neither.
pub(crate) fn delete_some(transaction: &Connection, id: i64, limit: usize) -> Result<bool, Error> {
    let episodes = "DELETE FROM episodes WHERE id IN
                        (SELECT id FROM episodes WHERE namespace = ?1 LIMIT ?2)";
    let keys = "DELETE FROM keys WHERE namespace = ?1 AND key IN
                    (SELECT key FROM keys WHERE namespace = ?1 LIMIT 64 * ?2)";
    let values = [id, limit as i64];
    Ok(transaction.execute(episodes, values)? > 0 || transaction.execute(keys, values)? > 0)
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

/// Deletes a namespace that has no episodes, with its keys.
pub(crate) fn delete(transaction: &Connection, id: i64) -> Result<(), Error> {
    transaction.execute("DELETE FROM namespaces WHERE id = ?1", [id])?;
    Ok(())
}
