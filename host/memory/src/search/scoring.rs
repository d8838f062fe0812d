//! Ranks candidates.
//!
//! A score is a sum of weighted signals. The weights were fitted to LoCoMo's conversations 41 to 44
//! by a softmax over each question's candidates, and then rounded. Run `ws-host eval locomo` on
//! those, and `ws-host eval --tuning`, after changing any.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::Presence;
use super::candidate::Candidate;
use super::cue::Cue;
use crate::embed::dot;
use crate::text::{asks, closing_question};
use crate::{Error, Rerank};

const OWN_FIT: f32 = 5.0;
/// The fits of the two passages before and the two after, in the same conversation.
const NEIGHBOURS: [(isize, f32); 4] = [(-2, 1.0), (-1, 1.5), (1, 1.0), (2, 0.5)];
/// The fit of the passage before counts again if that one ends with a question.
const ANSWER: f32 = 1.5;
/// The best fit in the same conversation.
const CONVERSATION: f32 = 4.0;
/// People bring their news up first.
const OPENING: f32 = 1.0;
const SPEAKER: f32 = 3.0;
const PERIOD: f32 = 4.5;
const AFTERMATH: f32 = 2.5;
const ENDS_ASKING: f32 = -1.0;
const RERANKER: f32 = 0.5;
/// Times the logarithm of its bytes, since a long passage leaves less room for others.
const LENGTH: f32 = -0.7;
const SHORT_BYTES: usize = 60;
/// Not fitted: LoCoMo has no generated replies.
const GENERATED: f32 = -2.0;

/// The passages that go on to the cross-encoder and the policy, unless more are wanted.
const SHORTLIST: usize = 20;
/// How many of them may be generated replies, and how many bare questions. A question that is often
/// asked fits itself and its old answers better than it fits the fact.
const MAX_REPLIES: usize = 4;
const MAX_QUESTIONS: usize = 2;
/// How many are kept for the user's and the tools' statements.
const RESERVED: usize = 4;
/// With this many versions of one fact, which are at least this alike, so many places are kept for
/// the newest.
pub(super) const MANY_VERSIONS: usize = 5;
const VERSION_SIMILARITY: f32 = 0.4;
const NEWEST: usize = 3;
/// The least similarity of a passage that plainly answers a cue.
const CLEAR_SIMILARITY: f32 = 0.7;

/// The best of the candidates that are related to the cue at all, best first.
pub(super) fn shortlist(
    cue: &Cue,
    mut pool: Vec<Candidate>,
    threshold: f32,
    top_k: usize,
) -> Vec<Candidate> {
    pool.sort_by_key(|found| (found.hit.episode.thread, found.hit.episode.id));
    let mut related = Vec::new();
    let together = |a: &Candidate, b: &Candidate| {
        a.hit.episode.thread.is_some() && a.hit.episode.thread == b.hit.episode.thread
    };
    for conversation in pool.chunk_by_mut(together) {
        related.extend(score(cue, conversation, threshold));
    }
    // A reply to this very turn is from an earlier try of it.
    let asked = pool.iter().filter(|found| found.presence == Presence::InTurn);
    let retried: Vec<i64> = asked.filter_map(|found| found.hit.episode.turn).collect();
    let is_wanted = |found: &Candidate| {
        let episode = &found.hit.episode;
        let is_retried =
            episode.generated && episode.turn.is_some_and(|turn| retried.contains(&turn));
        let is_empty = found.adds_nothing(cue);
        match found.presence {
            Presence::InTurn => false,
            Presence::InHistory => found.is_statement() && !episode.is_assistants() && !is_empty,
            Presence::Absent | Presence::Recalled => !(is_retried || (found.only_asks && is_empty)),
        }
    };
    let pool =
        pool.into_iter().zip(related).filter(|(found, is_related)| *is_related && is_wanted(found));
    let mut pool = distinct(pool.map(|(found, _)| found));
    pool.sort_by(|a, b| b.score.total_cmp(&a.score).then(b.hit.order.cmp(&a.hit.order)));

    let is_users = |found: &Candidate| found.is_statement() && !found.hit.episode.is_assistants();
    let newest = newest_of_many(cue, &pool, threshold);
    let mut picks: Vec<Candidate> =
        pool.extract_if(.., |found| newest.contains(&found.hit.order)).collect();
    picks.extend(
        pool.extract_if(.., |found| is_users(found) && cue.speakers.is_empty()).take(RESERVED),
    );
    let (mut replies, mut questions) = (0..MAX_REPLIES, 0..MAX_QUESTIONS);
    let has_room = |found: &Candidate| match (found.hit.episode.generated, found.only_asks) {
        (true, _) => replies.next().is_some(),
        (_, true) => questions.next().is_some(),
        _ => true,
    };
    picks.extend(pool.into_iter().filter(has_room));
    picks.truncate(SHORTLIST.max(top_k));
    picks
}

