//! Erasing and correcting episodes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Store;
use crate::database::{Connection, Lock, episodes, keys, namespaces, turns};
use crate::embed::unit_vectors;
use crate::terms::Terms;
use crate::{Episode, Error, Role, Scope};

/// The most episodes deleted in one transaction, so that other writers are not starved.
const BATCH: usize = 512;

/// The new parts of an episode. None leaves a part as it is.
#[derive(Clone, Debug, Default)]
pub struct Correction {
    /// See [`Episode::goal`].
    pub goal: Option<String>,
    /// See [`Episode::decision`].
    pub decision: Option<String>,
    /// See [`Episode::outcome`].
    pub outcome: Option<String>,
    /// See [`Episode::time`].
    pub time: Option<i64>,
}

impl Store {
    /// Erases the episodes of `scope` with these ids, and their echoes, from every file. Returns how
    /// many that made. What they had superseded is recalled again.
    pub fn forget(&self, scope: &Scope, ids: &[i64]) -> Result<usize, Error> {
        let count = self.database.delete(Lock::Namespace(scope), |transaction| {
            let Some(ns) = namespaces::find(transaction, scope)? else { return Ok(0) };
            let mut doomed = BTreeSet::new();
            for &id in ids {
                let Some(episode) = episodes::get(transaction, ns.id, id)? else { continue };
                doomed.extend(echoes(transaction, ns.id, &episode)?);
                doomed.insert(id);
            }
            if !doomed.is_empty() {
                erase_episodes(transaction, ns.id, &doomed)?;
            }
            Ok(doomed.len())
        })?;
        self.finish_forgetting(scope, count)
    }

    /// Changes an episode in place, and erases its old text and its echoes from every file. Returns
    /// it and the number of those echoes; none if there is no such episode.
    pub fn correct(
        &self,
        scope: &Scope,
        id: i64,
        correction: Correction,
    ) -> Result<Option<(Episode, usize)>, Error> {
        let find = |connection: &dyn Connection| {
            let Some(ns) = namespaces::find(connection, scope)? else { return Ok(None) };
            Ok::<_, Error>(episodes::get(connection, ns.id, id)?.map(|episode| (ns, episode)))
        };
        let Some((_, old)) = find(&**self.database.connect()?)? else { return Ok(None) };
        if !old.lines.is_empty() {
            return Err(Error::Invalid(
                "a summary holds several episodes, and can only be forgotten".into(),
            ));
        }
        let Correction { goal, decision, outcome, time } = correction;
        let new = Episode {
            goal: goal.unwrap_or(old.goal.clone()),
            decision: decision.unwrap_or(old.decision.clone()),
            outcome: outcome.unwrap_or(old.outcome.clone()),
            time: time.unwrap_or(old.time),
            ..old
        };
        let vector = unit_vectors(&*self.embedder, &[new.text()])?.remove(0);
        let embedder = self.embedder_info(vector.len())?;
        let corrected = self.database.write(Lock::Namespace(scope), |transaction| {
            let Some((ns, old)) = find(transaction)? else { return Ok(None) };
            let ns = ns.check_embedder(&embedder)?.id;
            let new = Episode { superseded_by: old.superseded_by, ..new };
            let doomed =
                if old.repeats(&new) { BTreeSet::new() } else { echoes(transaction, ns, &old)? };
            keys::remove(transaction, ns, id)?;
            episodes::renew(transaction, id, &vector)?;
            episodes::rewrite(transaction, ns, &new)?;
            erase_episodes(transaction, ns, &doomed)?;
            Ok(Some((new, doomed.len())))
        })?;
        self.finish_forgetting(scope, usize::from(corrected.is_some())).map(|_| corrected)
    }

    /// Erases `scope` and its keys from every file, and returns how many episodes it had.
    pub fn forget_namespace(&self, scope: &Scope) -> Result<usize, Error> {
        self.finish_forgetting(scope, delete_namespace(self, scope)?)
    }

    fn finish_forgetting(&self, scope: &Scope, count: usize) -> Result<usize, Error> {
        if count > 0 {
            self.database.close_index(scope);
        }
        // Even if nothing was deleted now, an earlier call may have been cut short.
        self.erase().map(|()| count)
    }

    /// Whether the files may still hold traces of forgotten episodes, because the disk had no room
    /// to rewrite them. The next `forget` tries again.
    pub fn has_pending_erasure(&self) -> Result<bool, Error> {
        self.database.has_pending_erasure()
    }

    /// Finishes any pending erasure, if the disk now has room.
    pub fn erase(&self) -> Result<(), Error> {
        self.database.erase().map_err(|error| Error::Erase(Box::new(error)))
    }
}

/// Deletes a namespace in batches. On a full disk, the batches shrink until their log fits.
fn delete_namespace(store: &Store, scope: &Scope) -> Result<usize, Error> {
    let Some(ns) = namespaces::find(&**store.database.connect()?, scope)? else { return Ok(0) };
    let mut batch = BATCH;
    loop {
        let has_more = store.database.delete(Lock::Namespace(scope), |transaction| {
            transaction.schedule_erasure()?;
            transaction.renew_epoch(ns.id)?;
            let any = namespaces::delete_some(transaction, ns.id, batch)?;
            if !any {
                namespaces::delete(transaction, ns.id)?;
            }
            Ok(any)
        });
        match has_more {
            Ok(false) => return Ok(ns.stored),
            // The writers' lock is not fair, and would come straight back to this thread.
            Ok(true) => std::thread::sleep(Duration::from_millis(1)),
            Err(Error::NoRoom(_)) if batch > 1 => batch /= 2,
            Err(error) => return Err(error),
        }
    }
}

/// The replies that may repeat an episode, and the brief answers that quote them doing so.
fn echoes(connection: &dyn Connection, ns: i64, episode: &Episode) -> Result<BTreeSet<i64>, Error> {
    let mut echoes: BTreeSet<i64> = turns::echoes(connection, episode.id)?.into_iter().collect();
    let terms = Terms::of(&episode.text());
    for id in echoes.clone().into_iter().chain([episode.id]) {
        let Some(thread) = episodes::get(connection, ns, id)?.and_then(|reply| reply.thread) else {
            continue;
        };
        let next = turns::around(connection, thread, id, 1)?.into_iter().find(|&other| other > id);
        let answer = next.map_or(Ok(None), |next| episodes::get(connection, ns, next))?;
        let quotes = |answer: &Episode| {
            answer.role == Some(Role::User) && terms.shares_name(&Terms::of(&answer.goal))
        };
        echoes.extend(answer.filter(quotes).map(|answer| answer.id));
    }
    echoes.remove(&episode.id);
    Ok(echoes)
}

/// Deletes episodes, and has every trace of the namespace's old text erased.
fn erase_episodes(transaction: &dyn Connection, ns: i64, ids: &BTreeSet<i64>) -> Result<(), Error> {
    for &id in ids {
        episodes::restore_predecessors(transaction, ns, id)?;
        keys::remove(transaction, ns, id)?;
        episodes::delete(transaction, id)?;
    }
    // Discard the index, because a vector reveals much of its text and HNSW cannot delete one.
    transaction.renew_epoch(ns)?;
    transaction.schedule_erasure()
}
