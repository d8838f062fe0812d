//! The tables of episodes and snapshots. `ns` is always a namespace's id.

use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Connection, Row, Value, postings, to_blob, values};
use crate::episode::Key;
use crate::{Episode, Error, Kind, Role};

/// In the order in which [`read`] takes them.
const COLUMNS: &str = "id, time, is_summary, goal, decision, outcome, tags, importance, recalls, \
    superseded_by, role, name, turn, thread, continues, generated, lines";

/// An episode with its vector.
pub(crate) type EmbeddedEpisode = (Episode, Vec<f32>);

/// Stores a live episode, under a random key if it has none, and returns its id.
pub(crate) fn insert(
    transaction: &dyn Connection,
    ns: i64,
    episode: &Episode,
    key: Option<Key>,
    vector: &[f32],
) -> Result<i64, Error> {
    let id = transaction.take_id()?;
    transaction.execute(
        "INSERT INTO episodes (namespace, key, time, is_summary, importance, recalls,
                               goal, decision, outcome, tags, vector,
                               role, name, turn, thread, continues, generated, lines, id)
         VALUES (?1, coalesce(?2, randomblob(16)), ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11,
                 ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19)",
        values![
            ns,
            key.map(|key| key.0.to_vec()),
            episode.time,
            episode.kind == Kind::Summary,
            episode.importance,
            episode.recalls,
            &episode.goal,
            &episode.decision,
            &episode.outcome,
            json!(episode.tags).to_string(),
            to_blob(vector),
            episode.role.map(Role::name),
            episode.name.as_ref(),
            episode.turn,
            episode.thread,
            episode.continues,
            episode.generated,
            lines(episode),
            id,
        ],
    )?;
    // A snapshot that is not finite is dropped, because an export could not hold it.
    if !episode.snapshot.is_empty() && episode.snapshot.iter().all(|value| value.is_finite()) {
        let sql = "INSERT INTO snapshots VALUES (?1, ?2)";
        transaction.execute(sql, values![id, to_blob(&episode.snapshot)])?;
    }
    postings::put(transaction, ns, id, episode)?;
    Ok(id)
}

/// Writes a stored episode's time and text anew.
pub(crate) fn rewrite(
    transaction: &dyn Connection,
    ns: i64,
    episode: &Episode,
) -> Result<(), Error> {
    let sql = "UPDATE episodes SET time = ?2, goal = ?3, decision = ?4, outcome = ?5, lines = ?6 WHERE id = ?1";
    let Episode { id, time, goal, decision, outcome, .. } = episode;
    transaction.execute(sql, values![*id, *time, goal, decision, outcome, lines(episode)])?;
    match episode.superseded_by {
        None => postings::put(transaction, ns, *id, episode),
        Some(_) => Ok(()),
    }
}

/// Gives a corrected episode its new vector and a new key, and drops its snapshot.
pub(crate) fn renew(transaction: &dyn Connection, id: i64, vector: &[f32]) -> Result<(), Error> {
    let sql = "UPDATE episodes SET vector = ?2, key = randomblob(16) WHERE id = ?1";
    transaction.execute(sql, values![id, to_blob(vector)])?;
    let sql = "INSERT INTO keys SELECT namespace, key, id FROM episodes WHERE id = ?1";
    transaction.execute(sql, values![id])?;
    transaction.execute("DELETE FROM snapshots WHERE episode = ?1", values![id]).map(drop)
}

