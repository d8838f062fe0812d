//! The host values behind the WIT resources: episodes, hits and messages.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::exact::float;

/// Something that happened, as a memory policy sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Episode {
    /// `user`, `assistant` or `tool`; none for a controller's note or a summary.
    #[serde(default)]
    pub role: Option<String>,
    /// The speaker's name.
    #[serde(default)]
    pub name: Option<String>,
    /// When it was said, in seconds since 1970.
    #[serde(default)]
    pub time: i64,
    /// Whether it carries on the message of the episode before it.
    #[serde(default)]
    pub continues: bool,
    /// What was wanted.
    pub goal: String,
    /// What was done.
    pub decision: String,
    /// What came of it.
    pub outcome: String,
    /// Its labels.
    pub tags: Vec<String>,
    /// The time since it was said.
    pub age_seconds: u64,
    /// Times that it was recalled.
    pub recalls: u32,
    /// The importance that the policy gave it on admission.
    #[serde(with = "float")]
    pub importance: f32,
}

/// A stored episode that a search found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hit {
    /// What was found.
    pub episode: Arc<Episode>,
    /// What was searched for.
    pub cue: String,
    /// The cosine similarity of the cue and the episode.
    #[serde(with = "float")]
    pub similarity: f32,
    /// The share of the cue's terms that the episode holds.
    #[serde(with = "float")]
    pub overlap: f32,
    /// The host's own judgement of it, from 0 to 1.
    #[serde(default, with = "float")]
    pub relevance: f32,
}

/// How to store an episode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    /// A finite number.
    #[serde(with = "float")]
    pub importance: f32,
    /// Indices of the nearest episodes that are no longer to be recalled.
    pub supersedes: Vec<u32>,
}

/// An `episode` handle.
pub struct EpisodeResource(pub(crate) Arc<Episode>);

/// A `hit` handle.
pub struct HitResource(pub(crate) Hit);

/// A `message` handle: an index into the conversation. One past the end is the reply.
pub struct MessageIndex(pub(crate) usize);
