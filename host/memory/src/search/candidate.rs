//! An episode measured against a cue, by meaning and by BM25.

use super::Presence;
use super::cue::Cue;
use crate::embed::dot;
use crate::terms::Terms;
use crate::text::{asks, head, sentences};
use crate::{Episode, Hit, Line, Signals};

/// BM25's constants. Passages are short and of like length, so their mean length is fixed too.
const K1: f32 = 1.2;
const B: f32 = 0.4;
const MEAN_TERMS: f32 = 25.0;
/// The similarity of two texts that have nothing in common.
const BACKGROUND: f32 = 0.15;
/// Three Cyrillic letters, or two Chinese. A shorter term alone is shared by chance.
const WORD_BYTES: usize = 6;
/// An imported episode may be huge, and is measured by this much of its start.
const MEASURED_BYTES: usize = 16 << 10;

/// The cue's terms, each with its inverse document frequency in one source.
pub(crate) struct Rarities(pub Vec<(String, f32)>);

impl Rarities {
    pub fn idf(holders: f32, passages: usize) -> f32 {
        ((passages as f32 - holders + 0.5).max(0.5) / (holders + 0.5)).ln_1p()
    }

    /// BM25 and the plain overlap, each as a share of the sum of all the rarities.
    fn measure(&self, terms: &Terms) -> (f32, f32) {
        let saturation = K1 * (1.0 - B + B * terms.length() as f32 / MEAN_TERMS);
        let (mut bm25, mut held, mut all) = (0.0, 0.0, f32::MIN_POSITIVE);
        for (term, rarity) in &self.0 {
            let count = terms.counts.get(term).map_or(0.0, |&count| count as f32);
            bm25 += rarity * count * (K1 + 1.0) / (count + saturation);
            held += rarity * count.min(1.0);
            all += rarity;
        }
        (bm25 / all, held / all)
    }
}

pub(crate) struct Candidate {
    pub hit: Hit,
    pub vector: Vec<f32>,
    pub terms: Terms,
    pub bm25: f32,
    pub presence: Presence,
    /// Whether it is one line of a summary.
    pub is_line: bool,
    /// Whether the passage before it in its conversation is a candidate too.
    pub follows_last: bool,
    /// Whether all of its sentences are questions.
    pub only_asks: bool,
    /// For a reply: the episodes that it drew on.
    pub sources: Vec<i64>,
    /// The question that it answers, and that one's similarity to the cue.
    pub question: Option<(String, f32)>,
    /// Its rank within one search. Only differences mean anything.
    pub score: f32,
}

impl Candidate {
    pub fn new(cue: &Cue, rarities: &Rarities, episode: Episode, vector: Vec<f32>) -> Self {
        let text = episode.text();
        let text = head(&text, MEASURED_BYTES);
        let terms = Terms::of(text);
        let (bm25, overlap) = rarities.measure(&terms);
        let signals = Signals {
            overlap,
            speaker: cue.speakers.iter().any(|speaker| speaker.said(&episode)),
            period: cue.period.as_ref().is_some_and(|period| period.times.contains(&episode.time)),
            ..Signals::default()
        };
        let similarity = dot(&cue.vector, &vector).clamp(-1.0, 1.0);
        Self {
            hit: Hit { order: (episode.time, episode.id, 0), episode, similarity, signals },
            only_asks: sentences(text).all(asks),
            vector,
            terms,
            bm25,
            presence: Presence::Absent,
            is_line: false,
            follows_last: false,
            sources: Vec::new(),
            question: None,
            score: 0.0,
        }
    }

    /// A candidate for each line of a summary, or else for the episode itself.
    pub fn each(
        cue: &Cue,
        rarities: &Rarities,
        mut episode: Episode,
        vector: Vec<f32>,
    ) -> Vec<Self> {
        if episode.lines.is_empty() {
            return vec![Self::new(cue, rarities, episode, vector)];
        }
        let (lines, _) = (std::mem::take(&mut episode.lines), std::mem::take(&mut episode.outcome));
        let candidate = |(index, Line { id, time, role, name, text }): (i64, Line)| {
            let line = Episode { time, role, name, outcome: text, ..episode.clone() };
            let mut found =
                Self { is_line: true, ..Self::new(cue, rarities, line, vector.clone()) };
            found.hit.order = (time, id, index);
            found
        };
        (1..).zip(lines).map(candidate).collect()
    }

    /// The similarity. If the embedder cannot read the cue, the terms stand in for it.
    pub fn nearness(&self, cue: &Cue) -> f32 {
        let shares_word =
            || cue.terms.iter().any(|term| term.len() >= WORD_BYTES && self.terms.holds(term));
        match cue.is_readable {
            true => self.hit.similarity,
            false if shares_word() || cue.terms.counts.len() == 1 => self.bm25.sqrt(),
            false => 0.0,
        }
    }

    /// How well its own text fits the cue: 0 if not at all, and about 1.5 at best.
    pub fn fit(&self, cue: &Cue) -> f32 {
        (self.nearness(cue) + self.bm25 - BACKGROUND).max(0.0)
    }

    /// Whether it tells something, and is not this model's own work.
    pub fn is_statement(&self) -> bool {
        !self.only_asks && !self.hit.episode.generated
    }

    /// Whether it holds no term that the cue lacks.
    pub fn adds_nothing(&self, cue: &Cue) -> bool {
        self.terms.iter().all(|term| cue.all_terms.holds(term))
    }

    /// Whether it says what `other` does about the cue, as another value of the same fact would.
    pub fn is_version_of(&self, other: &Self, cue: &Cue) -> bool {
        let (own, its) = (&self.hit, &other.hit);
        let is_alike = (own.episode.is_assistants(), own.signals.speaker, own.signals.period)
            == (its.episode.is_assistants(), its.signals.speaker, its.signals.period);
        let holds_as_much =
            cue.terms.iter().all(|term| self.terms.holds(term) || !other.terms.holds(term));
        is_alike && holds_as_much && self.is_statement() && !self.adds_nothing(cue)
    }

    /// Whether the cue asks what the assistant said, and it is the assistant's.
    pub fn is_asked_for(&self, cue: &Cue) -> bool {
        cue.asks_assistant && self.hit.episode.is_assistants()
    }

    pub fn shares_identifier(&self, cue: &Cue) -> bool {
        cue.terms.identifiers.iter().any(|identifier| self.terms.holds(identifier))
    }
}
