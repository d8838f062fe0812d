//! The memory policy of a request that names none. It stores statements once, lets a newer fact
//! supersede a stale one, and ranks hits by meaning and above all by exact identifiers.

mod stale;
mod text;

use serde::Deserialize;
use ws_guest::{Admission, Episode, Hit, MemoryPolicy, Result};

use crate::stale::Report;
use crate::text::{is_identifier, listed, only_asks, terms};

const IMPORTANCE: f32 = 0.5;
const SECONDS_A_DAY: f32 = 86_400.0;
/// Identifiers are looked for in this much of a text's start, which bounds the work.
const SCANNED_BYTES: usize = 4000;
/// Words before a number that do not say what it names.
const GLUE: &[&str] = &[
    "id", "is", "are", "was", "were", "now", "and", "or", "to", "in", "on", "at", "by", "with",
    "from", "about",
];

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Curator {
    /// The least similarity at which one name replaces another, with no word of a change.
    same_topic: f32,
    /// A hit that weighs less is left out.
    floor: f32,
    /// What it adds to a hit to hold all of the cue's identifiers.
    identifier_weight: f32,
    /// The age at which an episode is worth half as much.
    half_life_days: f32,
}

impl Default for Curator {
    fn default() -> Self {
        Self { same_topic: 0.75, floor: 0.3, identifier_weight: 1.0, half_life_days: 30.0 }
    }
}

impl MemoryPolicy for Curator {
    type Options = Self;

    fn start(curator: Self) -> Result<Self> {
        if curator.half_life_days <= 0.0 {
            return Err("half_life_days: expected a number above 0".into());
        }
        Ok(curator)
    }

    fn admit(&mut self, proposed: &Episode, nearest: &[Hit]) -> Option<Admission> {
        let new = Report::of(proposed);
        if new.source.is_empty() && only_asks(new.body) {
            return None;
        }
        let (mut supersedes, mut is_known) = (Vec::new(), false);
        for (index, hit) in (0..).zip(nearest) {
            let old = Report::of(&hit.episode);
            let repeats = new.repeats(&old);
            is_known |= repeats;
            if repeats || new.replaces(&old, hit.similarity >= self.same_topic) {
                supersedes.push(index);
            }
        }
        // A repeat is stored only if it retires more than its own twin.
        (!is_known || supersedes.len() > 1)
            .then_some(Admission { importance: IMPORTANCE, supersedes })
    }

    fn weigh(&mut self, found: &Hit) -> f32 {
        let Episode { goal, decision, outcome, .. } = &found.episode;
        let wanted = identifiers(&found.cue);
        let held = identifiers(&format!("{decision}\n{outcome}\n{goal}"));
        let shared = wanted.iter().filter(|(_, id)| held.iter().any(|(_, own)| own == id)).count();
        // Asked about vault M2, a model that is told of vault K7 gives K7's answer.
        let is_rival =
            |noun: &String| !listed(GLUE, noun) && held.iter().any(|(own, _)| own == noun);
        if shared == 0 && wanted.iter().any(|(noun, _)| is_rival(noun)) {
            return 0.0;
        }
        let exact = shared as f32 / wanted.len().max(1) as f32;
        let score = found.similarity + found.overlap + self.identifier_weight * exact;
        if score < self.floor { 0.0 } else { score.max(0.0) }
    }

    fn worth(&mut self, stored: &Episode) -> f32 {
        let half_lives = stored.age_seconds as f32 / SECONDS_A_DAY / self.half_life_days;
        stored.importance * (1.0 + (stored.recalls as f32).ln_1p()) * (-half_lives).exp2()
    }
}

/// Each identifier of two or more characters, after the word before it.
fn identifiers(text: &str) -> Vec<(String, String)> {
    let mut before = String::from("is");
    let terms = terms(&text[..text.floor_char_boundary(SCANNED_BYTES)]).into_iter();
    let pairs = terms.map(|term| (std::mem::replace(&mut before, term.clone()), term));
    pairs.filter(|(_, term)| term.len() > 1 && is_identifier(term)).take(64).collect()
}

ws_guest::export!(memory_policy: Curator);

#[cfg(test)]
mod tests;
