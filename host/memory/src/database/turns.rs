//! How episodes hang together: turns, conversations, and what each reply drew on.

use rusqlite::{Connection, Params};

use super::episodes;
use crate::{Episode, Error};

fn ids(connection: &Connection, sql: &str, values: impl Params) -> Result<Vec<i64>, Error> {
    let mut select = connection.prepare_cached(sql)?;
    let ids = select.query_map(values, |row| row.get(0))?;
    Ok(ids.collect::<Result<_, _>>()?)
}

/// The id that the next episode will get.
pub(crate) fn next_id(transaction: &Connection) -> Result<i64, Error> {
    let last = ids(transaction, "SELECT seq FROM sqlite_sequence WHERE name = 'episodes'", [])?;
    Ok(last.first().map_or(1, |last| last + 1))
}

/// The episodes of the namespace's latest turn, in order.
pub(crate) fn latest(connection: &Connection, ns: i64) -> Result<Vec<Episode>, Error> {
    let condition = "turn = (
        SELECT turn FROM episodes WHERE namespace = ?1 AND NOT is_summary ORDER BY id DESC LIMIT 1
    ) ORDER BY id";
    episodes::select(connection, condition, [ns])
}

/// Up to `count` episodes on each side of `id` in its conversation, and itself, in order.
pub(crate) fn around(
    connection: &Connection,
    thread: i64,
    id: i64,
    count: i64,
) -> Result<Vec<i64>, Error> {
    let sql = "SELECT id FROM (SELECT id FROM episodes WHERE thread = ?1 AND id < ?2 ORDER BY id DESC LIMIT ?3)
               UNION SELECT id FROM (SELECT id FROM episodes WHERE thread = ?1 AND id >= ?2 ORDER BY id LIMIT ?3 + 1)
               ORDER BY id";
    ids(connection, sql, [thread, id, count])
}

/// The episodes that carry on the message which `id` is part of.
pub(crate) fn rest_of_message(connection: &Connection, id: i64) -> Result<Vec<i64>, Error> {
    let condition = "id > ?1 AND turn = (SELECT turn FROM episodes WHERE id = ?1) ORDER BY id";
    let later = episodes::select(connection, condition, [id])?;
    Ok(later.iter().take_while(|episode| episode.continues).map(|episode| episode.id).collect())
}

/// Notes that a turn's reply drew on an episode, if both exist.
pub(crate) fn add_source(transaction: &Connection, turn: i64, episode: i64) -> Result<(), Error> {
    let sql = "INSERT OR IGNORE INTO sources SELECT ?1, id FROM episodes WHERE id = ?2
               AND EXISTS (SELECT 1 FROM episodes WHERE turn = ?1 AND role = 'assistant')";
    transaction.prepare_cached(sql)?.execute([turn, episode])?;
    Ok(())
}

/// What an episode drew on. Only a reply has any.
pub(crate) fn sources(connection: &Connection, episode: &Episode) -> Result<Vec<i64>, Error> {
    let Some(turn) = episode.turn.filter(|_| episode.is_assistants()) else {
        return Ok(Vec::new());
    };
    ids(connection, "SELECT episode FROM sources WHERE turn = ?1 ORDER BY episode", [turn])
}

/// The replies that may repeat an episode: its own turn's, those that drew on it, and so on.
pub(crate) fn echoes(connection: &Connection, id: i64) -> Result<Vec<i64>, Error> {
    let sql = "WITH RECURSIVE tainted (turn) AS (
                   SELECT turn FROM episodes WHERE id = ?1
                   UNION SELECT turn FROM sources WHERE episode = ?1
                   UNION SELECT sources.turn FROM tainted
                       JOIN episodes ON episodes.turn = tainted.turn AND role = 'assistant'
                       JOIN sources ON sources.episode = episodes.id)
               SELECT id FROM episodes JOIN tainted USING (turn) WHERE role = 'assistant' AND id != ?1";
    ids(connection, sql, [id])
}

/// Before an episode is folded away, makes the replies that depend on it depend on its heirs.
pub(crate) fn bequeath(
    transaction: &Connection,
    episode: &Episode,
    heirs: &[i64],
) -> Result<(), Error> {
    let mut turns = ids(transaction, "SELECT turn FROM sources WHERE episode = ?1", [episode.id])?;
    turns.extend(episode.turn.filter(|_| !episode.is_assistants()));
    turns.iter().try_for_each(|&turn| {
        heirs.iter().try_for_each(|&heir| add_source(transaction, turn, heir))
    })
}

/// What a reply depends on: its sources, and the messages that it answers.
pub(crate) fn origins(connection: &Connection, reply: &Episode) -> Result<Vec<i64>, Error> {
    if !reply.is_assistants() {
        return Ok(Vec::new());
    }
    let sql = "SELECT id FROM episodes WHERE turn = ?1 AND role IS NOT 'assistant'";
    Ok([sources(connection, reply)?, ids(connection, sql, [reply.turn])?].concat())
}
