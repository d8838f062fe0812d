//! The tables of episodes and snapshots. `ns` is always a namespace's id.

use std::ops::RangeInclusive;

use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Params, Row, params};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::postings;
use crate::episode::Key;
use crate::{Episode, Error, Kind, Role};

const COLUMNS: &str = "id, time, is_summary, goal, decision, outcome, tags, importance, recalls, \
    superseded_by, role, name, turn, thread, continues, generated, lines";
/// The index of a column that is selected after those.
const NEXT_COLUMN: usize = 17;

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
                               goal, decision, outcome, tags, vector,
                               role, name, turn, thread, continues, generated, lines)
         VALUES (?1, coalesce(?2, randomblob(16)), ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11,
                 ?12, ?13, ?14, ?15, ?16, ?17, ?18)",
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
        json!(episode.tags).to_string(),
        to_blob(vector),
        episode.role.map(Role::name),
        episode.name,
        episode.turn,
        episode.thread,
        episode.continues,
        episode.generated,
        lines(episode),
    ])?;
    // A snapshot that is not finite is dropped, because an export could not hold it.
    if !episode.snapshot.is_empty() && episode.snapshot.iter().all(|value| value.is_finite()) {
        let mut insert = transaction.prepare_cached("INSERT INTO snapshots VALUES (?1, ?2)")?;
        insert.execute(params![id, to_blob(&episode.snapshot)])?;
    }
    postings::put(transaction, ns, id, episode)?;
    Ok(id)
}

/// Writes a stored episode's time and text anew.
pub(crate) fn rewrite(transaction: &Connection, ns: i64, episode: &Episode) -> Result<(), Error> {
    let sql = "UPDATE episodes SET time = ?2, goal = ?3, decision = ?4, outcome = ?5, lines = ?6 WHERE id = ?1";
    let Episode { id, time, goal, decision, outcome, .. } = episode;
    transaction.prepare_cached(sql)?.execute(params![
        id,
        time,
        goal,
        decision,
        outcome,
        lines(episode)
    ])?;
    match episode.superseded_by {
        None => postings::put(transaction, ns, *id, episode),
        Some(_) => Ok(()),
    }
}

/// Gives a corrected episode its new vector and a new key, and drops its snapshot.
pub(crate) fn renew(transaction: &Connection, id: i64, vector: &[f32]) -> Result<(), Error> {
    let sql = "UPDATE episodes SET vector = ?2, key = randomblob(16) WHERE id = ?1";
    transaction.execute(sql, params![id, to_blob(vector)])?;
    transaction
        .execute("INSERT INTO keys SELECT namespace, key, id FROM episodes WHERE id = ?1", [id])?;
    transaction.execute("DELETE FROM snapshots WHERE episode = ?1", [id])?;
    Ok(())
}

/// The episodes that an SQL condition picks.
pub(super) fn select(
    connection: &Connection,
    condition: &str,
    values: impl Params,
) -> Result<Vec<Episode>, Error> {
    let mut select =
        connection.prepare_cached(&format!("SELECT {COLUMNS} FROM episodes WHERE {condition}"))?;
    let episodes = select.query_map(values, read)?;
    Ok(episodes.collect::<Result<_, _>>()?)
}

/// The episode, live or not, unless it is gone or another namespace's.
pub(crate) fn get(connection: &Connection, ns: i64, id: i64) -> Result<Option<Episode>, Error> {
    Ok(select(connection, "id = ?1 AND namespace = ?2", [id, ns])?.pop())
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
    Ok(select.query_row([id, ns], |row| Ok((read(row)?, floats(row, NEXT_COLUMN)?))).optional()?)
}

/// The ids of the episodes from these times, including superseded ones.
pub(crate) fn during(
    connection: &Connection,
    ns: i64,
    times: &RangeInclusive<i64>,
) -> Result<Vec<i64>, Error> {
    let mut select = connection.prepare_cached(
        "SELECT id FROM episodes WHERE namespace = ?1 AND time BETWEEN ?2 AND ?3",
    )?;
    let ids = select.query_map([ns, *times.start(), *times.end()], |row| row.get(0))?;
    Ok(ids.collect::<Result<_, _>>()?)
}

/// The least and the greatest id.
pub(super) fn id_range(connection: &Connection, ns: i64) -> Result<(i64, i64), Error> {
    let mut select = connection.prepare_cached(
        "SELECT coalesce((SELECT min(id) FROM episodes WHERE namespace = ?1), 0),
                coalesce((SELECT max(id) FROM episodes WHERE namespace = ?1), 0)",
    )?;
    Ok(select.query_row([ns], |row| Ok((row.get(0)?, row.get(1)?)))?)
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
    select(connection, &format!("namespace = ?1 AND {range} LIMIT ?3"), [ns, id, to_limit(limit)])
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
    Ok(connection.prepare_cached(sql)?.query_row([id, ns], |row| floats(row, 0)).optional()?)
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

/// Before `id` is forgotten, hands what it superseded to its own successor, or brings that back.
pub(crate) fn restore_predecessors(
    transaction: &Connection,
    ns: i64,
    id: i64,
) -> Result<(), Error> {
    let successor = get(transaction, ns, id)?.and_then(|episode| episode.superseded_by);
    for old in select(transaction, "superseded_by = ?1", [id])? {
        transaction.execute(
            "UPDATE episodes SET superseded_by = ?2 WHERE id = ?1",
            params![old.id, successor],
        )?;
        if successor.is_none() {
            postings::put(transaction, ns, old.id, &old)?;
        }
    }
    Ok(())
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
    Ok(Episode {
        id: row.get(0)?,
        time: row.get(1)?,
        kind: if row.get::<_, bool>(2)? { Kind::Summary } else { Kind::Episode },
        goal: row.get(3)?,
        decision: row.get(4)?,
        outcome: row.get(5)?,
        tags: list(row, 6)?,
        importance: row.get(7)?,
        recalls: row.get(8)?,
        superseded_by: row.get(9)?,
        role: row.get_ref(10)?.as_str_or_null()?.and_then(Role::named),
        name: row.get(11)?,
        turn: row.get(12)?,
        thread: row.get(13)?,
        continues: row.get(14)?,
        generated: row.get(15)?,
        lines: list(row, 16)?,
        snapshot: Vec::new(),
    })
}

/// A JSON list, which is empty if the column is null.
fn list<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<Vec<T>> {
    serde_json::from_str(row.get_ref(column)?.as_str_or_null()?.unwrap_or("[]")).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into())
    })
}

fn lines(episode: &Episode) -> Option<String> {
    (!episode.lines.is_empty()).then(|| json!(episode.lines).to_string())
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
