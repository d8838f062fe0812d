//! From a query to the passages that the model reads.
//!
//! 1. [`cue`] works out what is asked: the words, the speaker and the period.
//! 2. Each source gives [`candidate`]s, by meaning, by terms and by time.
//! 3. [`scoring`] ranks them, and has the cross-encoder read the best.
//! 4. [`relevance`] says how far each is behind the best, and rules out echoes and [`rivals`].
//! 5. The policy weighs them, and the heaviest fill the budget.

pub(crate) mod candidate;
pub(crate) mod cue;
mod period;
mod relevance;
mod rivals;
mod scoring;
mod transient;

use std::ops::RangeInclusive;
use std::sync::Arc;

use self::candidate::Candidate;
use self::cue::{Cue, Speaker};
pub use self::transient::InMemoryStore;
use crate::embed::{dot, unit_vectors};
use crate::policy::finite;
use crate::{Embed, Episode, Error, Hit, Policy, Rerank, Scope, Settings, Store, time};

/// The most lines of summaries that one search embeds.
const MAX_LINES: usize = 8;

/// Whether the model can already read a passage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It cannot.
    Absent,
    /// It is earlier in the prompt. It is recalled only after an older passage, which would
    /// otherwise be the model's last word on the subject.
    InHistory,
    /// It was recalled earlier in this reply.
    Recalled,
    /// It is part of the turn that is being answered.
    InTurn,
}

/// What to search for.
#[derive(Clone)]
pub struct Query<'a> {
    /// What the user or a controller asks.
    pub request: &'a str,
    /// In an agent loop, the latest call and the start of its result.
    pub result: &'a str,
    /// The present, from which "last week" is counted.
    pub now: i64,
    /// Only what was said at these times is found.
    pub times: RangeInclusive<i64>,
    /// The most hits.
    pub top_k: usize,
    /// Where a stored episode stands in the model's context.
    pub presence: &'a dyn Fn(&Episode) -> Presence,
}

impl<'a> Query<'a> {
    /// A query that is made now, over all time and with nothing in the context.
    pub fn new(request: &'a str, top_k: usize) -> Self {
        let times = i64::MIN..=i64::MAX;
        Self {
            request,
            result: "",
            now: time::now(),
            times,
            top_k,
            presence: &|_| Presence::Absent,
        }
    }
}

/// What a search found.
#[derive(Debug, Default)]
pub struct Found {
    /// Best first. An [`InMemoryStore`]'s have no positive id.
    pub hits: Vec<Hit>,
    /// Why the hits were not reranked, if the reranker failed.
    pub degraded: Option<Error>,
}

/// Somewhere to search.
pub(crate) trait Source {
    /// How many passages hold this sentence. It may stop counting at some large number.
    fn repeats(&self, sentence: &str) -> Result<usize, Error>;
    /// Who speaks under this name.
    fn speaker(&self, name: &str) -> Result<Option<Speaker>, Error>;
    fn candidates(&mut self, cue: &Cue, query: &Query<'_>) -> Result<Vec<Candidate>, Error>;
}

/// The models and the settings that searches run with.
pub struct Retriever {
    settings: Settings,
    embedder: Arc<dyn Embed>,
    reranker: Option<Arc<dyn Rerank>>,
}

impl Retriever {
    /// `embedder` must be that of the stores which it will search.
    pub fn new(
        settings: Settings,
        embedder: Arc<dyn Embed>,
        reranker: Option<Arc<dyn Rerank>>,
    ) -> Self {
        Self { settings, embedder, reranker }
    }

    /// Searches a namespace and a request's own passages together. It counts no recall: see
    /// [`Store::count_recalls`].
    pub fn search(
        &self,
        query: &Query<'_>,
        stored: Option<(&Store, &Scope)>,
        transient: Option<&mut InMemoryStore>,
        policy: &mut dyn Policy,
    ) -> Result<Found, Error> {
        let mut namespace = stored.map_or(Ok(None), |(store, scope)| store.source(scope))?;
        let mut sources: Vec<&mut dyn Source> = Vec::new();
        sources.extend(namespace.as_mut().map(|source| source as &mut dyn Source));
        sources.extend(transient.map(|source| source as &mut dyn Source));
        let Some(cue) = Cue::new(query, &sources, &*self.embedder)? else {
            return Ok(Found::default());
        };
        let mut pool = Vec::new();
        for source in sources {
            pool.extend(source.candidates(&cue, query)?);
        }
        self.embed_lines(&cue, &mut pool)?;

        let mut shortlist = scoring::shortlist(&cue, pool, self.settings.threshold, query.top_k);
        let is_clear = scoring::is_clear(&cue, &shortlist);
        let reranker = self.reranker.as_deref().filter(|_| !is_clear && !shortlist.is_empty());
        let degraded =
            reranker.and_then(|model| scoring::rerank(model, &cue, &mut shortlist).err());
        relevance::assign(&cue, &mut shortlist, self.settings.threshold, is_clear);

        for Candidate { hit, .. } in &mut shortlist {
            hit.signals.weight = finite("weigh", policy.weigh(&cue.text, hit))?;
        }
        let mut hits = fill(shortlist, query.top_k, self.settings.max_bytes);
        if let Some(namespace) = namespace {
            hits.iter_mut().try_for_each(|hit| namespace.load_snapshot(&mut hit.episode))?;
        }
        Ok(Found { hits, degraded })
    }

    /// A summary has one vector for all of its lines. The likeliest lines get their own, and the
    /// others leave the pool.
    fn embed_lines(&self, cue: &Cue, pool: &mut Vec<Candidate>) -> Result<(), Error> {
        let mut lines: Vec<Candidate> =
            pool.extract_if(.., |candidate| candidate.is_line).collect();
        lines.sort_by(|a, b| b.fit(cue).total_cmp(&a.fit(cue)).then(b.hit.order.cmp(&a.hit.order)));
        lines.truncate(MAX_LINES);
        let texts: Vec<String> = lines.iter().map(|line| line.hit.episode.text()).collect();
        for (mut line, vector) in lines.into_iter().zip(unit_vectors(&*self.embedder, &texts)?) {
            (line.hit.similarity, line.vector) = (dot(&cue.vector, &vector), vector);
            pool.push(line);
        }
        Ok(())
    }
}

/// Takes the heaviest candidates that fit; of equals, the newer.
fn fill(mut candidates: Vec<Candidate>, top_k: usize, mut room: usize) -> Vec<Hit> {
    candidates
        .retain(|found| found.hit.signals.weight > 0.0 && found.presence != Presence::Recalled);
    let weight = |found: &Candidate| found.hit.signals.weight;
    candidates.sort_by(|a, b| weight(b).total_cmp(&weight(a)).then(b.hit.order.cmp(&a.hit.order)));
    let absent = candidates.iter().filter(|found| found.presence == Presence::Absent);
    let Some(oldest) = absent.map(|found| found.hit.order).min() else { return Vec::new() };

    let mut picks: Vec<Candidate> = Vec::new();
    for found in candidates.into_iter().filter(|found| found.hit.order >= oldest) {
        let bytes = found.hit.episode.statement().len();
        if picks.len() < top_k && (bytes <= room || picks.is_empty()) {
            room = room.saturating_sub(bytes);
            picks.push(found);
        }
    }
    let absent = picks.iter().filter(|found| found.presence == Presence::Absent);
    let oldest = absent.map(|found| found.hit.order).min();
    let hits = picks.into_iter().map(|found| found.hit);
    hits.filter(|hit| oldest.is_some_and(|oldest| hit.order >= oldest)).collect()
}
