//! Memory policies, and the episodes that they are lent.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wasmtime::Result;
use wasmtime::component::Resource;
use ws_core::policy::Fault;

use crate::bindings::ws::host::episodes;
use crate::call::{Export, Outcome};
use crate::exact::float;
use crate::instance::Instance;
use crate::state::State;

/// Something that happened, as a memory policy sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Episode {
    /// What was wanted.
    pub goal: String,
    /// What was done.
    pub decision: String,
    /// What came of it.
    pub outcome: String,
    /// Its labels.
    pub tags: Vec<String>,
    /// Since it was stored.
    pub age_seconds: u64,
    /// Times that it was recalled.
    pub recalls: u32,
    /// As it was admitted.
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
    /// Of the cue and the episode.
    #[serde(with = "float")]
    pub similarity: f32,
    /// The share of the cue's exact terms that the episode holds.
    #[serde(with = "float")]
    pub overlap: f32,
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

/// A started memory policy. Its calls block, and each has a step's budget.
pub struct MemoryPolicy(pub(crate) Instance);

impl MemoryPolicy {
    /// How to store `proposed`, given the stored episodes most like it; none drops it.
    pub fn admit(
        &mut self,
        proposed: Episode,
        nearest: Vec<Hit>,
    ) -> Result<Option<Admission>, Fault> {
        match self.0.invoke(&Export::Admit { proposed, nearest }) {
            Outcome::Admission(admission) => Ok(admission),
            other => Err(other.into_fault()),
        }
    }

    /// How much a hit is wanted; 0 leaves it out.
    pub fn weigh(&mut self, found: Hit) -> Result<f32, Fault> {
        self.score(&Export::Weigh(found))
    }

    /// How much an episode is worth keeping.
    pub fn worth(&mut self, stored: Episode) -> Result<f32, Fault> {
        self.score(&Export::Worth(stored))
    }

    fn score(&mut self, export: &Export) -> Result<f32, Fault> {
        match self.0.invoke(export) {
            Outcome::Score(score) => Ok(score.0),
            other => Err(other.into_fault()),
        }
    }
}

/// An `episode` handle.
pub struct LentEpisode(pub(crate) Arc<Episode>);

/// A `hit` handle.
pub struct LentHit(pub(crate) Hit);

impl State {
    fn lent_episode(&mut self, handle: &Resource<LentEpisode>) -> Result<Arc<Episode>> {
        self.meter.call(0)?;
        Ok(self.table.get(handle)?.0.clone())
    }

    fn lent_hit(&mut self, handle: &Resource<LentHit>) -> Result<&Hit> {
        self.meter.call(0)?;
        Ok(&self.table.get(handle)?.0)
    }

    fn copy(&mut self, text: &str) -> Result<String> {
        self.meter.charge(text.len()).map(|()| text.into())
    }
}

impl episodes::Host for State {}

impl episodes::HostEpisode for State {
    fn goal(&mut self, handle: Resource<LentEpisode>) -> Result<String> {
        let episode = self.lent_episode(&handle)?;
        self.copy(&episode.goal)
    }

    fn decision(&mut self, handle: Resource<LentEpisode>) -> Result<String> {
        let episode = self.lent_episode(&handle)?;
        self.copy(&episode.decision)
    }

    fn outcome(&mut self, handle: Resource<LentEpisode>) -> Result<String> {
        let episode = self.lent_episode(&handle)?;
        self.copy(&episode.outcome)
    }

    fn tags(&mut self, handle: Resource<LentEpisode>) -> Result<Vec<String>> {
        let episode = self.lent_episode(&handle)?;
        episode.tags.iter().map(|tag| self.copy(tag)).collect()
    }

    fn age_seconds(&mut self, handle: Resource<LentEpisode>) -> Result<u64> {
        Ok(self.lent_episode(&handle)?.age_seconds)
    }

    fn recalls(&mut self, handle: Resource<LentEpisode>) -> Result<u32> {
        Ok(self.lent_episode(&handle)?.recalls)
    }

    fn importance(&mut self, handle: Resource<LentEpisode>) -> Result<f32> {
        Ok(self.lent_episode(&handle)?.importance)
    }

    fn drop(&mut self, handle: Resource<LentEpisode>) -> Result<()> {
        self.table.delete(handle)?;
        Ok(())
    }
}

impl episodes::HostHit for State {
    fn episode(&mut self, handle: Resource<LentHit>) -> Result<Resource<LentEpisode>> {
        let episode = self.lent_hit(&handle)?.episode.clone();
        Ok(self.table.push(LentEpisode(episode))?)
    }

    fn cue(&mut self, handle: Resource<LentHit>) -> Result<String> {
        let cue = self.table.get(&handle)?.0.cue.clone();
        self.give(cue)
    }

    fn similarity(&mut self, handle: Resource<LentHit>) -> Result<f32> {
        Ok(self.lent_hit(&handle)?.similarity)
    }

    fn overlap(&mut self, handle: Resource<LentHit>) -> Result<f32> {
        Ok(self.lent_hit(&handle)?.overlap)
    }

    fn drop(&mut self, handle: Resource<LentHit>) -> Result<()> {
        self.table.delete(handle)?;
        Ok(())
    }
}
