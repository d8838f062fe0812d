//! Turns a shortlist's scores into relevances: 1 for the best statement, and [`AT_MARGIN`] for a
//! passage that is just worth reading beside it.

use super::candidate::Candidate;
use super::cue::Cue;
use super::rivals::{self, Rivals};
use super::scoring::MANY_VERSIONS;
use crate::embed::dot;

/// The default policy's floor.
const AT_MARGIN: f32 = 0.3;
/// Sets relevances apart that differ only in rank.
const STEP: f32 = 0.004;
/// How far behind the best a passage may score.
const MARGIN: f32 = 11.0;
/// How far a passage may be behind a strong one before it, which it may correct in other words.
const LATER_MARGIN: f32 = 14.0;
/// The margin where a passage has to be about as good as the best.
const NARROW_MARGIN: f32 = 4.0;
/// A passage with this logit answers the cue outright, and needs little else beside it.
const OUTRIGHT_LOGIT: f32 = 6.0;
/// A reply this near to a statement may be a copy of it.
const ECHO_SIMILARITY: f32 = 0.7;
/// The least logit of a reply that drew on memory.
const SECOND_HAND_LOGIT: f32 = -4.0;
/// A question this near to the cue is the cue, in other words.
const SAME_QUESTION: f32 = 0.6;
/// The least logit of a passage at the threshold that is about the cue. Each 0.05 more of
/// similarity lowers that by 1.
const LEAST_LOGIT: f32 = -6.5;
const LOGITS_PER_SIMILARITY: f32 = 20.0;

/// Sets each candidate's relevance. If none is about the cue, all have 0.
pub(super) fn assign(cue: &Cue, shortlist: &mut [Candidate], threshold: f32, is_clear: bool) {
    let relevances = relevances(cue, shortlist, threshold, is_clear);
    for (found, relevance) in shortlist.iter_mut().zip(relevances) {
        found.hit.signals.relevance = relevance;
    }
}

fn relevances(cue: &Cue, shortlist: &[Candidate], threshold: f32, is_clear: bool) -> Vec<f32> {
    let best_of = |is_wanted: &dyn Fn(&Candidate) -> bool| {
        let fit = shortlist
            .iter()
            .filter(|found| is_wanted(found) && !rivals::has_other_subject(cue, found));
        let is_answered = fit.clone().any(|found| is_about(cue, found, threshold));
        fit.max_by(|a, b| a.score.total_cmp(&b.score).then(a.hit.order.cmp(&b.hit.order)))
            .filter(|_| is_answered)
    };
    let tells = |found: &Candidate| found.is_statement() && !found.adds_nothing(cue);
    let Some(best) = best_of(&tells).or_else(|| best_of(&|_| true)) else { return Vec::new() };
    let users = best_of(&|found| tells(found) && !found.hit.episode.is_assistants());
    let is_outright =
        is_clear || best.hit.signals.reranker.is_some_and(|logit| logit >= OUTRIGHT_LOGIT);
    let rivals = Rivals::new(cue, best, is_outright, shortlist.iter().filter(|found| tells(found)));
    let strong = shortlist.iter().filter(|found| {
        tells(found) && !rivals.contains(found) && found.score >= best.score - MARGIN / 2.0
    });
    let first_strong = strong.min_by_key(|found| found.hit.order).unwrap_or(best);
    let may_correct = |found: &Candidate| {
        let is_later = found.hit.order > first_strong.hit.order
            && found.score > first_strong.score - LATER_MARGIN;
        let is_same_side =
            found.hit.episode.is_assistants() == first_strong.hit.episode.is_assistants();
        is_later && is_same_side && found.nearness(cue) >= threshold
    };
    let is_version = |found: &&Candidate| {
        found.is_version_of(best, cue)
            && !rivals.contains(found)
            && found.score >= best.score - NARROW_MARGIN
    };
    let versions: Vec<_> =
        shortlist.iter().filter(is_version).map(|found| found.hit.order).collect();
    let newer =
        |found: &Candidate| versions.iter().filter(|&&order| order > found.hit.order).count();

    let relevance = |found: &Candidate| {
        if rivals.contains(found) || is_echo(cue, found, shortlist) {
            return 0.0;
        }
        let is_untimely = best.hit.signals.period
            && cue
                .period
                .as_ref()
                .is_some_and(|period| !period.with_aftermath().contains(&found.hit.episode.time));
        let is_narrow = !found.is_statement() || is_untimely;
        let margin = if is_narrow || is_outright { NARROW_MARGIN } else { MARGIN };
        let mut relevance = AT_MARGIN.powf((best.score - found.score).max(0.0) / margin);
        if versions.contains(&found.hit.order) {
            // If not all versions of a fact fit, the oldest go.
            relevance = 1.0 - STEP * newer(found) as f32;
        } else if !is_narrow && may_correct(found) {
            let is_crowded = versions.len() >= MANY_VERSIONS && newer(found) == 0;
            relevance = relevance.max(if is_crowded { 1.0 - STEP / 2.0 } else { AT_MARGIN + STEP });
        }
        // Neither the assistant nor a question ranks above the user's best statement. A reply or a
        // question comes after the other statements too, unless it is far better or is asked for.
        let Some(users) = users else { return relevance };
        let is_wanted = found.score > best.score + NARROW_MARGIN || found.is_asked_for(cue);
        match found.is_statement() {
            false if !is_wanted => relevance.min(AT_MARGIN + STEP / 2.0),
            _ if !found.is_statement() || found.hit.episode.is_assistants() => {
                (1.0 - STEP) * relevance
            }
            _ if best.hit.episode.is_assistants()
                && std::ptr::eq(users, found)
                && relevance >= AT_MARGIN =>
            {
                1.0
            }
            _ => relevance,
        }
    };
    shortlist.iter().map(relevance).collect()
}

/// Whether a candidate is sure enough that the cue cannot be unrelated to all of memory.
fn is_about(cue: &Cue, found: &Candidate, threshold: f32) -> bool {
    let (signals, excess) = (&found.hit.signals, found.nearness(cue) - threshold);
    let is_near = match signals.reranker {
        Some(logit) => logit + LOGITS_PER_SIMILARITY * excess > LEAST_LOGIT,
        None => excess >= 0.05,
    };
    let is_timely = signals.period && cue.period.as_ref().is_some_and(|period| period.is_subject);
    is_near
        || is_timely
        || found.is_asked_for(cue)
        || found.shares_identifier(cue)
        || signals.overlap > 0.6
}

/// Whether it is the assistant's copy of a statement. A copy is newer than its source, so it would
/// make a stale fact look current.
fn is_echo(cue: &Cue, found: &Candidate, shortlist: &[Candidate]) -> bool {
    let episode = &found.hit.episode;
    if !episode.is_assistants() || (episode.name.is_some() && !episode.generated) {
        return false;
    }
    let sources = if episode.generated { &found.sources[..] } else { &[] };
    let is_asked_again =
        found.question.as_ref().is_some_and(|(_, similarity)| *similarity >= SAME_QUESTION);
    let is_weak = !found.is_asked_for(cue)
        && found.hit.signals.reranker.is_some_and(|logit| logit < SECOND_HAND_LOGIT);
    let copies = |source: &Candidate| {
        let is_copy = sources.contains(&source.hit.episode.id)
            || dot(&found.vector, &source.vector) >= ECHO_SIMILARITY;
        is_copy && found.score < source.score + NARROW_MARGIN
    };
    let mut statements =
        shortlist.iter().filter(|other| other.is_statement() && !other.hit.episode.is_assistants());
    ((is_asked_again || is_weak) && !sources.is_empty()) || statements.any(copies)
}
