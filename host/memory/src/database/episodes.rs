//! The tables of episodes and snapshots. `ns` is always a namespace's id.

use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::postings;
use crate::{Episode, Error, Key, Kind};

const COLUMNS: &str =
    "id, time, is_summary, goal, decision, outcome, tags, importance, recalls, superseded_by";

/// An episode with its vector.
pub(crate) type EmbeddedEpisode = (Episode, Vec<f32>);

/// Stores a live episode, under a random key if it has none, and returns its id.
pub(crate) fn insert(
    transaction: &Connection,
    ns: i64,
    episode: &Episode,
    key: Option<Key>,
    vector: &[f32],
) -> Result<i64, Error> {
    let mut insert = transaction.prepare_cached(
        "INSERT INTO episodes (namespace, key, time, is_summary, importance, recalls,
                               goal, decision, outcome, tags, vector)
         VALUES (?1, coalesce(?2, randomblob(16)), ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)",
    )?;
    let id = insert.insert(params![
        ns,
        key.map(|key| key.0),
        episode.time,
        episode.kind == Kind::Summary,
        episode.importance,
        episode.recalls,
        episode.goal,
        episode.decision,
        episode.outcome,
        serde_json::Value::from(episode.tags.clone()).to_string(),
        to_blob(vector),
    ])?;
    if !episode.snapshot.is_empty() {
        let mut insert = transaction.prepare_cached("INSERT INTO snapshots VALUES (?1, ?2)")?;
        insert.execute(params![id, to_blob(&episode.snapshot)])?;
    }
    postings::add(transaction, ns, id, &episode.text())?;
    Ok(id)
}

/// The episode, unless it is superseded, gone or another namespace's.
pub(crate) fn live(
    connection: &Connection,
    ns: i64,
    id: i64,
) -> Result<Option<EmbeddedEpisode>, Error> {
    let sql = format!(
        "SELECT {COLUMNS}, vector FROM episodes
         WHERE id = ?1 AND namespace = ?2 AND superseded_by IS NULL"
    );
    let mut select = connection.prepare_cached(&sql)?;
    Ok(select.query_row([id, ns], |row| Ok((read(row)?, floats(row, 10)?))).optional()?)
}

/// Where a page of episodes starts, and which way it runs.
pub(crate) enum Cursor {
    /// Ids above this one, oldest first.
    After(i64),
    /// Ids below this one, newest first.
    Before(i64),
}

/// Up to `limit` episodes from `cursor`, including superseded ones.
pub(crate) fn page(
    connection: &Connection,
    ns: i64,
    cursor: Cursor,
    limit: usize,
) -> Result<Vec<Episode>, Error> {
    let (id, range) = match cursor {
        Cursor::After(id) => (id, "id > ?2 ORDER BY id"),
        Cursor::Before(id) => (id, "id < ?2 ORDER BY id DESC"),
    };
    let sql = format!("SELECT {COLUMNS} FROM episodes WHERE namespace = ?1 AND {range} LIMIT ?3");
    let mut select = connection.prepare_cached(&sql)?;
    let episodes = select.query_map([ns, id, to_limit(limit)], read)?;
    Ok(episodes.collect::<Result<_, _>>()?)
}

/// Calls `visit` with each episode in order. It holds no read lock meanwhile, so a slow visit
/// delays no other process.
pub(crate) fn each(
    connection: &Connection,
    ns: i64,
    mut visit: impl FnMut(Episode) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut after = 0;
    loop {
        let episodes = page(connection, ns, Cursor::After(after), 1024)?;
        let Some(last) = episodes.last() else { return Ok(()) };
        after = last.id;
        episodes.into_iter().try_for_each(&mut visit)?;
    }
}

