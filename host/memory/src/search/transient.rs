//! Memory that lasts for one request.

use std::collections::HashMap;
use std::sync::Arc;

use super::candidate::{Candidate, Rarities};
use super::cue::{Cue, Speaker};
use super::{Presence, Query, Source};
use crate::embed::unit_vectors;
use crate::terms::Terms;
use crate::text::sentences;
use crate::{Embed, Episode, Error};

/// The most passages that one search embeds. Those that share the rarest terms with the cue go
/// first, so that a huge prompt costs no more than this.
const BATCH: usize = 96;
/// The most of them that the model can still read.
const VISIBLE: usize = 8;

/// The passages of a conversation, some of which have left the model's context.
#[derive(Clone)]
pub struct InMemoryStore {
    embedder: Arc<dyn Embed>,
    passages: Vec<(Episode, Presence)>,
    /// By position, for the passages that some search has needed.
    vectors: HashMap<usize, Vec<f32>>,
}

impl InMemoryStore {
    /// An empty one.
    pub fn new(embedder: Arc<dyn Embed>) -> Self {
        Self { embedder, passages: Vec::new(), vectors: HashMap::new() }
    }

    /// Adds a passage that was said after all of those before, without embedding it yet.
    pub fn push(&mut self, passage: Episode) {
        self.passages.push((passage, Presence::Absent));
    }

    /// Sets where each passage stands, given its position and itself.
    pub fn update(&mut self, presence: impl Fn(usize, &Episode) -> Presence) {
        for (position, (passage, old)) in self.passages.iter_mut().enumerate() {
            *old = presence(position, passage);
        }
    }

    fn earlier(&self) -> impl Iterator<Item = (usize, &Episode)> {
        let earlier =
            self.passages.iter().enumerate().filter(|(_, passage)| passage.1 != Presence::InTurn);
        earlier.map(|(position, passage)| (position, &passage.0))
    }
}

impl Source for InMemoryStore {
    fn repeats(&self, sentence: &str) -> Result<usize, Error> {
        // Whatever is sent with every turn is in the latest passages too.
        let latest =
            self.passages.iter().rev().filter(|passage| passage.1 != Presence::InTurn).take(256);
        let holds =
            |text: &str| text.contains(sentence) && sentences(text).any(|own| own == sentence);
        Ok(latest.filter(|(passage, _)| holds(&passage.outcome)).count())
    }

    fn speaker(&self, name: &str) -> Result<Option<Speaker>, Error> {
        let speaker = Speaker { name: name.into(), role: None };
        Ok(self.earlier().any(|(_, passage)| speaker.said(passage)).then_some(speaker))
    }

    fn candidates(&mut self, cue: &Cue, query: &Query<'_>) -> Result<Vec<Candidate>, Error> {
        let lookups = cue.lookups();
        let held = |passage: &Episode| -> Vec<usize> {
            let terms = Terms::of(&passage.text());
            (0..lookups.len()).filter(|&term| terms.holds(lookups[term])).collect()
        };
        let held: Vec<(usize, Vec<usize>)> =
            self.earlier().map(|(at, passage)| (at, held(passage))).collect();
        let rarity = |(index, term): (usize, &&str)| {
            let holders = held.iter().filter(|(_, terms)| terms.contains(&index)).count();
            (term.to_string(), Rarities::idf(holders as f32, held.len()))
        };
        let rarities = Rarities(lookups.iter().enumerate().map(rarity).collect());
        let mut ranked: Vec<(f32, usize)> = held
            .iter()
            .map(|(at, terms)| (terms.iter().map(|&term| rarities.0[term].1).sum(), *at))
            .collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));

        let waiting =
            ranked.into_iter().map(|(_, at)| at).filter(|at| !self.vectors.contains_key(at));
        let (lost, visible): (Vec<usize>, Vec<usize>) =
            waiting.partition(|&at| self.passages[at].1 == Presence::Absent);
        let batch: Vec<usize> =
            lost.into_iter().take(BATCH).chain(visible.into_iter().take(VISIBLE)).collect();
        let texts: Vec<String> = batch.iter().map(|&at| self.passages[at].0.text()).collect();
        self.vectors.extend(batch.into_iter().zip(unit_vectors(&*self.embedder, &texts)?));

        let candidate = |(&at, vector): (&usize, &Vec<f32>)| {
            let (passage, presence) = &self.passages[at];
            let episode = Episode { id: 0, time: query.now, ..passage.clone() };
            let mut found = Candidate {
                presence: *presence,
                ..Candidate::new(cue, &rarities, episode, vector.clone())
            };
            // Its real time is unknown, but it is later than whatever is stored.
            (found.hit.order, found.hit.signals.period) = ((i64::MAX, i64::MAX, at as i64), false);
            found
        };
        Ok(self.vectors.iter().map(candidate).collect())
    }
}
