//! One sequence's evicted passages, embedded only as recalls need them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem;

use ws_memory::{Cue, Draft, Episode, Hit, InMemoryStore, Policy};

use super::policy::BySimilarity;
use super::{Error, Memories};

/// The most passages that one recall embeds.
const BATCH: usize = 96;
/// How many further hits, and passages still in the window, are checked for superseding a hit.
const SUPERSEDE_CANDIDATES: usize = 3;
/// How many of a hit's nearest passages the policy may mark as superseded by it.
const NEAREST: usize = 8;

pub struct Evicted {
    memories: Memories,
    index: InMemoryStore,
    /// Passages that are not in the index, each with its rank in the order of eviction.
    waiting: Vec<(usize, Draft)>,
    /// The ranks of the indexed passages, by id from 1.
    ranks: Vec<usize>,
}

impl Evicted {
    pub fn new(memories: Memories) -> Self {
        Self { index: memories.transient(), memories, waiting: Vec::new(), ranks: Vec::new() }
    }

    /// Takes a passage that was said after all of those before.
    pub fn add(&mut self, passage: Draft) {
        self.waiting.push((self.waiting.len() + self.ranks.len(), passage));
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.index.is_empty()
    }

    /// Where a hit of [`Evicted::search`] came in the order of eviction.
    pub fn rank(&self, hit: &Hit) -> usize {
        self.ranks[hit.episode.id as usize - 1]
    }

    /// Searches as the store does. `text` is the cue's text, and `later` holds the passages that
    /// are still in the window, which may have made an evicted one stale.
    pub fn search(
        &mut self,
        text: &str,
        cue: &Cue,
        later: &[&Draft],
        top_k: usize,
        policy: &mut dyn Policy,
    ) -> Result<Vec<Hit>, Error> {
        self.index_batch(text);
        let mut hits = self.index.search(cue, top_k + SUPERSEDE_CANDIDATES, policy)?;
        let Some(oldest) = hits.iter().map(|hit| self.rank(hit)).min() else { return Ok(hits) };
        let mut stale = HashSet::new();
        for hit in &hits {
            let rank = self.rank(hit);
            if rank > oldest {
                stale.extend(self.superseded(&hit.episode, rank, policy)?);
            }
        }
        for at in most_related(text, later, SUPERSEDE_CANDIDATES) {
            stale.extend(self.superseded(&Episode::from(later[at].clone()), usize::MAX, policy)?);
        }
        hits.retain(|hit| !stale.contains(&hit.episode.id));
        hits.truncate(top_k);
        Ok(hits)
    }

    /// The ids of the passages before `rank` that `newer` would have replaced in the store.
    fn superseded(
        &mut self,
        newer: &Episode,
        rank: usize,
        policy: &mut dyn Policy,
    ) -> Result<Vec<i64>, Error> {
        let cue = self.memories.cue(&newer.text())?;
        let mut earlier = self.index.search(&cue, NEAREST, &mut BySimilarity)?;
        earlier.retain(|other| self.rank(other) < rank);
        let admission = policy.admit(newer, &earlier).map_err(ws_memory::Error::Policy)?;
        let replaced = admission.into_iter().flat_map(|admission| admission.supersedes);
        Ok(replaced.filter_map(|at| Some(earlier.get(at as usize)?.episode.id)).collect())
    }

    /// Moves the waiting passages that are most related to `cue` into the index.
    fn index_batch(&mut self, cue: &str) {
        let passages: Vec<&Draft> = self.waiting.iter().map(|(_, passage)| passage).collect();
        let chosen: HashSet<usize> = most_related(cue, &passages, BATCH).into_iter().collect();
        for (at, (rank, passage)) in mem::take(&mut self.waiting).into_iter().enumerate() {
            if chosen.contains(&at) {
                self.index.add(passage);
                self.ranks.push(rank);
            } else {
                self.waiting.push((rank, passage));
            }
        }
    }
}

/// The indices of the `count` passages that share the rarest words with `cue`; of equals, the
/// later.
fn most_related(cue: &str, passages: &[&Draft], count: usize) -> Vec<usize> {
    let scores = relatedness(cue, passages);
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(b.cmp(&a)));
    order.truncate(count);
    order
}

/// For each passage, the inverse document frequencies of the cue's words that it holds, summed.
fn relatedness(cue: &str, passages: &[&Draft]) -> Vec<f64> {
    let wanted: HashSet<String> = words(cue).collect();
    let shared = |passage: &&Draft| -> BTreeSet<&String> {
        let parts = [&passage.goal, &passage.decision, &passage.outcome];
        parts
            .into_iter()
            .flat_map(|part| words(part))
            .filter_map(|word| wanted.get(&word))
            .collect()
    };
    let shared: Vec<BTreeSet<&String>> = passages.iter().map(shared).collect();
    let mut holders: HashMap<&String, usize> = HashMap::new();
    for &word in shared.iter().flatten() {
        *holders.entry(word).or_default() += 1;
    }
    let rarity = |word: &&String| (passages.len() as f64 / holders[word] as f64).ln();
    shared.iter().map(|words| words.iter().map(rarity).sum()).collect()
}

fn words(text: &str) -> impl Iterator<Item = String> {
    let words = text.split(|character: char| !character.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_lowercase)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recall::passages::{USER, said_by};

    #[test]
    fn a_rare_shared_word_counts_for_more_than_several_common_ones() {
        let common = said_by(USER, "What is the time?");
        let rare = said_by(USER, "Locker B7 opens with 4821.");
        let passages = [&common, &rare, &common, &common];
        assert_eq!(most_related("What is the code of b7?", &passages, 2), [1, 3]);
    }
}
