//! The table of keys, by which an import knows what is already stored. A trigger notes the key of
//! each new episode.

use super::{Connection, values};
use crate::Error;
use crate::episode::Key;

/// The id that a key was stored with. That episode may have been folded since.
pub(crate) fn find(connection: &dyn Connection, ns: i64, key: Key) -> Result<Option<i64>, Error> {
    let sql = "SELECT episode FROM keys WHERE namespace = ?1 AND key = ?2";
    Ok(connection.ids(sql, values![ns, key.0.to_vec()])?.pop())
}

/// Removes a stored episode's key, which may be a digest of its text.
pub(crate) fn remove(transaction: &dyn Connection, ns: i64, id: i64) -> Result<(), Error> {
    let sql =
        "DELETE FROM keys WHERE namespace = ?1 AND key = (SELECT key FROM episodes WHERE id = ?2)";
    transaction.execute(sql, values![ns, id]).map(drop)
}
