//! Folding: makes room in a full namespace by replacing its least valuable episodes with summaries.

use super::Store;
use crate::database::{NamespaceRow, episodes, namespaces};
use crate::policy::finite;
use crate::summary::{CLUSTER_SIZE, clusters, summarise};
use crate::{Error, Kind, Policy, Scope};

/// The most room that a fold makes beyond what is needed.
const MAX_SLACK: usize = 1000;
/// Episodes that are clustered together, in one transaction.
const BATCH: usize = 256 * CLUSTER_SIZE;

/// Brings `scope` within its capacity, and returns how many episodes went.
pub(super) fn fold(store: &Store, scope: &Scope, policy: &mut dyn Policy) -> Result<usize, Error> {
    let capacity = store.settings.capacity;
    // A fold scores every episode, so it frees extra room to make folds rare.
    let target = capacity - MAX_SLACK.min(capacity / 10);
    let mut folded = 0;
    loop {
        let ns = namespaces::find(&*store.database.connect()?, scope)?;
        let Some(ns) = ns.filter(|ns| ns.stored > capacity) else { return Ok(folded) };
        let excess = ns.stored - target;
        let before = folded;
        if ns.stored > ns.live {
            // Superseded episodes are not summarised, because that would bring stale facts back.
            folded += (store.database)
                .write(|transaction| episodes::delete_superseded(transaction, ns.id, excess))?;
        }
        let excess = excess.saturating_sub(folded - before);
        if excess > 0 {
            let mut ids = by_worth(store, &ns, policy)?;
            // Fold extra episodes, because each summary itself counts against the capacity.
            ids.truncate(excess + excess.div_ceil(CLUSTER_SIZE - 1));
            for batch in ids.chunks(BATCH) {
                folded += replace(store, scope, batch, target)?;
            }
        }
        if folded == before {
            return Ok(folded);
        }
    }
}

/// What may be folded, least worth first. Summaries are spared until they fill half the namespace,
/// since they would otherwise be cut again by every fold.
fn by_worth(store: &Store, ns: &NamespaceRow, policy: &mut dyn Policy) -> Result<Vec<i64>, Error> {
    let (mut originals, mut summaries) = (Vec::new(), Vec::new());
    episodes::each(&*store.database.connect()?, ns.id, |episode| {
        let pool = if episode.kind == Kind::Summary { &mut summaries } else { &mut originals };
        pool.push((episode.id, finite("worth", policy.worth(&episode))?));
        Ok(())
    })?;
    let mut pool =
        if summaries.len() > store.settings.capacity / 2 { summaries } else { originals };
    // The sort is stable, so the older of two equal episodes goes first.
    pool.sort_by(|a, b| a.1.total_cmp(&b.1));
    Ok(pool.into_iter().map(|(id, _)| id).collect())
}

/// Replaces these episodes with summaries, unless another fold has made the room meanwhile.
fn replace(store: &Store, scope: &Scope, ids: &[i64], target: usize) -> Result<usize, Error> {
    store.database.write(|transaction| {
        let ns = namespaces::find(transaction, scope)?;
        let Some(ns) = ns.filter(|ns| ns.stored > target) else { return Ok(0) };
        let mut members = Vec::new();
        for &id in ids {
            members.extend(episodes::live(transaction, ns.id, id)?);
        }
        let mut folded = 0;
        for cluster in clusters(members).into_iter().filter(|cluster| cluster.len() > 1) {
            let (summary, vector) = summarise(&cluster);
            episodes::insert(transaction, ns.id, &summary, None, &vector)?;
            for (member, _) in &cluster {
                episodes::delete(transaction, member.id)?;
            }
            folded += cluster.len();
        }
        Ok(folded)
    })
}
