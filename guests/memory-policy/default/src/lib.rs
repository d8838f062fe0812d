//! The memory policy of a request that names none. It stores all that is said, retires only what is
//! certainly replaced, and recalls what the host finds relevant.

mod stale;

use serde::Deserialize;
use ws_guest::{Admission, Episode, Hit, MemoryPolicy, Result};

const IMPORTANCE: f32 = 0.5;
/// A full namespace loses the assistant's words first, and among those its echoes.
const REPLY_IMPORTANCE: f32 = 0.25;
const ECHO_IMPORTANCE: f32 = 0.1;
const SECONDS_A_DAY: f32 = 86_400.0;
/// Identifiers are looked for in this much of a text's start, which bounds the work.
const SCANNED_BYTES: usize = 4000;
/// A shorter word before a number, such as "at" or "is", does not say what the number names.
const NOUN_BYTES: usize = 4;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Curator {
    /// The least similarity at which the assistant is taken to repeat someone else.
    same_topic: f32,
    /// A hit that weighs less is left out.
    floor: f32,
    /// The share by which it raises a hit's weight to hold all of the cue's identifiers.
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
        if [&proposed.goal, &proposed.decision, &proposed.outcome]
            .iter()
            .all(|part| part.trim().is_empty())
        {
            return None;
        }
        let is_source =
            |hit: &Hit| !is_assistants(&hit.episode) && hit.similarity >= self.same_topic;
        let importance = match is_assistants(proposed) {
            true if nearest.iter().any(is_source) => ECHO_IMPORTANCE,
            true => REPLY_IMPORTANCE,
            false => IMPORTANCE,
        };
        let replaced =
            (0..).zip(nearest).filter(|(_, hit)| stale::replaces(proposed, &hit.episode));
        Some(Admission { importance, supersedes: replaced.map(|(index, _)| index).collect() })
    }

    fn weigh(&mut self, found: &Hit) -> f32 {
        let Episode { goal, decision, outcome, .. } = &found.episode;
        let wanted = identifiers(&found.cue);
        let held = identifiers(&format!("{decision}\n{outcome}\n{goal}"));
        let shared = wanted.iter().filter(|(_, id)| held.iter().any(|(_, own)| own == id)).count();
        // Asked about vault M2, a model that is told of vault K7's code gives that. A lone code, or
        // a plain number, may instead be the new value of what is asked about.
        let is_code = |id: &str| id.contains(char::is_alphabetic);
        let is_rival = |(noun, id): &(String, String)| {
            noun.len() >= NOUN_BYTES
                && is_code(id)
                && held.iter().any(|own| own.0 == *noun && is_code(&own.1))
        };
        if shared == 0 && held.len() > 1 && wanted.iter().any(is_rival) {
            return 0.0;
        }
        // The assistant's words get no lift, so that they never outrank the user's.
        let exact = if is_assistants(&found.episode) {
            0.0
        } else {
            shared as f32 / wanted.len().max(1) as f32
        };
        let weight = found.relevance * (1.0 + self.identifier_weight * exact);
        if weight < self.floor { 0.0 } else { weight.max(0.0) }
    }

    fn worth(&mut self, stored: &Episode) -> f32 {
        let half_lives = stored.age_seconds as f32 / SECONDS_A_DAY / self.half_life_days;
        stored.importance * (1.0 + (stored.recalls as f32).ln_1p()) * (-half_lives).exp2()
    }
}

fn is_assistants(episode: &Episode) -> bool {
    episode.role.as_deref() == Some("assistant")
}

/// Each number, code or address of two or more characters, after the word before it. `K-7` and
/// `10.0.0.1` are one word each.
fn identifiers(text: &str) -> Vec<(String, String)> {
    let words = text[..text.floor_char_boundary(SCANNED_BYTES)]
        .split(|letter: char| !letter.is_alphanumeric() && !"-_.@".contains(letter));
    let words = words
        .map(|word| word.trim_end_matches(['-', '_', '.', '@']).to_lowercase())
        .filter(|word| !word.is_empty());
    let mut before = String::new();
    let pairs = words.map(|word| (std::mem::replace(&mut before, word.clone()), word));
    let is_identifier = |word: &str| {
        word.len() > 1 && word.contains(|letter: char| letter.is_ascii_digit() || letter == '@')
    };
    pairs.filter(|(_, word)| is_identifier(word)).take(64).collect()
}

ws_guest::export!(memory_policy: Curator);

#[cfg(test)]
mod tests;