/// If the best of a ranked pool has many versions: the orders of the newest few, and of the newest
/// few other statements that are near the cue. A stale version must not take their places.
fn newest_of_many(cue: &Cue, pool: &[Candidate], threshold: f32) -> Vec<(i64, i64, i64)> {
    let statements =
        || pool.iter().filter(|found| found.is_statement() && !found.adds_nothing(cue));
    let Some(best) = statements().next() else { return Vec::new() };
    let is_version = |found: &&Candidate| {
        found.is_version_of(best, cue) && dot(&found.vector, &best.vector) >= VERSION_SIMILARITY
    };
    let (versions, mut others): (Vec<&Candidate>, Vec<_>) = statements().partition(is_version);
    if versions.len() < MANY_VERSIONS {
        return Vec::new();
    }
    others.retain(|found| {
        found.nearness(cue) >= threshold && found.hit.episode.role == best.hit.episode.role
    });
    let newest = |mut group: Vec<&Candidate>| {
        group.sort_by_key(|found| std::cmp::Reverse(found.hit.order));
        group.iter().take(NEWEST).map(|found| found.hit.order).collect::<Vec<_>>()
    };
    [newest(versions), newest(others)].concat()
}

/// Scores the candidates from one conversation, and says which are related to the cue.
fn score(cue: &Cue, conversation: &mut [Candidate], threshold: f32) -> Vec<bool> {
    // The model's own words lend nothing to their neighbours, since they may be anything.
    let lent = |found: &Candidate| if found.hit.episode.generated { 0.0 } else { found.fit(cue) };
    let fits: Vec<f32> = conversation.iter().map(lent).collect();
    let best = fits.iter().copied().fold(0.0, f32::max);
    let mut related = Vec::new();
    for at in 0..conversation.len() {
        let beside = |step: isize| {
            let other = at.checked_add_signed(step).filter(|&other| other < fits.len())?;
            let between = &conversation[at.min(other) + 1..=at.max(other)];
            between.iter().all(|found| found.follows_last).then_some(other)
        };
        let weighted =
            NEIGHBOURS.iter().filter_map(|&(step, weight)| Some(weight * fits[beside(step)?]));
        let asker = beside(-1).filter(|&other| asks(&conversation[other].hit.episode.outcome));
        let asked = asker.map_or(0.0, |other| fits[other]);
        let neighbours = weighted.sum::<f32>() + ANSWER * asked;
        let question = asker.and_then(|other| {
            let Candidate { hit, .. } = &conversation[other];
            Some((closing_question(&hit.episode.outcome)?.to_owned(), hit.similarity))
        });

        let found = &mut conversation[at];
        let (fit, episode, signals) = (found.fit(cue), &found.hit.episode, &found.hit.signals);
        let is_news = cue
            .period
            .as_ref()
            .is_some_and(|period| period.with_aftermath().contains(&episode.time));
        let signs = [
            (episode.thread.is_none_or(|thread| thread == episode.id), OPENING),
            (signals.speaker || found.is_asked_for(cue), SPEAKER),
            (signals.period, PERIOD),
            (is_news && !signals.period, AFTERMATH),
            (asks(&episode.outcome), ENDS_ASKING),
            (episode.generated, GENERATED),
        ];
        let length = (episode.statement().len().max(SHORT_BYTES) as f32).ln();
        found.score = OWN_FIT * fit
            + neighbours
            + CONVERSATION * best.max(fit)
            + LENGTH * length
            + signs.iter().filter(|sign| sign.0).map(|sign| sign.1).sum::<f32>();
        let is_timely = signals.period
            && !episode.generated
            && cue.period.as_ref().is_some_and(|period| period.is_subject);
        let is_near = found.nearness(cue) >= threshold || fit.max(asked) > threshold - 0.05;
        let is_near = is_near && (fit > 0.0 || !episode.generated);
        related
            .push(is_near || is_timely || found.is_asked_for(cue) || found.shares_identifier(cue));
        found.hit.signals.neighbours = neighbours + CONVERSATION * (best - fit).max(0.0);
        found.question = question;
    }
    related
}

