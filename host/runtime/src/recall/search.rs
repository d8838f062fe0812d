//! Recall for one sequence, from the store and from what that sequence has evicted.

use std::collections::HashSet;
use std::sync::Arc;

use ws_core::Token;
use ws_core::policy::Recalled;
use ws_memory::{Draft, Episode, Hit, Key, Policy};

use super::evicted::Evicted;
use super::layout::Layout;
use super::policy::Sparing;
use super::session::Shared;
use super::{Error, Recollection, Source, lock, passages, text, wording};

/// A guest's cue may be of any length, and the embedder reads no more than this.
const MAX_CUE_BYTES: usize = 2048;

/// Something to recall.
pub struct Found {
    pub report: Recollection,
    pub snapshot: Vec<f32>,
    weight: f32,
    /// Stored episodes by age, and then evicted passages as they were said.
    order: (bool, i64),
}

/// Puts picks in the order to read them, in which the latest word on a matter comes last.
pub fn sort_for_reading(picks: &mut [Found]) {
    picks.sort_by_key(|found| found.order);
}

pub struct Searcher {
    session: Arc<Shared>,
    passages: Arc<[Draft]>,
    layout: Layout,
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
        layout: Layout,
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
        for Found { report, snapshot, .. } in picks {
            let text = wording::as_recalled(&self.session.tokenizer, &report.text)?;
            recalled.push(Recalled { features: snapshot, ..text });
            self.given.insert(report.text.clone());
            self.session.report(report);
        }
        Ok(recalled)
    }

    /// The best for a cue, best first, of what the model does not have before it.
    pub fn find(&mut self, cue: &str) -> Result<Vec<Found>, Error> {
        let session = self.session.clone();
        let mut curator = lock(&session.curator);
        let found = self.search(text::head(cue.trim(), MAX_CUE_BYTES), &mut *curator);
        found.map_err(|error| curator.blame(error))
    }

    fn search(&mut self, text: &str, policy: &mut dyn Policy) -> Result<Vec<Found>, Error> {
        let Self { session, passages: said, layout, evicted, given, .. } = self;
        let (stocked, top_k) = (session.stocked()?, session.options.top_k);
        if text.is_empty() || top_k == 0 || (stocked.is_none() && evicted.is_empty()) {
            return Ok(Vec::new());
        }
        let is_known = |episode: &Episode| {
            let mut visible = said.iter().enumerate().filter(|(at, _)| !layout.is_lost(*at));
            given.contains(&wording::text_of(episode))
                || visible.any(|(_, passage)| passages::tells(passage, episode))
        };
        let mut policy = Sparing { policy, is_known: &is_known };
        let cue = session.memories.cue(text)?;

        let mut picks = Vec::new();
        if let Some((store, scope)) = stocked {
            let hits = store.search(scope, &cue, top_k, &mut policy)?;
            picks.extend(hits.into_iter().map(|hit| Found::new(hit, None)));
        }
        if !evicted.is_empty() {
            let window =
                (0..said.len()).rfind(|&at| layout.is_lost(at)).map_or(said.len(), |last| last + 1);
            let later: Vec<&Draft> =
                said[window..].iter().filter(|passage| passage.key.is_some()).collect();
            for hit in evicted.search(text, &cue, &later, top_k, &mut policy)? {
                let place = evicted.place(&hit);
                picks.push(Found::new(hit, Some(place)));
            }
        }
        picks.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        let mut texts = HashSet::new();
        picks.retain(|found| texts.insert(found.report.text.clone()));
        picks.truncate(top_k);
        Ok(picks)
    }

    /// The prompt's part is taken from the conversation's own passages, which have no template
    /// about them and keep a result with its call. The reply's part is decoded.
    fn evict(&mut self, tokens: &[Token]) -> Result<(), Error> {
        let Self { session, passages: said, layout, evicted, handled, .. } = self;
        let generated =
            if tokens.is_empty() { &[] } else { layout.evict(tokens, said, &session.tokenizer) };
        let written = passages::between_markers(&session.tokenizer, generated);
        let is_news =
            |&at: &usize| layout.is_lost(at) && !std::mem::replace(&mut handled[at], true);
        let lost: Vec<&Draft> = (0..said.len()).filter(is_news).map(|at| &said[at]).collect();

        // The store answers for what it has judged, which it may have superseded or forgotten.
        let mut judged = HashSet::new();
        if !lost.is_empty()
            && let Some((store, scope)) = session.stocked()?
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

impl Found {
    /// `place` is an evicted passage's, and none for a stored episode.
    fn new(Hit { episode, similarity, weight, .. }: Hit, place: Option<usize>) -> Self {
        let (id, source, order) = match place {
            None => (Some(episode.id), Source::Store, (false, episode.id)),
            Some(place) => (None, Source::Evicted, (true, place as i64)),
        };
        let report = Recollection { id, text: wording::text_of(&episode), similarity, source };
        Self { report, snapshot: episode.snapshot, weight, order }
    }
}
