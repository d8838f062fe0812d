//! Adds turns and histories to the log.

use std::collections::HashSet;

use super::batch::Batch;
use super::fold::fold;
use super::{Store, WriteReport, leaks};
use crate::database::{Connection, Lock, episodes, keys, namespaces, postings, turns};
use crate::embed::unit_vectors;
use crate::search::cue::Cue;
use crate::text::sentences;
use crate::{Episode, Error, Policy, Scope};

/// The same words after a longer pause are said again rather than retried, and a message after one
/// starts a new conversation.
const PAUSE_SECONDS: u64 = 3600;

/// The tag of a reply whose client left before its end. A retry's reply replaces it.
pub const UNFINISHED: &str = "unfinished";

/// What one request adds to the log. Its episodes have their times.
#[derive(Default)]
pub struct Turn<'a> {
    /// What the user and the tools said.
    pub messages: Vec<Episode>,
    /// What the model answered.
    pub reply: Vec<Episode>,
    /// What a controller wanted remembered.
    pub notes: Vec<Episode>,
    /// The last text before the turn, by which its conversation is found.
    pub after: &'a str,
    /// The stored episodes that were recalled for the reply.
    pub recalled: Vec<i64>,
    /// What the user and the tools said earlier in the prompt, where the reply could draw on it too.
    pub history: Vec<&'a Episode>,
}

impl Turn<'_> {
    /// Whether the namespace's latest turn is an earlier try of this one.
    fn is_retry_of(&self, latest: &[Episode]) -> bool {
        let said: Vec<&Episode> =
            latest.iter().filter(|old| old.role.is_some() && !old.is_assistants()).collect();
        let is_same = |(old, new): (&&Episode, &Episode)| {
            old.repeats(new) && old.time.abs_diff(new.time) <= PAUSE_SECONDS
        };
        !said.is_empty()
            && said.len() == self.messages.len()
            && said.iter().zip(&self.messages).all(is_same)
    }
}

fn is_unfinished(reply: &Episode) -> bool {
    reply.tags.iter().any(|tag| tag == UNFINISHED)
}

/// Whether an earlier try of a turn lacks this episode, as when its client left before the reply's
/// end.
fn is_missing(episode: &Episode, earlier_try: &[Episode]) -> bool {
    match episode.role {
        None => !earlier_try.iter().any(|old| old.repeats(episode)),
        Some(_) => {
            episode.is_assistants()
                && earlier_try.iter().filter(|old| old.is_assistants()).all(is_unfinished)
        }
    }
}

impl Store {
    /// Proposes a request's turn, its reply and its notes. All or none take effect, durably on
    /// return. A retry adds only what its first try lacked.
    pub fn write_turn(
        &self,
        scope: &Scope,
        turn: &Turn<'_>,
        policy: &mut dyn Policy,
    ) -> Result<WriteReport, Error> {
        let connection = self.database.connect()?;
        let ns = namespaces::find(&**connection, scope)?.map(|ns| ns.id);
        let latest = ns.map_or(Ok(Vec::new()), |ns| turns::latest(&**connection, ns))?;
        let mut added = turn.reply.iter().chain(&turn.notes);
        if turn.is_retry_of(&latest) && !added.any(|episode| is_missing(episode, &latest)) {
            return Ok(WriteReport::default());
        }
        let reply = leaks::storable(&**connection, ns, &*self.embedder, turn)?;
        drop(connection);
        let proposed = || turn.messages.iter().chain(reply.iter().copied()).chain(&turn.notes);
        let history: HashSet<&str> =
            turn.history.iter().map(|passage| passage.outcome.as_str()).collect();
        self.write(scope, proposed(), policy, |batch, cues| {
            let (transaction, ns) = (batch.transaction, batch.ns.id);
            let latest = turns::latest(transaction, ns)?;
            let earlier_try = latest.first().filter(|_| turn.is_retry_of(&latest));
            (batch.turn, batch.thread) = match earlier_try {
                Some(first) => (first.turn, first.thread),
                None => (None, thread_ending(transaction, ns, turn.after)?),
            };
            let is_new = |episode: &Episode| earlier_try.is_none() || is_missing(episode, &latest);
            let mut has_reply = reply.iter().any(|episode| is_new(episode));
            // What was forgotten or replaced while the reply was written must not live on in it.
            for &id in &turn.recalled {
                has_reply &= episodes::live(transaction, ns, id)?.is_some();
            }
            for stub in latest
                .iter()
                .filter(|old| has_reply && earlier_try.is_some() && old.is_assistants())
            {
                keys::remove(transaction, ns, stub.id)?;
                episodes::delete(transaction, stub.id)?;
            }
            let thread = batch.thread;
            let is_in_context = |old: &Episode| {
                history.contains(old.outcome.as_str()) || (thread.is_some() && old.thread == thread)
            };
            for (episode, cue) in proposed().zip(cues) {
                if is_new(episode) && (has_reply || !episode.generated) {
                    batch.propose(episode, cue, &is_in_context)?;
                }
            }
            batch.add_sources(if has_reply { &turn.recalled } else { &[] })
        })
    }

