//! Finding episodes by meaning and by exact terms.

use std::collections::HashSet;

use rusqlite::Connection;

use super::Store;
use crate::database::{episodes, namespaces, postings};
use crate::index::VectorIndex;
use crate::ranking::{self, Candidate};
use crate::{Cue, Error, Hit, Policy, Scope, Settings};

/// The fewest episodes that each of the two indexes is asked for.
pub(super) const MIN_CANDIDATES: usize = 16;

impl Store {
    /// The `top_k` hits that `policy` weighs highest, best first; of equals, the newer. It counts
    /// no recall: see [`Store::count_recalls`].
    pub fn search(
        &self,
        scope: &Scope,
        cue: &Cue,
        top_k: usize,
        policy: &mut dyn Policy,
    ) -> Result<Vec<Hit>, Error> {
        let embedder = self.embedder_info(cue.vector.len())?;
        let connection = self.database.connect()?;
        let candidates = self.indexes.with(scope, |slot| {
            let Some(ns) = namespaces::find(&connection, scope)? else {
                slot.clear();
                return Ok(Vec::new());
            };
            let ns = ns.check_embedder(&embedder)?;
            let vectors = slot.current(&connection, &ns)?;
            let count = MIN_CANDIDATES.max(2 * top_k.min(Settings::MAX_TOP_K));
            candidates(&connection, ns.id, vectors, cue, count, Vec::new())
        })?;
        let mut hits = ranking::pick(cue, candidates, self.settings.threshold, top_k, policy)?;
        for hit in &mut hits {
            hit.episode.snapshot = episodes::snapshot(&connection, hit.episode.id)?;
        }
        Ok(hits)
    }
}

/// Collects the `count` live episodes nearest to `cue`, those that hold its rarest terms, and those
/// in `unindexed`.
pub(super) fn candidates(
    connection: &Connection,
    ns: i64,
    vectors: &mut VectorIndex,
    cue: &Cue,
    count: usize,
    unindexed: Vec<i64>,
) -> Result<Vec<Candidate>, Error> {
    let mut tried = HashSet::new();
    let mut found = Vec::new();
    // Returns how many are found so far.
    let mut fetch = |ids: Vec<i64>| -> Result<usize, Error> {
        for id in ids.into_iter().filter(|&id| tried.insert(id)) {
            if let Some((episode, vector)) = episodes::live(connection, ns, id)? {
                found.push(Candidate::new(cue, episode, &vector));
            }
        }
        Ok(found.len())
    };
    // The index still holds what is superseded or folded, so ask for more until enough are live.
    let mut asked = count + count / 2;
    loop {
        let ids = vectors.nearest(&cue.vector, asked)?;
        let is_exhausted = ids.len() < asked;
        if fetch(ids)? >= count || is_exhausted {
            break;
        }
        asked *= 4;
    }
    fetch(postings::best(connection, ns, &cue.terms, MIN_CANDIDATES)?)?;
    fetch(unindexed)?;
    Ok(found)
}
