//! The FTS5 table of exact terms. Triggers take out what is superseded or deleted.

use std::collections::HashMap;

use rusqlite::{Connection, params};

use crate::Error;
use crate::terms::Terms;

/// The most terms of one cue that are looked up.
const MAX_LOOKUPS: usize = 24;
/// Only this many of a term's newest episodes are read, which bounds the cost of a common term.
const MAX_POSTINGS: i64 = 32;

pub(super) fn add(transaction: &Connection, ns: i64, id: i64, text: &str) -> Result<(), Error> {
    let words: Vec<String> =
        Terms::of(text).iter().map(|(term, _)| format!("{ns}:{term}")).collect();
    let mut insert =
        transaction.prepare_cached("INSERT INTO terms (rowid, words) VALUES (?1, ?2)")?;
    insert.execute(params![id, words.join(" ")])?;
    Ok(())
}

/// Indexes an episode's terms under another namespace.
pub(super) fn replace(transaction: &Connection, ns: i64, id: i64, text: &str) -> Result<(), Error> {
    transaction.prepare_cached("DELETE FROM terms WHERE rowid = ?1")?.execute([id])?;
    add(transaction, ns, id, text)
}

/// Up to `limit` live episodes that hold the most and the rarest of `terms`.
pub(crate) fn best(
    connection: &Connection,
    ns: i64,
    terms: &Terms,
    limit: usize,
) -> Result<Vec<i64>, Error> {
    let mut select = connection.prepare_cached(
        "SELECT rowid FROM terms WHERE terms MATCH ?1 ORDER BY rowid DESC LIMIT ?2",
    )?;
    let mut lookups: Vec<(&str, f32)> = terms.iter().collect();
    // Identifiers first; then long words, which tend to be rare.
    lookups.sort_by(|a, b| b.1.total_cmp(&a.1).then(b.0.len().cmp(&a.0.len())));

    let mut scores: HashMap<i64, f32> = HashMap::new();
    for (term, weight) in lookups.into_iter().take(MAX_LOOKUPS) {
        // A term holds no quote, so this is one token and never FTS5's syntax.
        let query = format!("\"{ns}:{term}\"");
        let ids = select.query_map(params![query, MAX_POSTINGS], |row| row.get::<_, i64>(0))?;
        let ids: Vec<i64> = ids.collect::<Result<_, _>>()?;
        for &id in &ids {
            *scores.entry(id).or_default() += weight / ids.len() as f32;
        }
    }
    let mut ranked: Vec<(i64, f32)> = scores.into_iter().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1).then(b.0.cmp(&a.0)));
    Ok(ranked.into_iter().take(limit).map(|(id, _)| id).collect())
}