/// The ids and vectors of up to `limit` live episodes above `after`, in order.
pub(crate) fn vectors(
    connection: &Connection,
    ns: i64,
    after: i64,
    limit: usize,
) -> Result<Vec<(i64, Vec<f32>)>, Error> {
    let mut select = connection.prepare_cached(
        "SELECT id, vector FROM episodes
         WHERE namespace = ?1 AND id > ?2 AND superseded_by IS NULL ORDER BY id LIMIT ?3",
    )?;
    let rows = select.query_map([ns, after, to_limit(limit)], |row| {
        Ok((row.get::<_, i64>(0)?, floats(row, 1)?))
    })?;
    Ok(rows.collect::<Result<_, _>>()?)
}

/// The vector of an episode, live or not.
pub(crate) fn vector(connection: &Connection, ns: i64, id: i64) -> Result<Option<Vec<f32>>, Error> {
    let sql = "SELECT vector FROM episodes WHERE id = ?1 AND namespace = ?2";
    Ok(connection.query_row(sql, [id, ns], |row| floats(row, 0)).optional()?)
}

pub(crate) fn key(connection: &Connection, ns: i64, id: i64) -> Result<Option<Key>, Error> {
    let mut select =
        connection.prepare_cached("SELECT key FROM episodes WHERE id = ?1 AND namespace = ?2")?;
    Ok(select.query_row([id, ns], |row| row.get(0).map(Key)).optional()?)
}

/// Empty if the episode has none.
pub(crate) fn snapshot(connection: &Connection, id: i64) -> Result<Vec<f32>, Error> {
    let mut select = connection.prepare_cached("SELECT slots FROM snapshots WHERE episode = ?1")?;
    Ok(select.query_row([id], |row| floats(row, 0)).optional()?.unwrap_or_default())
}

/// Returns whether `old` was live.
pub(crate) fn supersede(transaction: &Connection, old: i64, new: i64) -> Result<bool, Error> {
    let sql = "UPDATE episodes SET superseded_by = ?2 WHERE id = ?1 AND superseded_by IS NULL";
    let changed = transaction.prepare_cached(sql)?.execute([old, new])?;
    Ok(changed > 0)
}

pub(crate) fn count_recall(transaction: &Connection, ns: i64, id: i64) -> Result<(), Error> {
    let sql = "UPDATE episodes SET recalls = min(recalls + 1, 4294967295)
               WHERE id = ?1 AND namespace = ?2";
    transaction.prepare_cached(sql)?.execute([id, ns])?;
    Ok(())
}

pub(crate) fn delete(transaction: &Connection, id: i64) -> Result<(), Error> {
    transaction.prepare_cached("DELETE FROM episodes WHERE id = ?1")?.execute([id])?;
    Ok(())
}

/// Deletes up to `limit` of the oldest superseded episodes, and returns how many.
pub(crate) fn delete_superseded(
    transaction: &Connection,
    ns: i64,
    limit: usize,
) -> Result<usize, Error> {
    let sql = "DELETE FROM episodes WHERE id IN (
                   SELECT id FROM episodes WHERE namespace = ?1 AND superseded_by IS NOT NULL
                   ORDER BY id LIMIT ?2)";
    Ok(transaction.execute(sql, [ns, to_limit(limit)])?)
}

fn read(row: &Row) -> rusqlite::Result<Episode> {
    let tags = serde_json::from_str(&row.get::<_, String>(6)?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(6, Type::Text, error.into()))?;
    Ok(Episode {
        id: row.get(0)?,
        time: row.get(1)?,
        kind: if row.get::<_, bool>(2)? { Kind::Summary } else { Kind::Episode },
        goal: row.get(3)?,
        decision: row.get(4)?,
        outcome: row.get(5)?,
        tags,
        importance: row.get(7)?,
        recalls: row.get(8)?,
        superseded_by: row.get(9)?,
        snapshot: Vec::new(),
    })
}

fn floats(row: &Row, column: usize) -> rusqlite::Result<Vec<f32>> {
    let (values, _) = row.get_ref(column)?.as_blob()?.as_chunks::<4>();
    Ok(values.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
}

fn to_blob(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn to_limit(limit: usize) -> i64 {
    i64::try_from(limit).unwrap_or(i64::MAX)
}