/// Of passages that say the same, keeps the newest, or the one from the cue's period. A stored
/// passage stands for its copy in the request, and also dates the request's earlier passages.
fn distinct(pool: impl Iterator<Item = Candidate>) -> Vec<Candidate> {
    let (mut kept, mut dated) = (HashMap::new(), Vec::new());
    let rank =
        |found: &Candidate| (found.hit.episode.id > 0, found.hit.signals.period, found.hit.order);
    for mut found in pool {
        let episode = &found.hit.episode;
        match kept.entry((episode.statement(), episode.role, episode.name.clone())) {
            Entry::Vacant(entry) => drop(entry.insert(found)),
            Entry::Occupied(mut entry) => {
                if rank(&found) > rank(entry.get()) {
                    std::mem::swap(&mut found, entry.get_mut());
                }
                if found.hit.episode.id <= 0 && entry.get().hit.episode.id > 0 {
                    dated.push((found.hit.order.2, entry.get().hit.order));
                }
            }
        }
    }
    let mut pool: Vec<Candidate> = kept.into_values().collect();
    for Candidate { hit, .. } in pool.iter_mut().filter(|found| found.hit.episode.id <= 0) {
        let later = dated.iter().filter(|(position, _)| *position > hit.order.2);
        if let Some((time, id, _)) = later.map(|(_, order)| *order).min() {
            hit.order = (time, id - 1, hit.order.2);
        }
    }
    pool
}

/// Whether the best statement plainly answers the cue: it is near in meaning, and holds all of the
/// cue's terms but the word that asks.
pub(super) fn is_clear(cue: &Cue, shortlist: &[Candidate]) -> bool {
    let statements =
        shortlist.iter().filter(|found| found.is_statement() && !found.adds_nothing(cue));
    statements.max_by(|a, b| a.score.total_cmp(&b.score)).is_some_and(|best| {
        let missing = cue.terms.iter().filter(|term| !best.terms.holds(term)).count();
        let is_near = cue.is_readable && best.hit.similarity >= CLEAR_SIMILARITY;
        is_near && missing <= 1 && cue.terms.counts.len() >= 4
    })
}

/// Adds the cross-encoder's opinion. What it had no time for counts as one of its worse passages.
pub(super) fn rerank(
    model: &dyn Rerank,
    cue: &Cue,
    shortlist: &mut [Candidate],
) -> Result<(), Error> {
    let passage = |found: &Candidate| {
        let episode = &found.hit.episode;
        let inferred = || {
            cue.speakers.iter().find(|speaker| speaker.said(episode)).map(|speaker| &speaker.name)
        };
        let name = episode.name.as_ref().or_else(inferred).map(|name| format!("{name}: "));
        let question =
            found.question.as_ref().filter(|_| episode.goal.is_empty() && !episode.generated);
        let question = question.map(|(text, _)| format!("{text} "));
        question.unwrap_or_default() + &name.unwrap_or_default() + &episode.statement()
    };
    let logits = model.score(&cue.text, &shortlist.iter().map(passage).collect::<Vec<_>>())?;
    let mut sorted = logits.clone();
    sorted.sort_by(f32::total_cmp);
    let assumed = sorted.get(sorted.len() / 4).copied().unwrap_or(0.0);
    for (index, found) in shortlist.iter_mut().enumerate() {
        found.hit.signals.reranker = logits.get(index).copied();
        found.score += RERANKER * found.hit.signals.reranker.unwrap_or(assumed);
    }
    Ok(())
}
