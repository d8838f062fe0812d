//! Finds the passages that give the value of something else, in the words that were asked for.
//!
//! They score well, and a small model that is asked for Marta's code and is also told Hugo's often
//! gives Hugo's. Each rule errs toward keeping a passage, since it might be a correction.

use super::candidate::Candidate;
use super::cue::{Cue, words};
use crate::terms::Terms;
use crate::text::asks;

/// How far a sibling is behind the best, by the reranker or else in similarity. A correction in
/// slightly other words, such as "the new code", is usually nearer than this.
const LOGIT_GAP: f32 = 3.0;
const SIMILARITY_GAP: f32 = 0.15;
/// The gaps shrink by this once the fact has been restated in its own words, which makes a
/// correction in other words unlikely.
const RESTATED: f32 = 0.6;

/// The rivals of one cue's best passage.
pub(super) struct Rivals<'a> {
    cue: &'a Cue,
    best: &'a Candidate,
    /// Scales the gaps of siblings. Only a best that answers outright has any.
    gap: Option<f32>,
}

impl<'a> Rivals<'a> {
    pub fn new(
        cue: &'a Cue,
        best: &'a Candidate,
        is_outright: bool,
        statements: impl Iterator<Item = &'a Candidate>,
    ) -> Self {
        let rivals = Self { cue, best, gap: None };
        let is_restated = statements.filter(|found| !rivals.lacks_a_term(found)).count() > 1;
        Self { gap: is_outright.then_some(if is_restated { RESTATED } else { 1.0 }), ..rivals }
    }

    pub fn contains(&self, found: &Candidate) -> bool {
        has_other_subject(self.cue, found)
            || self.is_other_things(found)
            || self.is_other_call(found)
            || self.is_sibling(found)
    }

    /// Whether the best holds a term of the cue that it does not.
    fn lacks_a_term(&self, found: &Candidate) -> bool {
        self.cue.terms.iter().any(|term| self.best.terms.holds(term) && !found.terms.holds(term))
    }

    /// The best's sentence about another name: Hugo's code, where the best gives Marta's.
    fn is_other_things(&self, found: &Candidate) -> bool {
        let (cue, own, best) = (self.cue, &found.terms, &self.best.terms);
        let lacks_subject = cue.terms.names.iter().any(|name| best.holds(name) && !own.holds(name));
        let own_names = own.names.iter().filter(|name| !best.holds(name)).count();
        let new = own.iter().filter(|term| !best.holds(term)).count();
        // If the best gives no value, the name was the value, as in "Is my office still room 112?".
        let has_value =
            best.names.iter().any(|name| !cue.all_terms.holds(name) && !own.holds(name));
        lacks_subject && has_value && own_names > 1 && 5 * new <= 3 * own.counts.len()
    }

    /// The best's tool, at work on something that the cue does not name.
    fn is_other_call(&self, found: &Candidate) -> bool {
        let Some(((name, _), (best_name, arguments))) = call(found).zip(call(self.best)) else {
            return false;
        };
        name == best_name
            && arguments.iter().any(|term| self.cue.terms.holds(term) && !found.terms.holds(term))
    }

    /// Another value of the same named thing: Marta's room number, where the best gives her code.
    fn is_sibling(&self, found: &Candidate) -> bool {
        let (own, best) = (&found.terms, &self.best.terms);
        let has_subject =
            self.cue.terms.names.iter().any(|name| own.holds(name) && best.holds(name));
        let new = own.iter().filter(|term| !best.holds(term)).count();
        let is_same_form =
            (2..=3).contains(&new) && 2 * new <= own.counts.len() && !own.identifiers.is_empty();
        let behind = match self.best.hit.signals.reranker.zip(found.hit.signals.reranker) {
            Some((best, own)) => (best - own) / LOGIT_GAP,
            None => (self.best.hit.similarity - found.hit.similarity) / SIMILARITY_GAP,
        };
        has_subject
            && is_same_form
            && self.lacks_a_term(found)
            && self.gap.is_some_and(|gap| behind >= gap)
    }
}

/// Whether it has none of the cue's names, and is the same request or a call about another name.
pub(super) fn has_other_subject(cue: &Cue, found: &Candidate) -> bool {
    let (wanted, own) = (&cue.terms, &found.terms);
    if wanted.names.is_empty() || wanted.shares_name(own) {
        return false;
    }
    let is_same_request = asks(&cue.text) == asks(&found.hit.episode.outcome)
        && !own.names.is_empty()
        && own.iter().all(|term| own.names.contains(term) || cue.all_terms.holds(term));
    // As in "the customer Emil" and `find({"customer": "Amir"})`.
    let asked = introducers(&cue.text);
    is_same_request
        || introducers(&found.hit.episode.decision).iter().any(|word| asked.contains(word))
}

/// The words that stand before a capitalised one, unless they are too short to say what it is.
fn introducers(text: &str) -> Vec<&str> {
    let pairs = words(text).zip(words(text).skip(1));
    pairs
        .filter(|(word, next)| word.len() > 3 && next.starts_with(char::is_uppercase))
        .map(|pair| pair.0)
        .collect()
}

/// The function that a result came from, and the terms of its arguments.
fn call(found: &Candidate) -> Option<(&str, Terms)> {
    found.hit.episode.decision.split_once('(').map(|(name, arguments)| (name, Terms::of(arguments)))
}
