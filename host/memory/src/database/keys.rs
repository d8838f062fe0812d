//! The table of keys, by which an import knows what is already stored. A trigger notes the key of
//! each new episode.

use rusqlite::{Connection, OptionalExtension, params};

use crate::Error;
use crate::episode::Key;

/// The id that a key was stored with. That episode may have been folded since.
pub(crate) fn find(connection: &Connection, ns: i64, key: Key) -> Result<Option<i64>, Error> {
    let mut select =
        connection.prepare_cached("SELECT episode FROM keys WHERE namespace = ?1 AND key = ?2")?;
    Ok(select.query_row(params![ns, key.0], |row| row.get(0)).optional()?)
}

/// Removes a stored episode's key, which may be a digest of its text.
pub(crate) fn remove(transaction: &Connection, ns: i64, id: i64) -> Result<(), Error> {
    let sql =
        "DELETE FROM keys WHERE namespace = ?1 AND key = (SELECT key FROM episodes WHERE id = ?2)";
    transaction.prepare_cached(sql)?.execute([ns, id])?;
    Ok(())
}