/// The episodes that an SQL condition picks.
pub(super) fn select(
    connection: &dyn Connection,
    condition: &str,
    values: &[Value<'_>],
) -> Result<Vec<Episode>, Error> {
    let sql = format!("SELECT {COLUMNS} FROM episodes WHERE {condition}");
    connection.query(&sql, values)?.iter_mut().map(read).collect()
}

/// The episode, live or not, unless it is gone or another namespace's.
pub(crate) fn get(connection: &dyn Connection, ns: i64, id: i64) -> Result<Option<Episode>, Error> {
    Ok(select(connection, "id = ?1 AND namespace = ?2", values![id, ns])?.pop())
}

/// The episode, unless it is superseded, gone or another namespace's.
pub(crate) fn live(
    connection: &dyn Connection,
    ns: i64,
    id: i64,
) -> Result<Option<EmbeddedEpisode>, Error> {
    Ok(live_among(connection, ns, &[id])?.pop())
}

/// The same for several, in no order.
pub(crate) fn live_among(
    connection: &dyn Connection,
    ns: i64,
    ids: &[i64],
) -> Result<Vec<EmbeddedEpisode>, Error> {
    let sql = format!("SELECT {COLUMNS}, vector FROM {}", live_rows(connection));
    let mut rows = connection.query(&sql, values![ids, ns])?;
    rows.iter_mut().map(|row| Ok((read(row)?, row.take()?))).collect()
}

/// The ids and vectors of the live ones among these episodes.
pub(crate) fn vectors_among(
    connection: &dyn Connection,
    ns: i64,
    ids: &[i64],
) -> Result<Vec<(i64, Vec<f32>)>, Error> {
    let sql = format!("SELECT id, vector FROM {}", live_rows(connection));
    connection.query(&sql, values![ids, ns])?.iter_mut().map(id_and_vector).collect()
}

/// The `+ 0` keeps a planner from walking the whole namespace for a few ids.
fn live_rows(connection: &dyn Connection) -> String {
    format!(
        "episodes WHERE id {} AND namespace + 0 = ?2 AND superseded_by IS NULL",
        connection.among()
    )
}

/// The ids of the episodes from these times, including superseded ones.
pub(crate) fn during(
    connection: &dyn Connection,
    ns: i64,
    times: &RangeInclusive<i64>,
) -> Result<Vec<i64>, Error> {
    let sql = "SELECT id FROM episodes WHERE namespace = ?1 AND time BETWEEN ?2 AND ?3";
    connection.ids(sql, values![ns, *times.start(), *times.end()])
}

/// The least and the greatest id.
pub(super) fn id_range(connection: &dyn Connection, ns: i64) -> Result<(i64, i64), Error> {
    let sql = "SELECT coalesce(min(id), 0) FROM episodes WHERE namespace = ?1
               UNION SELECT coalesce(max(id), 0) FROM episodes WHERE namespace = ?1 ORDER BY 1";
    let ends = connection.ids(sql, values![ns])?;
    Ok(ends.first().copied().zip(ends.last().copied()).unwrap_or_default())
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
    connection: &dyn Connection,
    ns: i64,
    cursor: Cursor,
    limit: usize,
) -> Result<Vec<Episode>, Error> {
    let (id, range) = match cursor {
        Cursor::After(id) => (id, "id > ?2 ORDER BY id"),
        Cursor::Before(id) => (id, "id < ?2 ORDER BY id DESC"),
    };
    select(connection, &format!("namespace = ?1 AND {range} LIMIT ?3"), values![ns, id, limit])
}

/// Calls `visit` with each episode in order. It holds no read lock meanwhile, so a slow visit
/// delays no other process.
pub(crate) fn each(
    connection: &dyn Connection,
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
    connection: &dyn Connection,
    ns: i64,
    after: i64,
    limit: usize,
) -> Result<Vec<(i64, Vec<f32>)>, Error> {
    let sql = "SELECT id, vector FROM episodes
               WHERE namespace = ?1 AND id > ?2 AND superseded_by IS NULL ORDER BY id LIMIT ?3";
    connection.query(sql, values![ns, after, limit])?.iter_mut().map(id_and_vector).collect()
}

/// The vector of an episode, live or not.
pub(crate) fn vector(
    connection: &dyn Connection,
    ns: i64,
    id: i64,
) -> Result<Option<Vec<f32>>, Error> {
    let sql = "SELECT vector FROM episodes WHERE id = ?1 AND namespace = ?2";
    connection.query(sql, values![id, ns])?.first_mut().map(Row::take).transpose()
}

pub(crate) fn key(connection: &dyn Connection, ns: i64, id: i64) -> Result<Option<Key>, Error> {
    let sql = "SELECT key FROM episodes WHERE id = ?1 AND namespace = ?2";
    connection.query(sql, values![id, ns])?.first_mut().map(|row| row.take().map(Key)).transpose()
}

/// Empty if the episode has none.
pub(crate) fn snapshot(connection: &dyn Connection, id: i64) -> Result<Vec<f32>, Error> {
    let sql = "SELECT slots FROM snapshots WHERE episode = ?1";
    connection.query(sql, values![id])?.first_mut().map_or(Ok(Vec::new()), Row::take)
}

/// Returns whether `old` was live.
pub(crate) fn supersede(transaction: &dyn Connection, old: i64, new: i64) -> Result<bool, Error> {
    let sql = "UPDATE episodes SET superseded_by = ?2 WHERE id = ?1 AND superseded_by IS NULL";
    Ok(transaction.execute(sql, values![old, new])? > 0)
}

/// Before `id` is forgotten, hands what it superseded to its own successor, or brings that back.
pub(crate) fn restore_predecessors(
    transaction: &dyn Connection,
    ns: i64,
    id: i64,
) -> Result<(), Error> {
    let successor = get(transaction, ns, id)?.and_then(|episode| episode.superseded_by);
    for old in select(transaction, "superseded_by = ?1", values![id])? {
        let sql = "UPDATE episodes SET superseded_by = ?2 WHERE id = ?1";
        transaction.execute(sql, values![old.id, successor])?;
        if successor.is_none() {
            postings::put(transaction, ns, old.id, &old)?;
        }
    }
    Ok(())
}

pub(crate) fn count_recalls(
    transaction: &dyn Connection,
    ns: i64,
    ids: &[i64],
) -> Result<(), Error> {
    let sql = "UPDATE episodes SET recalls = recalls + 1
               WHERE id = ?1 AND namespace = ?2 AND recalls < 4294967295";
    ids.iter().try_for_each(|&id| transaction.execute(sql, values![id, ns]).map(drop))
}

pub(crate) fn delete(transaction: &dyn Connection, id: i64) -> Result<(), Error> {
    transaction.execute("DELETE FROM episodes WHERE id = ?1", values![id]).map(drop)
}

/// Deletes up to `limit` of the oldest superseded episodes, and returns how many.
pub(crate) fn delete_superseded(
    transaction: &dyn Connection,
    ns: i64,
    limit: usize,
) -> Result<usize, Error> {
    let sql = "DELETE FROM episodes WHERE id IN (
                   SELECT id FROM episodes WHERE namespace = ?1 AND superseded_by IS NOT NULL
                   ORDER BY id LIMIT ?2)";
    transaction.execute(sql, values![ns, limit])
}

