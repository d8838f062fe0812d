//! One sequence's evicted passages, embedded only as recalls need them.

use std::collections::{HashMap, HashSet};
use std::mem;

use ws_memory::{Cue, Draft, Hit, Policy, Transient};

use super::{Error, Memories};

/// The most passages that one recall embeds.
const BATCH: usize = 96;
/// Hits beyond those wanted that are looked at, in case one is a later version of a better one.
const RIVALS: usize = 3;
/// The passages most like a hit that the policy may find outdated by it.
const NEAREST: usize = 8;

pub struct Evicted {
    memories: Memories,
    index: Transient,
    /// Passages that are not in the index, each with its place in the order of eviction.
    waiting: Vec<(usize, Draft)>,
    /// The places of those that are, by id from 1.
    places: Vec<usize>,
}

impl Evicted {
    pub fn new(memories: Memories) -> Self {
        Self { index: memories.transient(), memories, waiting: Vec::new(), places: Vec::new() }
    }

    /// Takes a passage that was said after all of those before.
    pub fn add(&mut self, passage: Draft) {
        self.waiting.push((self.waiting.len() + self.places.len(), passage));
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.index.is_empty()
    }

    /// Where a hit of [`Evicted::search`] came in the order of eviction.
    pub fn place(&self, hit: &Hit) -> usize {
        self.places[hit.episode.id as usize - 1]
    }

    /// As the store's search. `text` is the cue's.
    pub fn search(
        &mut self,
        text: &str,
        cue: &Cue,
        top_k: usize,
        policy: &mut dyn Policy,
    ) -> Result<Vec<Hit>, Error> {
        self.index_most_related(text);
        let mut hits = self.index.search(cue, top_k + RIVALS, policy)?;
        let oldest = hits.iter().map(|hit| self.place(hit)).min();
        let mut stale = HashSet::new();
        for hit in &hits {
            if Some(self.place(hit)) != oldest {
                stale.extend(self.superseded_by(hit, policy)?);
            }
        }
        hits.retain(|hit| !stale.contains(&hit.episode.id));
        hits.truncate(top_k);
        Ok(hits)
    }

    /// The ids of the earlier passages that `hit` would have replaced, had they all been stored.
    fn superseded_by(&mut self, hit: &Hit, policy: &mut dyn Policy) -> Result<Vec<i64>, Error> {
        let cue = self.memories.cue(&hit.episode.text())?;
        let mut earlier = self.index.search(&cue, NEAREST, policy)?;
        earlier.retain(|other| self.place(other) < self.place(hit));
        let admission = policy.admit(&hit.episode, &earlier).map_err(ws_memory::Error::Policy)?;
        let replaced = admission.into_iter().flat_map(|admission| admission.supersedes);
        Ok(replaced.filter_map(|at| Some(earlier.get(at as usize)?.episode.id)).collect())
    }

    /// Moves a batch into the index: those that share the rarest words with `cue`, then the latest.
    fn index_most_related(&mut self, cue: &str) {
        let passages: Vec<&Draft> = self.waiting.iter().map(|(_, passage)| passage).collect();
        let scores = relatedness(cue, &passages);
        let mut order: Vec<usize> = (0..scores.len()).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(b.cmp(&a)));
        let chosen: HashSet<usize> = order.into_iter().take(BATCH).collect();
        for (at, (place, passage)) in mem::take(&mut self.waiting).into_iter().enumerate() {
            if chosen.contains(&at) {
                self.index.add(passage);
                self.places.push(place);
            } else {
                self.waiting.push((place, passage));
            }
        }
    }
}

/// For each passage, the inverse document frequencies of the cue's words that it holds, summed.
fn relatedness(cue: &str, passages: &[&Draft]) -> Vec<f64> {
    let wanted: HashSet<String> = words(cue).collect();
    let shared = |passage: &&Draft| -> HashSet<&String> {
        let parts = [&passage.goal, &passage.decision, &passage.outcome];
        parts
            .into_iter()
            .flat_map(|part| words(part))
            .filter_map(|word| wanted.get(&word))
            .collect()
    };
    let shared: Vec<HashSet<&String>> = passages.iter().map(shared).collect();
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
        let scores = relatedness("What is the code of b7?", &[&common, &common, &common, &rare]);
        assert!(scores[3] > scores[0] && scores[0] > 0.0);
    }
}
