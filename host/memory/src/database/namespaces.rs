//! The table of namespaces.

use super::{Connection, Row, postings, values};
use crate::{Error, Scope};

const COLUMNS: &str = "id, owner, name, embedder, embedder_name, width, epoch, stored, live";

/// A namespace's row.
pub(crate) struct NamespaceRow {
    pub(crate) id: i64,
    pub(crate) scope: Scope,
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
    fn read(mut row: Row) -> Result<Self, Error> {
        Ok(Self {
            id: row.take()?,
            scope: Scope::stored(row.take()?, row.take()?),
            embedder: row.take()?,
            embedder_name: row.take()?,
            width: row.take()?,
            epoch: row.take()?,
            stored: row.take()?,
            live: row.take()?,
        })
    }

    /// Refuses vectors that cannot be compared with this namespace's.
    pub(crate) fn check_embedder(self, embedder: &EmbedderInfo) -> Result<Self, Error> {
        if self.embedder == embedder.identity && self.width == embedder.width {
            return Ok(self);
        }
        Err(Error::OtherEmbedder {
            namespace: self.scope.namespace().into(),
            stored: self.embedder_name,
        })
    }
}

pub(crate) fn find(
    connection: &dyn Connection,
    scope: &Scope,
) -> Result<Option<NamespaceRow>, Error> {
    let sql = format!("SELECT {COLUMNS} FROM namespaces WHERE owner = ?1 AND name = ?2");
    let mut rows = connection.query(&sql, values![scope.owner(), scope.namespace()])?;
    rows.pop().map(NamespaceRow::read).transpose()
}

pub(crate) fn find_or_create(
    transaction: &dyn Connection,
    scope: &Scope,
    embedder: &EmbedderInfo,
) -> Result<NamespaceRow, Error> {
    loop {
        if let Some(ns) = find(transaction, scope)? {
            return ns.check_embedder(embedder);
        }
        let EmbedderInfo { identity, name, width } = embedder;
        transaction.execute(
            "INSERT INTO namespaces (owner, name, embedder, embedder_name, width)
             VALUES (?1, ?2, ?3, ?4, ?5)",
            values![scope.owner(), scope.namespace(), identity, *name, *width],
        )?;
    }
}

pub(crate) fn of_owner(
    connection: &dyn Connection,
    owner: &str,
) -> Result<Vec<NamespaceRow>, Error> {
    let sql = format!("SELECT {COLUMNS} FROM namespaces WHERE owner = ?1 ORDER BY name");
    connection.query(&sql, values![owner])?.into_iter().map(NamespaceRow::read).collect()
}

/// Each owner that has a namespace.
pub(crate) fn owners(connection: &dyn Connection) -> Result<Vec<String>, Error> {
    let sql = "SELECT DISTINCT owner FROM namespaces ORDER BY owner";
    connection.query(sql, &[])?.iter_mut().map(Row::take).collect()
}

pub(crate) fn set_owner(transaction: &dyn Connection, id: i64, owner: &str) -> Result<(), Error> {
    transaction
        .execute("UPDATE namespaces SET owner = ?2 WHERE id = ?1", values![id, owner])
        .map(drop)
}

/// Moves the episodes and keys of `from` into `to`, and deletes `from`. Ids stay as they are.
pub(crate) fn merge(
    transaction: &dyn Connection,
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
    transaction.execute(duplicates, values![from.id, to.id])?;
    postings::put_all(transaction, from.id, to.id)?;
    for sql in [
        "UPDATE episodes SET namespace = ?2 WHERE namespace = ?1",
        "INSERT INTO keys SELECT CAST(?2 AS bigint), key, episode FROM keys WHERE namespace = ?1
         ON CONFLICT DO NOTHING",
    ] {
        transaction.execute(sql, values![from.id, to.id])?;
    }
    let recount = "UPDATE namespaces SET (stored, live) =
        (SELECT count(*), count(*) - count(superseded_by) FROM episodes WHERE namespace = ?1) WHERE id = ?1";
    transaction.execute(recount, values![to.id])?;
    transaction.renew_epoch(to.id)?;
    delete(transaction, from.id)
}

/// Deletes up to `limit` of a namespace's episodes, or else of its keys; false if it had neither.
pub(crate) fn delete_some(
    transaction: &dyn Connection,
    id: i64,
    limit: usize,
) -> Result<bool, Error> {
    let episodes = "DELETE FROM episodes WHERE id IN
                        (SELECT id FROM episodes WHERE namespace = ?1 LIMIT ?2)";
    let keys = "DELETE FROM keys WHERE namespace = ?1 AND key IN
                    (SELECT key FROM keys WHERE namespace = ?1 LIMIT 64 * ?2)";
    let values = values![id, limit];
    Ok(transaction.execute(episodes, values)? > 0 || transaction.execute(keys, values)? > 0)
}

/// Deletes a namespace that has no episodes, with its keys.
pub(crate) fn delete(transaction: &dyn Connection, id: i64) -> Result<(), Error> {
    transaction.execute("DELETE FROM namespaces WHERE id = ?1", values![id]).map(drop)
}
