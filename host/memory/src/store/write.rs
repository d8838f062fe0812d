//! Adds turns and histories to the log.

use rusqlite::Connection;

use super::batch::Batch;
use super::fold::fold;
use super::{Store, WriteReport};
use crate::database::{episodes, namespaces, postings, turns};
use crate::embed::unit_vectors;
use crate::index::IndexSlot;
use crate::search::cue::Cue;
use crate::text::sentences;
use crate::{Episode, Error, Policy, Scope};

/// The same words after a longer pause are said again rather than retried, and a message after one
/// starts a new conversation.
const PAUSE_SECONDS: u64 = 3600;

/// What one request adds to the log. Its episodes have their times.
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
    /// Whether a stored episode was in the prompt, where the reply could draw on it too.
    pub is_in_prompt: &'a dyn Fn(&Episode) -> bool,
}

impl Default for Turn<'_> {
    fn default() -> Self {
        let (messages, reply, notes, recalled) = Default::default();
        Self { messages, reply, notes, after: "", recalled, is_in_prompt: &|_| false }
    }
}

impl Turn<'_> {
    fn episodes(&self) -> impl Iterator<Item = &Episode> {
        self.messages.iter().chain(&self.reply).chain(&self.notes)
    }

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

/// Whether an earlier try of a turn lacks this episode, as when its client left before the reply.
fn is_missing(episode: &Episode, earlier_try: &[Episode]) -> bool {
    match episode.role {
        None => !earlier_try.iter().any(|old| old.repeats(episode)),
        Some(_) => episode.is_assistants() && !earlier_try.iter().any(Episode::is_assistants),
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
        let latest = namespaces::find(&connection, scope)?
            .map_or(Ok(Vec::new()), |ns| turns::latest(&connection, ns.id))?;
        if turn.is_retry_of(&latest) && !turn.episodes().any(|episode| is_missing(episode, &latest))
        {
            return Ok(WriteReport::default());
        }
        drop(connection);
        self.write(scope, turn.episodes(), policy, |batch, cues| {
            let (transaction, ns) = (batch.transaction, batch.ns.id);
            let latest = turns::latest(transaction, ns)?;
            let earlier_try = latest.first().filter(|_| turn.is_retry_of(&latest));
            (batch.turn, batch.thread) = match earlier_try {
                Some(first) => (first.turn, first.thread),
                None => (None, thread_ending(transaction, ns, turn.after)?),
            };
            // What was forgotten or replaced while the reply was written must not live on in it.
            let mut is_current = true;
            for &id in &turn.recalled {
                is_current &= episodes::live(transaction, ns, id)?.is_some();
            }
            let mut sources = turn.recalled.clone();
            for (episode, cue) in turn.episodes().zip(cues) {
                let is_new = earlier_try.is_none() || is_missing(episode, &latest);
                if is_new && (is_current || !episode.generated) {
                    let alike = batch.propose(episode, cue)?;
                    let drawn_on = alike.iter().filter(|old| {
                        episode.generated && old.turn != batch.turn && (turn.is_in_prompt)(old)
                    });
                    sources.extend(drawn_on.map(|old| old.id));
                }
            }
            let own = batch
                .turn
                .filter(|_| earlier_try.is_none() || !latest.iter().any(Episode::is_assistants));
            own.map_or(Ok(()), |own| {
                sources.iter().try_for_each(|&id| turns::add_source(transaction, own, id))
            })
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
                batch.propose(passage, cue)?;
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
        self.indexes.with(scope, |slot| slot.refresh(&*self.database.connect()?))?;
        let mut report = self.database.write(|transaction| {
            self.indexes.with(scope, |slot| {
                let ns = namespaces::find_or_create(transaction, scope, &embedder)?;
                let indexed = slot.current(transaction, &ns)?;
                let mut batch = Batch::new(transaction, ns, indexed, &mut *policy);
                work(&mut batch, cues).map(|()| batch.report)
            })
        })?;
        if !report.stored.is_empty() {
            let folded = fold(self, scope, policy);
            self.refresh_index(scope, IndexSlot::refresh);
            report.folded = folded.map_err(|error| Error::Fold(Box::new(error)))?;
        }
        Ok(report)
    }
}

/// The conversation of the newest episode that holds the last sentence of `text`.
fn thread_ending(connection: &Connection, ns: i64, text: &str) -> Result<Option<i64>, Error> {
    let Some(last) = sentences(text).next_back() else { return Ok(None) };
    let Some(id) = postings::holders(connection, ns, &postings::of_sentence(last), 1)?.pop() else {
        return Ok(None);
    };
    Ok(episodes::get(connection, ns, id)?.and_then(|episode| episode.thread))
}
