//! Finding episodes by meaning and by exact terms.

use std::collections::HashSet;

use rusqlite::Connection;

use super::Store;
use crate::database::{episodes, namespaces, postings};
use crate::index::Vectors;
use crate::ranking::{self, Candidate};
use crate::{Cue, Error, Hit, Policy, Scope, Settings};

/// The fewest episodes that each of the two indexes is asked for.
pub(super) const BREADTH: usize = 16;

pub(super) fn search(
    store: &Store,
    scope: &Scope,
    cue: &Cue,
    top_k: usize,
    policy: &mut dyn Policy,
) -> Result<Vec<Hit>, Error> {
    let origin = store.origin(cue.vector.len())?;
    let connection = store.database.connect()?;
    let candidates = store.indexes.with(scope, |slot| {
        let Some(shelf) = namespaces::find(&connection, scope)? else {
            slot.clear();
            return Ok(Vec::new());
        };
        let shelf = shelf.accept(&origin)?;
        let vectors = slot.current(&connection, &shelf)?;
        let breadth = BREADTH.max(2 * top_k.min(Settings::MAX_TOP_K));
        candidates(&connection, shelf.id, vectors, cue, breadth, Vec::new())
    })?;
    let mut hits = ranking::pick(cue, candidates, store.settings.threshold, top_k, policy)?;
    for hit in &mut hits {
        hit.episode.snapshot = episodes::snapshot(&connection, hit.episode.id)?;
    }
    Ok(hits)
}

/// The `breadth` live episodes nearest to `cue`, those that hold its rarest terms, and those of
/// `unindexed`.
pub(super) fn candidates(
    connection: &Connection,
    shelf: i64,
    vectors: &mut Vectors,
    cue: &Cue,
    breadth: usize,
    unindexed: Vec<i64>,
) -> Result<Vec<Candidate>, Error> {
    let mut tried = HashSet::new();
    let mut found = Vec::new();
    // Returns how many are found so far.
    let mut fetch = |ids: Vec<i64>| -> Result<usize, Error> {
        for id in ids.into_iter().filter(|&id| tried.insert(id)) {
            if let Some((episode, vector)) = episodes::live(connection, shelf, id)? {
                found.push(Candidate::new(cue, episode, &vector));
            }
        }
        Ok(found.len())
    };
    // The index still holds what is superseded or folded, so ask for more until enough are live.
    let mut asked = breadth + breadth / 2;
    loop {
        let ids = vectors.nearest(&cue.vector, asked)?;
        let is_exhausted = ids.len() < asked;
        if fetch(ids)? >= breadth || is_exhausted {
            break;
        }
        asked *= 4;
    }
    fetch(postings::best(connection, shelf, &cue.terms, BREADTH)?)?;
    fetch(unindexed)?;
    Ok(found)
}
