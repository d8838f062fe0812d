//! The interface that decides what is kept and what is recalled.

use crate::{Episode, Error};

/// An episode that a search found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hit {
    /// What was found.
    pub episode: Episode,
    /// The cosine of the cue and the episode.
    pub similarity: f32,
    /// The share of the cue's exact terms that the episode holds. An identifier counts as four
    /// words.
    pub overlap: f32,
    /// What [`Policy::weigh`] answered; 0 until then.
    pub weight: f32,
}

/// How to store an episode.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Admission {
    /// A finite number.
    pub importance: f32,
    /// Indices of the nearest episodes that are no longer to be recalled.
    pub supersedes: Vec<u32>,
}

/// Decides what to store, recall and fold. An error's message becomes [`Error::Policy`].
pub trait Policy {
    /// How to store `proposed`; none drops it. `nearest` holds the episodes most like it, best
    /// first, and their cue is its [`Episode::text`].
    fn admit(&mut self, proposed: &Episode, nearest: &[Hit]) -> Result<Option<Admission>, String>;
    /// Scores a hit for recall; 0 leaves it out.
    fn weigh(&mut self, cue: &str, found: &Hit) -> Result<f32, String>;
    /// How much an episode is worth keeping. A full namespace folds the lowest first.
    fn worth(&mut self, stored: &Episode) -> Result<f32, String>;
}

/// Checks a number that the policy's `call` answered.
pub(crate) fn finite(call: &str, answer: Result<f32, String>) -> Result<f32, Error> {
    match answer.map_err(Error::Policy)? {
        number if number.is_finite() => Ok(number),
        other => Err(Error::Policy(format!("{call}: expected a finite number, found {other}"))),
    }
}
