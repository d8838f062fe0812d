//! Where a step's time goes.

use ws_core::{BatchEntry, SamplingMetadata};

use crate::CudaBackend;
use crate::driver::{Buffer, Result};
use crate::pass::Overrides;

/// One stage's share of a step.
#[derive(Clone, Debug)]
pub struct StageTime {
    /// Its name.
    pub stage: &'static str,
    /// How many times a step launches it.
    pub launches: usize,
    /// The total over those launches.
    pub microseconds: f64,
}

impl CudaBackend {
    /// Compiles the kernels that the batch needs under each set of overrides, all at once.
    pub fn prepare(&mut self, batch: &[BatchEntry<'_>], variants: &[Overrides]) -> Result<()> {
        let shard = &mut self.shards[0];
        let shape = shard.upload_batch(batch)?;
        let mut launches = Vec::new();
        for overrides in variants {
            shard.planner.overrides = overrides.clone();
            launches.extend(shard.planner.plan(shape).launches);
        }
        shard.planner.overrides.clear();
        shard.gpu.synchronize()?;
        shard.kernels.prepare(&launches)
    }

    /// Runs a step `repeats` times, and returns the first shard's stage times in the median run.
    ///
    /// Kernels overlap, so a launch is charged from when its inputs are ready until its successor's
    /// are. Those spans add up to the step; only the last launch's is unknown, and left out.
    pub fn profile(
        &mut self,
        batch: &[BatchEntry<'_>],
        overrides: &Overrides,
        repeats: usize,
    ) -> Result<Vec<StageTime>> {
        let shard = &mut self.shards[0];
        let shape = shard.upload_batch(batch)?;
        shard.planner.overrides = overrides.clone();
        let mut launches = shard.planner.plan(shape).launches;
        shard.planner.overrides.clear();
        let rules = SamplingMetadata { temperature: 1.0, ..SamplingMetadata::default() };
        let samples = batch.iter().filter(|entry| entry.samples).count();
        launches.extend(shard.upload_rules(&vec![rules; samples])?);
        shard.kernels.prepare(&launches)?;
        let buffer = Buffer::new(&shard.gpu, 8 * launches.len())?;
        let graph = shard.gpu.capture(|| shard.kernels.queue(&launches, Some(buffer.address)))?;
        let mut runs = vec![vec![0u64; launches.len()]; repeats.max(1)];
        for stamps in &mut runs {
            graph.launch()?;
            shard.gpu.download(buffer.address, stamps)?;
        }
        runs.sort_by_key(|stamps| stamps[stamps.len() - 1].saturating_sub(stamps[0]));

        let mut stages: Vec<StageTime> = Vec::new();
        for (launch, span) in launches.iter().zip(runs[runs.len() / 2].windows(2)) {
            let microseconds = span[1].saturating_sub(span[0]) as f64 / 1e3;
            match stages.iter_mut().find(|known| known.stage == launch.stage) {
                Some(known) => {
                    known.launches += 1;
                    known.microseconds += microseconds;
                }
                None => stages.push(StageTime { stage: launch.stage, launches: 1, microseconds }),
            }
        }
        Ok(stages)
    }
}
