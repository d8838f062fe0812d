//! The interface that decides what is kept and what is recalled.

use serde::Serialize;

use crate::{Episode, Error};

/// An episode that a search found. For a summary, it holds the one line that was found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hit {
    /// What was found.
    pub episode: Episode,
    /// The cosine of the cue and the episode.
    pub similarity: f32,
    /// The other reasons for it.
    pub signals: Signals,
    /// Sorts hits from the oldest to the newest.
    pub order: (i64, i64, i64),
}

/// Why a hit ranks where it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Signals {
    /// The share of the cue's terms that the episode holds, with rare terms counting for more.
    pub overlap: f32,
    /// What the turns around it add to its score.
    pub neighbours: f32,
    /// Whether the cue names its speaker.
    pub speaker: bool,
    /// Whether it was said in the period that the cue names.
    pub period: bool,
    /// The cross-encoder's logit, if that ran.
    pub reranker: Option<f32>,
    /// All of the evidence together: 1 for the best hit, and under 0.3 for one too far behind it.
    pub relevance: f32,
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
