//! Memory that lasts for one request.

use std::sync::Arc;

use crate::embed::unit_vectors;
use crate::ranking::{self, Candidate};
use crate::{Cue, Draft, Embed, Episode, Error, Hit, Policy, Settings};

/// Episodes in RAM, such as the text that has left a request's KV cache. Every one is admitted.
pub struct InMemoryStore {
    embedder: Arc<dyn Embed>,
    threshold: f32,
    episodes: Vec<Episode>,
    /// The vectors of the first episodes. The rest are embedded by the next search.
    vectors: Vec<Vec<f32>>,
}

impl InMemoryStore {
    /// An empty one, with the threshold of `settings`.
    pub fn new(settings: &Settings, embedder: Arc<dyn Embed>) -> Self {
        Self { embedder, threshold: settings.threshold, episodes: Vec::new(), vectors: Vec::new() }
    }

    /// Adds an episode without embedding it yet. Returns its id, which counts from 1.
    pub fn add(&mut self, draft: Draft) -> i64 {
        let id = self.episodes.len() as i64 + 1;
        self.episodes.push(Episode { id, ..Episode::from(draft) });
        id
    }

    /// Whether a search is sure to find nothing.
    pub fn is_empty(&self) -> bool {
        self.episodes.is_empty()
    }

    /// As [`Store::search`](crate::Store::search); the weights of the two can be compared.
    pub fn search(
        &mut self,
        cue: &Cue,
        top_k: usize,
        policy: &mut dyn Policy,
    ) -> Result<Vec<Hit>, Error> {
        let waiting = self.episodes[self.vectors.len()..].iter();
        let texts: Vec<String> = waiting.map(Episode::text).collect();
        self.vectors.extend(unit_vectors(&*self.embedder, &texts)?);
        let candidates = (self.episodes.iter().zip(&self.vectors))
            .map(|(episode, vector)| Candidate::new(cue, episode.clone(), vector));
        ranking::pick(cue, candidates.collect(), self.threshold, top_k, policy)
    }
}