fn read(row: &mut Row) -> Result<Episode, Error> {
    Ok(Episode {
        id: row.take()?,
        time: row.take()?,
        kind: if row.take()? { Kind::Summary } else { Kind::Episode },
        goal: row.take()?,
        decision: row.take()?,
        outcome: row.take()?,
        tags: list(row)?,
        importance: row.take()?,
        recalls: row.take()?,
        superseded_by: row.take()?,
        role: row.take::<Option<String>>()?.as_deref().and_then(Role::named),
        name: row.take()?,
        turn: row.take()?,
        thread: row.take()?,
        continues: row.take()?,
        generated: row.take()?,
        lines: list(row)?,
        snapshot: Vec::new(),
    })
}

fn id_and_vector(row: &mut Row) -> Result<(i64, Vec<f32>), Error> {
    Ok((row.take()?, row.take()?))
}

/// A JSON list, which is empty if the column is null.
fn list<T: DeserializeOwned>(row: &mut Row) -> Result<Vec<T>, Error> {
    let json: Option<String> = row.take()?;
    serde_json::from_str(json.as_deref().unwrap_or("[]"))
        .map_err(|error| Error::Damaged(error.to_string()))
}

fn lines(episode: &Episode) -> Option<String> {
    (!episode.lines.is_empty()).then(|| json!(episode.lines).to_string())
}
