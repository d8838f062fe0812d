//! Recall for one sequence, from the store and from what that sequence has evicted.

use std::collections::HashSet;
use std::sync::Arc;

use ws_core::policy::Recalled;
use ws_core::{Token, lock};
use ws_memory::{Draft, Episode, Hit, Key, Policy};

use super::evicted::Evicted;
use super::layout::EvictionMap;
use super::policy::SkipKnown;
use super::session::Shared;
use super::{Error, RecallReport, Source, passages, text, wording};

/// A guest's cue may be of any length, and the embedder reads no more than this.
const MAX_CUE_BYTES: usize = 2048;

/// Something to recall.
pub struct Match {
    pub report: RecallReport,
    pub snapshot: Vec<f32>,
    weight: f32,
    /// Stored episodes by age, and then evicted passages as they were said.
    order: (bool, i64),
}

/// Sorts picks from oldest to newest, so that the model reads the latest statement last.
pub fn sort_for_reading(picks: &mut [Match]) {
    picks.sort_by_key(|found| found.order);
}

pub struct Searcher {
    session: Arc<Shared>,
    passages: Arc<[Draft]>,
    layout: EvictionMap,
    evicted: Evicted,
    /// For each passage, whether its loss has been handled.
    handled: Vec<bool>,
    /// The texts that this sequence has been given.
    given: HashSet<String>,
}

impl Searcher {
    /// For a sequence whose prompt has this layout of `passages`, and holds the texts in `given`.
    pub fn new(
        session: Arc<Shared>,
        passages: Arc<[Draft]>,
        layout: EvictionMap,
        given: HashSet<String>,
    ) -> Self {
        let evicted = Evicted::new(session.memories.clone());
        Self { handled: vec![false; passages.len()], session, passages, layout, evicted, given }
    }

    /// Takes the tokens that were evicted since the last call, and answers a cue.
    pub fn recall(&mut self, evicted: &[Token], cue: &str) -> Result<Vec<Recalled>, Error> {
        self.evict(evicted)?;
        let mut picks = self.find(cue)?;
        sort_for_reading(&mut picks);
        let mut recalled = Vec::new();
        for Match { report, snapshot, .. } in picks {
            let text = wording::as_recalled(&self.session.tokenizer, &report.text)?;
            recalled.push(Recalled { features: snapshot, ..text });
            self.given.insert(report.text.clone());
            self.session.report(report);
        }
        Ok(recalled)
    }

    /// The best matches for a cue that are not already in the model's context, best first.
    pub fn find(&mut self, cue: &str) -> Result<Vec<Match>, Error> {
        let session = self.session.clone();
        let mut policy = lock(&session.policy);
        let found = self.search(text::head(cue.trim(), MAX_CUE_BYTES), &mut *policy);
        found.map_err(|error| policy.blame(error))
    }

    fn search(&mut self, text: &str, policy: &mut dyn Policy) -> Result<Vec<Match>, Error> {
        let Self { session, passages: said, layout, evicted, given, .. } = self;
        let (nonempty_store, top_k) = (session.nonempty_store()?, session.options.top_k);
        if text.is_empty() || top_k == 0 || (nonempty_store.is_none() && evicted.is_empty()) {
            return Ok(Vec::new());
        }
        let is_known = |episode: &Episode| {
            let mut visible = said.iter().enumerate().filter(|(at, _)| !layout.is_lost(*at));
            given.contains(&wording::text_of(episode))
                || visible.any(|(_, passage)| passages::covers(passage, episode))
        };
        let mut policy = SkipKnown { policy, is_known: &is_known };
        let cue = session.memories.cue(text)?;

        let mut picks = Vec::new();
        if let Some((store, scope)) = nonempty_store {
            let hits = store.search(scope, &cue, top_k, &mut policy)?;
            picks.extend(hits.into_iter().map(|hit| Match::new(hit, None)));
        }
        if !evicted.is_empty() {
            let window =
                (0..said.len()).rfind(|&at| layout.is_lost(at)).map_or(said.len(), |last| last + 1);
            let later: Vec<&Draft> =
                said[window..].iter().filter(|passage| passage.key.is_some()).collect();
            for hit in evicted.search(text, &cue, &later, top_k, &mut policy)? {
                let rank = evicted.rank(&hit);
                picks.push(Match::new(hit, Some(rank)));
            }
        }
        picks.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        let mut texts = HashSet::new();
        picks.retain(|found| texts.insert(found.report.text.clone()));
        picks.truncate(top_k);
        Ok(picks)
    }

    /// Makes evicted tokens searchable. The prompt's part is taken from the conversation's
    /// passages, which have no template markup and keep a result with its call. The reply's part is
    /// decoded.
    fn evict(&mut self, tokens: &[Token]) -> Result<(), Error> {
        let Self { session, passages: said, layout, evicted, handled, .. } = self;
        let generated =
            if tokens.is_empty() { &[] } else { layout.evict(tokens, said, &session.tokenizer) };
        let written = passages::between_markers(&session.tokenizer, generated);
        let newly_lost =
            |&at: &usize| layout.is_lost(at) && !std::mem::replace(&mut handled[at], true);
        let lost: Vec<&Draft> = (0..said.len()).filter(newly_lost).map(|at| &said[at]).collect();

        // Skip passages that the store has seen, since it may have superseded or forgotten them.
        let mut judged = HashSet::new();
        if !lost.is_empty()
            && let Some((store, scope)) = session.nonempty_store()?
        {
            let keys: Vec<Key> = lost.iter().filter_map(|passage| passage.key).collect();
            let seen = store.seen(scope, &keys)?;
            judged.extend(keys.into_iter().zip(seen).filter_map(|(key, seen)| seen.then_some(key)));
        }
        for passage in
            lost.into_iter().filter(|passage| passage.key.is_none_or(|key| !judged.contains(&key)))
        {
            evicted.add(passage.clone());
        }
        for chunk in written.iter().flat_map(|stretch| text::chunks(stretch)) {
            evicted.add(passages::said_by(passages::ASSISTANT, chunk));
        }
        Ok(())
    }
}

impl Match {
    /// `rank` is an evicted passage's rank, and none for a stored episode.
    fn new(Hit { episode, similarity, weight, .. }: Hit, rank: Option<usize>) -> Self {
        let (id, source, order) = match rank {
            None => (Some(episode.id), Source::Store, (false, episode.id)),
            Some(rank) => (None, Source::Evicted, (true, rank as i64)),
        };
        let report = RecallReport { id, text: wording::text_of(&episode), similarity, source };
        Self { report, snapshot: episode.snapshot, weight, order }
    }
}