    /// Proposes the passages of a conversation's messages, in order. All or none take effect.
    pub fn append(
        &self,
        scope: &Scope,
        passages: &[Episode],
        policy: &mut dyn Policy,
    ) -> Result<WriteReport, Error> {
        self.write(scope, passages.iter(), policy, |batch, cues| {
            let latest = turns::latest(batch.transaction, batch.ns.id)?;
            let first = batch.transaction.next_id()?;
            let mut previous = latest.iter().rfind(|episode| episode.role.is_some());
            (batch.turn, batch.thread) =
                previous.map_or((None, None), |last| (last.turn, last.thread));
            for (index, (passage, cue)) in passages.iter().zip(cues).enumerate() {
                // One speaker's messages in a row are more likely a list of facts than a talk.
                let answers = previous.is_some_and(|last| {
                    (last.role, &last.name) != (passage.role, &passage.name)
                        && last.time.abs_diff(passage.time) <= PAUSE_SECONDS
                });
                if !passage.continues && !answers {
                    batch.thread = None;
                }
                if !passage.continues
                    && (previous.is_some_and(Episode::is_assistants) || (index == 0 && !answers))
                {
                    batch.turn = None;
                }
                let thread = batch.thread;
                batch.propose(passage, cue, &|old| {
                    old.id >= first || (thread.is_some() && old.thread == thread)
                })?;
                previous = Some(passage);
            }
            Ok(())
        })
    }

    /// Embeds `episodes`, and runs `work` on their cues in one transaction.
    fn write<'a>(
        &self,
        scope: &Scope,
        episodes: impl Iterator<Item = &'a Episode>,
        policy: &mut dyn Policy,
        work: impl FnOnce(&mut Batch<'_>, Vec<Cue>) -> Result<(), Error>,
    ) -> Result<WriteReport, Error> {
        let texts: Vec<String> = episodes.map(Episode::text).collect();
        let vectors = unit_vectors(&*self.embedder, &texts)?;
        let Some(width) = vectors.first().map(Vec::len) else { return Ok(WriteReport::default()) };
        let embedder = self.embedder_info(width)?;
        let cue = |(text, vector): (String, _)| {
            Ok(Cue::embedded(self.embedder.reads(&text)?, text, vector))
        };
        let cues = texts.into_iter().zip(vectors).map(cue).collect::<Result<_, Error>>()?;

        // Loading or rebuilding can be slow, so it is done before other writers are shut out.
        self.database.refresh_index(scope, false)?;
        let mut report = self.database.write(Lock::Namespace(scope), |transaction| {
            let ns = namespaces::find_or_create(transaction, scope, &embedder)?;
            let mut batch = Batch::new(&*self.database, transaction, ns, &mut *policy);
            work(&mut batch, cues).map(|()| batch.report)
        })?;
        if !report.stored.is_empty() {
            let folded = fold(self, scope, policy);
            self.refresh_index(scope, false);
            report.folded = folded.map_err(|error| Error::Fold(Box::new(error)))?;
        }
        Ok(report)
    }
}

/// The conversation of the newest episode that holds the last sentence of `text`.
fn thread_ending(connection: &dyn Connection, ns: i64, text: &str) -> Result<Option<i64>, Error> {
    let Some(last) = sentences(text).next_back() else { return Ok(None) };
    let Some(id) = connection.holders(ns, &postings::of_sentence(last), 1)?.pop() else {
        return Ok(None);
    };
    Ok(episodes::get(connection, ns, id)?.and_then(|episode| episode.thread))
}
