//! Folding: makes room in a full namespace by replacing its least valuable episodes with summaries.
//!
//! A stale fact must never outlast the statement that corrected it, and nothing tells which statement
//! that is. So text is only ever lost oldest first.

use super::Store;
use crate::database::{Connection, Lock, NamespaceRow, episodes, namespaces, turns};
use crate::policy::finite;
use crate::summary::{CLUSTER_SIZE, clusters, listed, summarise};
use crate::{Episode, Error, Kind, Policy, Scope};

/// The most room that a fold makes beyond what is needed.
const MAX_SLACK: usize = 1000;
/// Episodes that are clustered together, in one transaction.
const BATCH: usize = 256 * CLUSTER_SIZE;

/// When something was said: its time, and then its id.
type Moment = (i64, i64);

/// A namespace's episodes, as a fold needs them.
#[derive(Default)]
struct Census {
    /// The worth of each, least first, and its moment.
    originals: Vec<(f32, Moment)>,
    /// The newest and the oldest line of each, and its id. The earliest to end comes first.
    summaries: Vec<(Moment, Moment, i64)>,
}

/// Brings `scope` within its capacity, and returns how many episodes went.
pub(super) fn fold(store: &Store, scope: &Scope, policy: &mut dyn Policy) -> Result<usize, Error> {
    let capacity = store.settings.capacity;
    // A fold scores every episode, so it frees extra room to make folds rare.
    let target = capacity - MAX_SLACK.min(capacity / 10);
    let mut folded = 0;
    loop {
        let ns = namespaces::find(&**store.database.connect()?, scope)?;
        let Some(ns) = ns.filter(|ns| ns.stored > capacity) else { return Ok(folded) };
        let excess = ns.stored - target;
        let before = folded;
        if ns.stored > ns.live {
            // Superseded episodes are not summarised, because that would bring stale facts back.
            folded += (store.database).write(Lock::Namespace(scope), |transaction| {
                episodes::delete_superseded(transaction, ns.id, excess)
            })?;
        }
        let excess = excess.saturating_sub(folded - before);
        if excess > 0 {
            let census = census(store, &ns, policy)?;
            let surplus = census.summaries.len().saturating_sub(capacity / 2).min(excess);
            if surplus > 0 {
                let horizon = census.summaries[surplus - 1].0;
                folded += store.database.write(Lock::Namespace(scope), |transaction| {
                    expire(transaction, ns.id, &census, horizon)
                })?;
            } else {
                // Fold extra episodes, because each summary itself counts against the capacity.
                let chosen =
                    census.originals.iter().take(excess + excess.div_ceil(CLUSTER_SIZE - 1));
                let ids: Vec<i64> = chosen.map(|&(_, (_, id))| id).collect();
                for batch in ids.chunks(BATCH) {
                    folded += replace(store, scope, batch, target)?;
                }
            }
        }
        if folded == before {
            return Ok(folded);
        }
    }
}

fn census(store: &Store, ns: &NamespaceRow, policy: &mut dyn Policy) -> Result<Census, Error> {
    let mut census = Census::default();
    episodes::each(&**store.database.connect()?, ns.id, |episode| {
        if episode.kind == Kind::Summary {
            let (moments, own) =
                (episode.lines.iter().map(|line| (line.time, line.id)), (episode.time, episode.id));
            census.summaries.push((
                moments.clone().max().unwrap_or(own),
                moments.min().unwrap_or(own),
                episode.id,
            ));
        } else {
            census
                .originals
                .push((finite("worth", policy.worth(&episode))?, (episode.time, episode.id)));
        }
        Ok(())
    })?;
    // The sort is stable, so the older of two equal episodes goes first.
    census.originals.sort_by(|a, b| a.0.total_cmp(&b.0));
    census.summaries.sort_unstable();
    Ok(census)
}

/// Deletes all that was said up to `horizon`, and returns how many episodes that made. It spares an
/// episode that was given more importance than any of the folded lines that go.
fn expire(
    transaction: &dyn Connection,
    ns: i64,
    census: &Census,
    horizon: Moment,
) -> Result<usize, Error> {
    let (mut count, mut importance) = (0, f32::MIN);
    for &(_, _, id) in census.summaries.iter().filter(|(_, oldest, _)| *oldest <= horizon) {
        let Some(mut summary) = episodes::get(transaction, ns, id)? else { continue };
        importance = importance.max(summary.importance);
        summary.lines.retain(|line| (line.time, line.id) > horizon);
        if summary.lines.is_empty() {
            episodes::delete(transaction, id)?;
            count += 1;
        } else {
            summary.outcome = listed(&summary.lines);
            episodes::rewrite(transaction, ns, &summary)?;
        }
    }
    for &(_, (_, id)) in census.originals.iter().filter(|(_, moment)| *moment <= horizon) {
        let Some(episode) =
            episodes::get(transaction, ns, id)?.filter(|episode| episode.importance <= importance)
        else {
            continue;
        };
        turns::bequeath(transaction, &episode, &turns::origins(transaction, &episode)?)?;
        episodes::delete(transaction, id)?;
        count += 1;
    }
    Ok(count)
}

/// Replaces these episodes with summaries, unless another fold has made the room meanwhile.
fn replace(store: &Store, scope: &Scope, ids: &[i64], target: usize) -> Result<usize, Error> {
    store.database.write(Lock::Namespace(scope), |transaction| {
        let ns = namespaces::find(transaction, scope)?;
        let Some(ns) = ns.filter(|ns| ns.stored > target) else { return Ok(0) };
        let remove = |episode: &Episode, heirs: &[i64]| {
            turns::bequeath(transaction, episode, heirs)?;
            episodes::delete(transaction, episode.id)
        };
        let mut members = Vec::new();
        for &id in ids {
            members.extend(episodes::live(transaction, ns.id, id)?);
        }
        let mut folded = 0;
        // A reply is deleted instead. In a summary, it could not be forgotten with what it repeats.
        for (reply, _) in members.extract_if(.., |(episode, _)| episode.is_assistants()) {
            remove(&reply, &turns::origins(transaction, &reply)?)?;
            folded += 1;
        }
        for cluster in clusters(members).into_iter().filter(|cluster| cluster.len() > 1) {
            let (summary, vector) = summarise(&cluster);
            let id = episodes::insert(transaction, ns.id, &summary, None, &vector)?;
            cluster.iter().try_for_each(|(member, _)| remove(member, &[id]))?;
            folded += cluster.len();
        }
        Ok(folded)
    })
}
