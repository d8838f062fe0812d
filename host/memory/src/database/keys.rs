//! The table of keys. A trigger notes the key of each episode that is stored.

use rusqlite::{Connection, OptionalExtension, params};

use crate::{Error, Key};

/// What happened to the draft that had a given key.
#[derive(Clone, Copy)]
pub(crate) enum KeyStatus {
    /// It was stored with this id, and may have been folded since.
    Stored(i64),
    /// It was dropped or forgotten.
    Rejected,
}

pub(crate) fn find(connection: &Connection, ns: i64, key: Key) -> Result<Option<KeyStatus>, Error> {
    let mut select =
        connection.prepare_cached("SELECT episode FROM keys WHERE namespace = ?1 AND key = ?2")?;
    let episode = select.query_row(params![ns, key.0], |row| row.get::<_, Option<i64>>(0));
    Ok(episode.optional()?.map(|episode| episode.map_or(KeyStatus::Rejected, KeyStatus::Stored)))
}

pub(crate) fn mark_rejected(transaction: &Connection, ns: i64, key: Key) -> Result<(), Error> {
    let sql = "INSERT OR REPLACE INTO keys VALUES (?1, ?2, NULL)";
    transaction.prepare_cached(sql)?.execute(params![ns, key.0])?;
    Ok(())
}
