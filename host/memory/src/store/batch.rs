//! The transaction of one write, in which the policy judges each episode.

use super::WriteReport;
use super::search::Pool;
use crate::database::{Connection, Database, NamespaceRow, episodes, postings, turns};
use crate::embed::dot;
use crate::policy::finite;
use crate::search::candidate::Candidate;
use crate::search::cue::Cue;
use crate::terms::Terms;
use crate::{Episode, Error, Hit, Kind, Policy, Role};

/// The stored episodes that a policy is shown beside a new one.
const NEAREST: usize = 8;
/// How many each ranking gives to choose those from.
const CANDIDATES: usize = 16;
/// The newest holders of a term that are read.
const POSTINGS: usize = 32;
/// A new episode that is this near to a stored one, or shares this much with it, may repeat it.
const ALIKE_SIMILARITY: f32 = 0.4;
const ALIKE_OVERLAP: f32 = 0.5;

pub(super) struct Batch<'a> {
    pub transaction: &'a dyn Connection,
    pub ns: NamespaceRow,
    /// The turn and the conversation of the next episode. With none, it starts a new one.
    pub turn: Option<i64>,
    pub thread: Option<i64>,
    pub report: WriteReport,
    database: &'a dyn Database,
    /// The episodes stored by this transaction, which an index may not take until they are
    /// committed.
    unindexed: Vec<(i64, Vec<f32>)>,
    policy: &'a mut dyn Policy,
}

impl<'a> Batch<'a> {
    pub fn new(
        database: &'a dyn Database,
        transaction: &'a dyn Connection,
        ns: NamespaceRow,
        policy: &'a mut dyn Policy,
    ) -> Self {
        let (turn, thread, report, unindexed) = Default::default();
        Self { transaction, ns, turn, thread, report, database, unindexed, policy }
    }

    /// Stores an episode if the policy admits it. An assistant's draws on the stored episodes that
    /// share an identifier with it, and on those that it resembles and `is_in_context`.
    pub fn propose(
        &mut self,
        proposed: &Episode,
        cue: Cue,
        is_in_context: &dyn Fn(&Episode) -> bool,
    ) -> Result<(), Error> {
        let candidates = self.candidates(proposed, &cue)?;
        let is_source = |found: &&Candidate| {
            let is_alike = found.hit.similarity >= ALIKE_SIMILARITY
                || found.hit.signals.overlap >= ALIKE_OVERLAP
                || found.terms.shares_name(&cue.terms);
            let is_earlier = proposed.is_assistants()
                && (self.turn.is_none() || found.hit.episode.turn != self.turn);
            is_earlier
                && (found.shares_identifier(&cue)
                    || (is_alike && is_in_context(&found.hit.episode)))
        };
        let sources: Vec<i64> =
            candidates.iter().filter(is_source).map(|found| found.hit.episode.id).collect();
        // A summary holds several facts, so one newer fact must not replace it.
        let hits = candidates
            .into_iter()
            .map(|found| found.hit)
            .filter(|hit| hit.episode.kind == Kind::Episode);
        let nearest: Vec<Hit> = hits.take(NEAREST).collect();
        let Some(admission) = self.policy.admit(proposed, &nearest).map_err(Error::Policy)? else {
            self.report.dropped += 1;
            return Ok(());
        };

        let next = self.transaction.next_id()?;
        let episode = Episode {
            importance: finite("admit", Ok(admission.importance))?,
            turn: Some(*self.turn.get_or_insert(next)),
            // A note is no part of the talk.
            thread: proposed.role.map(|_| *self.thread.get_or_insert(next)),
            ..proposed.clone()
        };
        let id = episodes::insert(self.transaction, self.ns.id, &episode, None, &cue.vector)?;
        self.ns.live += 1;
        for index in admission.supersedes {
            let Some(old) = nearest.get(index as usize) else {
                let count = nearest.len();
                let message =
                    format!("admit: expected an index below {count} to supersede, found {index}");
                return Err(Error::Policy(message));
            };
            self.supersede(&old.episode, id)?;
        }
        self.unindexed.push((id, cue.vector));
        self.report.stored.push(id);
        self.add_sources(&sources)
    }

