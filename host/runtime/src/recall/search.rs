//! Recall for one sequence, from the store and from what that sequence has evicted.

use std::collections::HashSet;
use std::sync::Arc;

use ws_core::Token;
use ws_core::policy::Recalled;
use ws_memory::{Episode, Hit, InMemoryStore, Presence, Query, text};

use super::layout::EvictionMap;
use super::session::Shared;
use super::transcript::Transcript;
use super::{Error, RecallReport, passages, wording};

/// A guest's cue may be of any length, and the embedder reads no more than this.
const MAX_CUE_BYTES: usize = 2048;

#[derive(Clone)]
pub struct Searcher {
    session: Arc<Shared>,
    transcript: Arc<Transcript>,
    layout: EvictionMap,
    /// The conversation, once some of it is lost, and then what the reply has lost.
    own: Option<InMemoryStore>,
    /// The statements that this sequence has been given.
    given: HashSet<String>,
    /// The most tokens that one recall may take.
    budget: usize,
}

impl Searcher {
    /// For a sequence whose prompt has this layout, and holds the statements in `given`.
    pub fn new(
        session: Arc<Shared>,
        transcript: Arc<Transcript>,
        layout: EvictionMap,
        given: HashSet<String>,
        budget: usize,
    ) -> Self {
        Self { session, transcript, layout, own: None, given, budget }
    }

    /// Takes the tokens that were evicted since the last call, and answers a cue.
    pub fn recall(&mut self, evicted: &[Token], cue: &str) -> Result<Recalled, Error> {
        self.evict(evicted);
        let (reports, hits): (Vec<_>, Vec<_>) = self.read(cue)?.into_iter().unzip();
        let text = wording::as_recalled(&self.session.tokenizer, &reports, self.budget)?;
        Ok(Recalled {
            features: hits.into_iter().map(|hit| hit.episode.snapshot).collect(),
            ..text
        })
    }

    /// What the model is to read for a cue, oldest first. An empty cue stands for the turn.
    pub fn read(&mut self, cue: &str) -> Result<Vec<(RecallReport, Hit)>, Error> {
        let hits = self.find(cue)?;
        let picks = wording::fit(&self.session.tokenizer, hits, self.budget)?;
        self.given.extend(picks.iter().map(|(_, hit)| hit.episode.statement()));
        self.session.report(picks.iter().map(|(report, _)| report));
        Ok(picks)
    }

    pub fn into_given(self) -> HashSet<String> {
        self.given
    }

    fn find(&mut self, cue: &str) -> Result<Vec<Hit>, Error> {
        let Self { session, transcript, layout, own, given, .. } = self;
        let in_prompt =
            |index: usize| match index < transcript.passages.len() && !layout.is_lost(index) {
                true if transcript.turn.contains(&index) => Presence::InTurn,
                true => Presence::InHistory,
                false => Presence::Absent,
            };
        let unless_given = |episode: &Episode, presence| match presence {
            Presence::Absent | Presence::InHistory if given.contains(&episode.statement()) => {
                Presence::Recalled
            }
            other => other,
        };
        let presence = |episode: &Episode| {
            let latest = transcript
                .copies(episode)
                .map(in_prompt)
                .filter(|&found| found != Presence::Absent)
                .last();
            unless_given(episode, latest.unwrap_or(Presence::Absent))
        };
        if let Some(own) = own {
            own.update(|index, passage| unless_given(passage, in_prompt(index)));
        }
        let (request, result) = match cue {
            "" => (transcript.request.as_str(), transcript.result.as_str()),
            cue => (text::head(cue, MAX_CUE_BYTES), ""),
        };
        let query = Query { result, presence: &presence, ..session.query(request) };
        session.search(&query, own.as_mut())
    }

    /// Makes what is lost searchable. The prompt's part is taken from the conversation's passages,
    /// which have no template markup and keep a result with its call. The reply's part is decoded.
    fn evict(&mut self, tokens: &[Token]) {
        let Self { session, transcript, layout, own, .. } = self;
        let said = &transcript.passages;
        let generated =
            if tokens.is_empty() { &[] } else { layout.evict(tokens, said, &session.tokenizer) };
        let written = passages::between_markers(&session.tokenizer, generated);
        if own.is_none()
            && written.is_empty()
            && !(0..said.len()).any(|index| layout.is_lost(index))
        {
            return;
        }
        let own = own.get_or_insert_with(|| {
            let mut own = session.memories.transient();
            said.iter().cloned().for_each(|passage| own.push(passage));
            own
        });
        let time = session.options.time;
        written
            .iter()
            .flat_map(|stretch| passages::generated(&stretch.text, time))
            .for_each(|passage| own.push(passage));
    }
}
