//! Stores the drafts that the policy admits.

use rusqlite::Connection;

use super::fold::fold;
use super::search::{MIN_CANDIDATES, candidates};
use super::{Store, WriteReport};
use crate::database::{episodes, keys, namespaces};
use crate::embed::{dot, unit_vectors};
use crate::index::{IndexSlot, VectorIndex};
use crate::policy::finite;
use crate::{Cue, Draft, Episode, Error, Hit, Key, Kind, Policy, Scope, ranking};

/// The stored episodes that a policy is shown beside a draft.
const NEAREST: usize = 8;

impl Store {
    /// Proposes `drafts` in order, so that a later one can supersede an earlier one. All or none
    /// take effect, durably on return. A draft whose key was seen is not even embedded.
    pub fn write(
        &self,
        scope: &Scope,
        drafts: Vec<Draft>,
        policy: &mut dyn Policy,
    ) -> Result<WriteReport, Error> {
        let mut report = WriteReport::default();
        let keys: Vec<Key> = drafts.iter().filter_map(|draft| draft.key).collect();
        let mut seen = self.seen(scope, &keys)?.into_iter();
        let mut fresh = Vec::new();
        for draft in drafts {
            if draft.key.is_some() && seen.next() == Some(true) {
                report.repeated += 1;
            } else {
                fresh.push((draft.key, Episode::from(draft)));
            }
        }
        let texts: Vec<String> = fresh.iter().map(|(_, episode)| episode.text()).collect();
        let vectors = unit_vectors(&*self.embedder, &texts)?;
        let Some(width) = vectors.first().map(Vec::len) else { return Ok(report) };
        let embedder = self.embedder_info(width)?;

        // Loading or rebuilding can be slow, so it is done before other writers are shut out.
        self.indexes.with(scope, |slot| slot.refresh(&*self.database.connect()?))?;
        let mut report = self.database.write(|transaction| {
            self.indexes.with(scope, |slot| {
                let ns = namespaces::find_or_create(transaction, scope, &embedder)?;
                let indexed = slot.current(transaction, &ns)?;
                let mut batch =
                    Batch { transaction, ns: ns.id, indexed, unindexed: Vec::new(), report };
                for (((key, episode), text), vector) in fresh.into_iter().zip(texts).zip(vectors) {
                    batch.propose(episode, key, Cue::embedded(text, vector), policy)?;
                }
                Ok(batch.report)
            })
        })?;
        if !report.stored.is_empty() {
            let folded = fold(self, scope, policy);
            self.refresh_index(scope, IndexSlot::refresh);
            report.folded = folded.map_err(|error| Error::Fold(Box::new(error)))?;
        }
        Ok(report)
    }
}

/// The transaction of one write.
struct Batch<'a> {
    transaction: &'a Connection,
    ns: i64,
    indexed: &'a mut VectorIndex,
    /// The episodes stored by this transaction, which the index cannot take until they are
    /// committed.
    unindexed: Vec<(i64, Vec<f32>)>,
    report: WriteReport,
}

impl Batch<'_> {
    fn propose(
        &mut self,
        mut episode: Episode,
        key: Option<Key>,
        cue: Cue,
        policy: &mut dyn Policy,
    ) -> Result<(), Error> {
        // An earlier draft, or another request, may have brought the same key.
        if let Some(key) = key
            && keys::find(self.transaction, self.ns, key)?.is_some()
        {
            self.report.repeated += 1;
            return Ok(());
        }
        let nearest = self.nearest(&cue)?;
        let Some(admission) = policy.admit(&episode, &nearest).map_err(Error::Policy)? else {
            self.report.dropped += 1;
            return key.map_or(Ok(()), |key| keys::mark_rejected(self.transaction, self.ns, key));
        };
        episode.importance = finite("admit", Ok(admission.importance))?;
        let id = episodes::insert(self.transaction, self.ns, &episode, key, &cue.vector)?;
        for index in admission.supersedes {
            let Some(old) = nearest.get(index as usize).map(|hit| hit.episode.id) else {
                let count = nearest.len();
                let message =
                    format!("admit: expected an index below {count} to supersede, found {index}");
                return Err(Error::Policy(message));
            };
            self.report.superseded += usize::from(episodes::supersede(self.transaction, old, id)?);
            self.unindexed.retain(|&(other, _)| other != old);
        }
        self.unindexed.push((id, cue.vector));
        self.report.stored.push(id);
        Ok(())
    }

    fn nearest(&mut self, cue: &Cue) -> Result<Vec<Hit>, Error> {
        let mut recent: Vec<(i64, f32)> =
            self.unindexed.iter().map(|(id, vector)| (*id, dot(vector, &cue.vector))).collect();
        recent.sort_by(|a, b| b.1.total_cmp(&a.1));
        let recent = recent.into_iter().take(MIN_CANDIDATES).map(|(id, _)| id).collect();
        let mut found =
            candidates(self.transaction, self.ns, self.indexed, cue, MIN_CANDIDATES, recent)?;
        // A summary holds several facts, so one newer fact must not replace it.
        found.retain(|candidate| candidate.episode().kind == Kind::Episode);
        Ok(ranking::nearest(found, NEAREST))
    }
}