    /// Notes that the turn's reply, if it has one, drew on these episodes.
    pub fn add_sources(&self, ids: &[i64]) -> Result<(), Error> {
        let Some(turn) = self.turn else { return Ok(()) };
        ids.iter().try_for_each(|&id| turns::add_source(self.transaction, turn, id))
    }

    /// Retires an episode, the rest of it if it starts a tool's result, and replies that repeat it.
    fn supersede(&mut self, old: &Episode, by: i64) -> Result<(), Error> {
        let mut ids = vec![old.id];
        if old.role == Some(Role::Tool) && !old.continues {
            ids.extend(turns::rest_of_message(self.transaction, old.id)?);
        }
        let (terms, vector) =
            (Terms::of(&old.text()), episodes::vector(self.transaction, self.ns.id, old.id)?);
        for id in turns::echoes(self.transaction, old.id)? {
            let Some((echo, its_vector)) = episodes::live(self.transaction, self.ns.id, id)? else {
                continue;
            };
            // Unlike forgetting, this must not hide a reply that is about something else.
            let is_near =
                vector.as_ref().is_some_and(|vector| dot(vector, &its_vector) >= ALIKE_SIMILARITY);
            let repeats = is_near || terms.shares_name(&Terms::of(&echo.outcome));
            ids.extend((echo.generated && repeats && echo.turn != self.turn).then_some(id));
        }
        for id in ids.into_iter().filter(|&id| id != by) {
            self.report.superseded += usize::from(episodes::supersede(self.transaction, id, by)?);
        }
        Ok(())
    }

    /// Earlier results of the same call first, and then the nearest in meaning and in terms.
    fn candidates(&mut self, proposed: &Episode, cue: &Cue) -> Result<Vec<Candidate>, Error> {
        let (rarities, holders) =
            postings::search(self.transaction, &self.ns, &cue.lookups(), POSTINGS)?;
        let mut recent: Vec<(i64, f32)> =
            self.unindexed.iter().map(|(id, vector)| (*id, dot(vector, &cue.vector))).collect();
        recent.sort_by(|a, b| b.1.total_cmp(&a.1));
        let same_call = match proposed.decision.is_empty() || proposed.continues {
            true => Vec::new(),
            false => self.transaction.holders(
                self.ns.id,
                &postings::of_call(&proposed.decision),
                16 * CANDIDATES,
            )?,
        };
        let mut pool = Pool::new(self.transaction, self.ns.id, cue, rarities);
        let rankings = [
            self.database.nearest(self.transaction, &self.ns, &cue.vector, 4 * CANDIDATES)?,
            holders,
            recent.into_iter().map(|(id, _)| id).collect(),
        ];
        for ranking in rankings {
            let mut live = 0;
            pool.read_ahead(&ranking[..ranking.len().min(CANDIDATES)])?;
            for id in ranking {
                live += pool.fetch(id)?.len();
                if live >= CANDIDATES {
                    break;
                }
            }
        }
        pool.read_ahead(&same_call)?;
        same_call.iter().try_for_each(|&id| pool.fetch(id).map(drop))?;

        let mut candidates: Vec<Candidate> = pool.found.into_values().flatten().collect();
        let rank = |Candidate { hit, .. }: &Candidate| {
            let is_result = !hit.episode.continues && same_call.contains(&hit.episode.id);
            if is_result { f32::MAX } else { hit.similarity + hit.signals.overlap }
        };
        candidates.sort_by(|a, b| rank(b).total_cmp(&rank(a)).then(b.hit.order.cmp(&a.hit.order)));
        Ok(candidates)
    }
}
