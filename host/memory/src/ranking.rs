//! Ranks a search's candidates, and has the policy choose among them.

use crate::embed::dot;
use crate::policy::finite;
use crate::terms::Terms;
use crate::{Cue, Episode, Error, Hit, Policy, Settings};

/// The most hits that a policy weighs for one cue.
const MAX_WEIGHED: usize = 2 * Settings::MAX_TOP_K;

/// An episode measured against a cue.
pub(crate) struct Candidate {
    hit: Hit,
    shares_identifier: bool,
}

impl Candidate {
    pub(crate) fn new(cue: &Cue, episode: Episode, vector: &[f32]) -> Self {
        let terms = Terms::of(&episode.text());
        let similarity = dot(&cue.vector, vector).clamp(-1.0, 1.0);
        let hit = Hit { episode, similarity, overlap: cue.terms.overlap(&terms), weight: 0.0 };
        Self { hit, shares_identifier: cue.terms.shares_identifier(&terms) }
    }

    pub(crate) fn episode(&self) -> &Episode {
        &self.hit.episode
    }
}

/// The `count` candidates that are nearest in meaning and in terms, best first.
pub(crate) fn nearest(candidates: Vec<Candidate>, count: usize) -> Vec<Hit> {
    let hits = candidates.into_iter().map(|candidate| candidate.hit).collect();
    best(hits, count, |hit| hit.similarity + hit.overlap)
}

/// Of the candidates that pass the threshold, the `top_k` that `policy` weighs highest.
pub(crate) fn pick(
    cue: &Cue,
    mut candidates: Vec<Candidate>,
    threshold: f32,
    top_k: usize,
    policy: &mut dyn Policy,
) -> Result<Vec<Hit>, Error> {
    candidates.retain(|found| found.hit.similarity >= threshold || found.shares_identifier);
    let mut hits = nearest(candidates, MAX_WEIGHED);
    for hit in &mut hits {
        hit.weight = finite("weigh", policy.weigh(&cue.text, hit))?;
    }
    hits.retain(|hit| hit.weight > 0.0);
    Ok(best(hits, top_k.min(Settings::MAX_TOP_K), |hit| hit.weight))
}

fn best(mut hits: Vec<Hit>, count: usize, score: impl Fn(&Hit) -> f32) -> Vec<Hit> {
    let recency = |hit: &Hit| (hit.episode.time, hit.episode.id);
    hits.sort_by(|a, b| score(b).total_cmp(&score(a)).then(recency(b).cmp(&recency(a))));
    hits.truncate(count);
    hits
}
