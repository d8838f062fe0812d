//! The imports of memory policies, which read episodes and hits through borrowed handles.

use std::sync::Arc;

use wasmtime::Result;
use wasmtime::component::Resource;

use crate::bindings::ws::host::episodes;
use crate::resources::{Episode, EpisodeResource, Hit, HitResource};
use crate::state::State;

impl State {
    fn read_episode(&mut self, handle: &Resource<EpisodeResource>) -> Result<Arc<Episode>> {
        self.meter.call(0)?;
        Ok(self.table.get(handle)?.0.clone())
    }

    fn read_hit(&mut self, handle: &Resource<HitResource>) -> Result<&Hit> {
        self.meter.call(0)?;
        Ok(&self.table.get(handle)?.0)
    }

    fn copy(&mut self, text: &str) -> Result<String> {
        self.meter.charge(text.len()).map(|()| text.into())
    }
}

impl episodes::Host for State {}

impl episodes::HostEpisode for State {
    fn goal(&mut self, handle: Resource<EpisodeResource>) -> Result<String> {
        let episode = self.read_episode(&handle)?;
        self.copy(&episode.goal)
    }

    fn decision(&mut self, handle: Resource<EpisodeResource>) -> Result<String> {
        let episode = self.read_episode(&handle)?;
        self.copy(&episode.decision)
    }

    fn outcome(&mut self, handle: Resource<EpisodeResource>) -> Result<String> {
        let episode = self.read_episode(&handle)?;
        self.copy(&episode.outcome)
    }

    fn tags(&mut self, handle: Resource<EpisodeResource>) -> Result<Vec<String>> {
        let episode = self.read_episode(&handle)?;
        episode.tags.iter().map(|tag| self.copy(tag)).collect()
    }

    fn role(&mut self, handle: Resource<EpisodeResource>) -> Result<Option<String>> {
        let episode = self.read_episode(&handle)?;
        episode.role.as_deref().map(|role| self.copy(role)).transpose()
    }

    fn name(&mut self, handle: Resource<EpisodeResource>) -> Result<Option<String>> {
        let episode = self.read_episode(&handle)?;
        episode.name.as_deref().map(|name| self.copy(name)).transpose()
    }

    fn time(&mut self, handle: Resource<EpisodeResource>) -> Result<i64> {
        Ok(self.read_episode(&handle)?.time)
    }

    fn continues(&mut self, handle: Resource<EpisodeResource>) -> Result<bool> {
        Ok(self.read_episode(&handle)?.continues)
    }

    fn age_seconds(&mut self, handle: Resource<EpisodeResource>) -> Result<u64> {
        Ok(self.read_episode(&handle)?.age_seconds)
    }

    fn recalls(&mut self, handle: Resource<EpisodeResource>) -> Result<u32> {
        Ok(self.read_episode(&handle)?.recalls)
    }

    fn importance(&mut self, handle: Resource<EpisodeResource>) -> Result<f32> {
        Ok(self.read_episode(&handle)?.importance)
    }

    fn drop(&mut self, handle: Resource<EpisodeResource>) -> Result<()> {
        self.table.delete(handle)?;
        Ok(())
    }
}

impl episodes::HostHit for State {
    fn episode(&mut self, handle: Resource<HitResource>) -> Result<Resource<EpisodeResource>> {
        let episode = self.read_hit(&handle)?.episode.clone();
        Ok(self.table.push(EpisodeResource(episode))?)
    }

    fn cue(&mut self, handle: Resource<HitResource>) -> Result<String> {
        let cue = self.table.get(&handle)?.0.cue.clone();
        self.return_text(cue)
    }

    fn similarity(&mut self, handle: Resource<HitResource>) -> Result<f32> {
        Ok(self.read_hit(&handle)?.similarity)
    }

    fn overlap(&mut self, handle: Resource<HitResource>) -> Result<f32> {
        Ok(self.read_hit(&handle)?.overlap)
    }

    fn relevance(&mut self, handle: Resource<HitResource>) -> Result<f32> {
        Ok(self.read_hit(&handle)?.relevance)
    }

    fn drop(&mut self, handle: Resource<HitResource>) -> Result<()> {
        self.table.delete(handle)?;
        Ok(())
    }
}
