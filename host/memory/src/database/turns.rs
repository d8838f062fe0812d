//! How episodes hang together: turns, conversations, and what each reply drew on.

use super::{Connection, episodes, values};
use crate::{Episode, Error};

/// The episodes of the namespace's latest turn, in order.
pub(crate) fn latest(connection: &dyn Connection, ns: i64) -> Result<Vec<Episode>, Error> {
    let condition = "turn = (
        SELECT turn FROM episodes WHERE namespace = ?1 AND is_summary = 0 ORDER BY id DESC LIMIT 1
    ) ORDER BY id";
    episodes::select(connection, condition, values![ns])
}

/// Up to `count` episodes on each side of `id` in its conversation, and itself, in order.
pub(crate) fn around(
    connection: &dyn Connection,
    thread: i64,
    id: i64,
    count: i64,
) -> Result<Vec<i64>, Error> {
    let sql = "SELECT id FROM (SELECT id FROM episodes WHERE thread = ?1 AND id < ?2 ORDER BY id DESC LIMIT ?3) AS earlier
               UNION SELECT id FROM (SELECT id FROM episodes WHERE thread = ?1 AND id >= ?2 ORDER BY id LIMIT ?3 + 1) AS later
               ORDER BY id";
    connection.ids(sql, values![thread, id, count])
}

/// The episodes that carry on the message which `id` is part of.
pub(crate) fn rest_of_message(connection: &dyn Connection, id: i64) -> Result<Vec<i64>, Error> {
    let condition = "id > ?1 AND turn = (SELECT turn FROM episodes WHERE id = ?1) ORDER BY id";
    let later = episodes::select(connection, condition, values![id])?;
    Ok(later.iter().take_while(|episode| episode.continues).map(|episode| episode.id).collect())
}

/// Notes that a turn's reply drew on an episode, if both exist.
pub(crate) fn add_source(
    transaction: &dyn Connection,
    turn: i64,
    episode: i64,
) -> Result<(), Error> {
    let sql = "INSERT INTO sources SELECT CAST(?1 AS bigint), id FROM episodes WHERE id = ?2
               AND EXISTS (SELECT 1 FROM episodes WHERE turn = ?1 AND role = 'assistant')
               ON CONFLICT DO NOTHING";
    transaction.execute(sql, values![turn, episode]).map(drop)
}

/// What an episode drew on. Only a reply has any.
pub(crate) fn sources(connection: &dyn Connection, episode: &Episode) -> Result<Vec<i64>, Error> {
    let Some(turn) = episode.turn.filter(|_| episode.is_assistants()) else {
        return Ok(Vec::new());
    };
    connection.ids("SELECT episode FROM sources WHERE turn = ?1 ORDER BY episode", values![turn])
}

/// The replies that may repeat an episode: its own turn's, those that drew on it, and so on.
pub(crate) fn echoes(connection: &dyn Connection, id: i64) -> Result<Vec<i64>, Error> {
    let sql = "WITH RECURSIVE tainted (turn) AS (
                   SELECT turn FROM episodes WHERE id = ?1
                   UNION SELECT turn FROM sources WHERE episode = ?1
                   UNION SELECT sources.turn FROM tainted
                       JOIN episodes ON episodes.turn = tainted.turn AND role = 'assistant'
                       JOIN sources ON sources.episode = episodes.id)
               SELECT id FROM episodes JOIN tainted USING (turn) WHERE role = 'assistant' AND id != ?1";
    connection.ids(sql, values![id])
}

/// Before an episode is folded away, makes the replies that depend on it depend on its heirs.
pub(crate) fn bequeath(
    transaction: &dyn Connection,
    episode: &Episode,
    heirs: &[i64],
) -> Result<(), Error> {
    let mut turns =
        transaction.ids("SELECT turn FROM sources WHERE episode = ?1", values![episode.id])?;
    turns.extend(episode.turn.filter(|_| !episode.is_assistants()));
    turns.iter().try_for_each(|&turn| {
        heirs.iter().try_for_each(|&heir| add_source(transaction, turn, heir))
    })
}

/// What a reply depends on: its sources, and the messages that it answers.
pub(crate) fn origins(connection: &dyn Connection, reply: &Episode) -> Result<Vec<i64>, Error> {
    if !reply.is_assistants() {
        return Ok(Vec::new());
    }
    let sql = "SELECT id FROM episodes WHERE turn = ?1 AND role IS DISTINCT FROM 'assistant'";
    Ok([sources(connection, reply)?, connection.ids(sql, values![reply.turn])?].concat())
}
