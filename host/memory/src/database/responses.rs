//! The table of stored responses. One that has expired is never read, and is deleted with the next that is
//! stored.

use super::{Connection, values};
use crate::{Error, StoredResponse, time};

pub(crate) fn insert(
    transaction: &dyn Connection,
    owner: &str,
    id: &str,
    response: &StoredResponse,
) -> Result<(), Error> {
    let StoredResponse { body, items, expires } = response;
    let sql = "INSERT INTO responses (owner, id, expires, body, items) VALUES (?1, ?2, ?3, ?4, ?5)";
    transaction.execute(sql, values![owner, id, *expires, body, items]).map(drop)
}

pub(crate) fn get(
    connection: &dyn Connection,
    owner: &str,
    id: &str,
) -> Result<Option<StoredResponse>, Error> {
    let sql =
        "SELECT body, items, expires FROM responses WHERE owner = ?1 AND id = ?2 AND expires > ?3";
    let Some(mut row) = connection.query(sql, values![owner, id, time::now()])?.pop() else {
        return Ok(None);
    };
    Ok(Some(StoredResponse { body: row.take()?, items: row.take()?, expires: row.take()? }))
}

/// With no id, all of the owner's. Returns how many.
pub(crate) fn delete(
    transaction: &dyn Connection,
    owner: &str,
    id: Option<&str>,
) -> Result<usize, Error> {
    match id {
        Some(id) => transaction
            .execute("DELETE FROM responses WHERE owner = ?1 AND id = ?2", values![owner, id]),
        None => transaction.execute("DELETE FROM responses WHERE owner = ?1", values![owner]),
    }
}

pub(crate) fn delete_expired(transaction: &dyn Connection) -> Result<(), Error> {
    transaction.execute("DELETE FROM responses WHERE expires <= ?1", values![time::now()]).map(drop)
}

pub(crate) fn set_owner(transaction: &dyn Connection, from: &str, to: &str) -> Result<(), Error> {
    transaction
        .execute("UPDATE responses SET owner = ?2 WHERE owner = ?1", values![from, to])
        .map(drop)
}

pub(crate) fn any_of(connection: &dyn Connection, owner: &str) -> Result<bool, Error> {
    let sql = "SELECT expires FROM responses WHERE owner = ?1 LIMIT 1";
    Ok(!connection.ids(sql, values![owner])?.is_empty())
}
