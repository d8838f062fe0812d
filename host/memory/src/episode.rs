//! Episodes, their drafts and their deduplication keys.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Error;

/// A deduplication key, so that a namespace considers a statement once however often it is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Key(pub(crate) [u8; 16]);

impl Key {
    /// A digest of `parts`, such as a role and a text. `repeat` counts the times that the same
    /// parts came earlier in the conversation, so that words said again are a new statement.
    pub fn new(parts: &[&str], repeat: usize) -> Self {
        let mut digest = Sha256::new_with_prefix((repeat as u64).to_le_bytes());
        for part in parts {
            digest.update((part.len() as u64).to_le_bytes());
            digest.update(part.as_bytes());
        }
        let digest = digest.finalize();
        Self(std::array::from_fn(|at| digest[at]))
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        format!("{:032x}", u128::from_be_bytes(key.0))
    }
}

impl TryFrom<String> for Key {
    type Error = Error;

    fn try_from(hex: String) -> Result<Self, Error> {
        match u128::from_str_radix(&hex, 16) {
            Ok(number) if hex.len() == 32 => Ok(Self(number.to_be_bytes())),
            _ => Err(Error::Invalid("expected a key of 32 hex digits".into())),
        }
    }
}

/// An episode as it is proposed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draft {
    /// What was wanted.
    pub goal: String,
    /// What was done.
    pub decision: String,
    /// What came of it.
    pub outcome: String,
    /// Its labels.
    pub tags: Vec<String>,
    /// The workspace's slots at the time; may be empty.
    pub snapshot: Vec<f32>,
    /// The deduplication key. A draft without one is never treated as a repeat.
    pub key: Option<Key>,
}

/// Where an episode's text came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// It was proposed or imported.
    #[default]
    Episode,
    /// Its outcome holds sentences of episodes that were folded away.
    Summary,
}

/// Something that happened. It serialises without its snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Episode {
    /// Increases with each episode stored, and is never reused. It is 0 before the episode is
    /// stored.
    pub id: i64,
    /// Seconds since 1970.
    pub time: i64,
    /// An episode proper, or a summary.
    pub kind: Kind,
    /// What was wanted.
    pub goal: String,
    /// What was done.
    pub decision: String,
    /// What came of it.
    pub outcome: String,
    /// Its labels.
    pub tags: Vec<String>,
    /// The importance that the policy gave it on admission.
    pub importance: f32,
    /// Times that it was recalled.
    pub recalls: u32,
    /// The episode that replaced it, which may be gone since. No search finds a superseded one.
    pub superseded_by: Option<i64>,
    /// The workspace's slots at the time. Only what a search returns has them loaded.
    #[serde(skip)]
    pub snapshot: Vec<f32>,
}

impl Episode {
    /// The goal, decision and outcome that are not blank, each on its line. Searches match this.
    pub fn text(&self) -> String {
        let parts = [&self.goal, &self.decision, &self.outcome].map(|part| part.trim());
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
    }

    /// The time since it was stored.
    pub fn age_seconds(&self) -> u64 {
        u64::try_from(now().saturating_sub(self.time)).unwrap_or(0)
    }
}

impl From<Draft> for Episode {
    fn from(Draft { goal, decision, outcome, tags, mut snapshot, key: _ }: Draft) -> Self {
        // Drop a snapshot that is not finite, because a JSON export could not hold it.
        if !snapshot.iter().all(|value| value.is_finite()) {
            snapshot.clear();
        }
        Self { time: now(), goal, decision, outcome, tags, snapshot, ..Self::default() }
    }
}

/// Seconds since 1970.
pub(crate) fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64)
}
