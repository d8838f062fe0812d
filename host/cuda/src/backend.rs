//! The backend: a model's shards, run one after another.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ws_core::{
    Backend, BackendError, BackendInfo, BackendOptions, BatchEntry, CacheKind, Encoder, GpuInfo,
    Output, PageId, PoolSizes, SamplingMetadata, SpilledPage, Token, WorkspaceOutput,
};
use ws_cpu::CpuExperts;
use ws_model::Weights;

use crate::driver::Result;
use crate::host_workspace;
use crate::pages::{HostPage, PageRef};
use crate::placement::{self, CudaOptions};
use crate::shard::Shard;

/// A model on one or more GPUs.
pub struct CudaBackend {
    info: BackendInfo,
    /// At least one.
    pub(crate) shards: Vec<Shard>,
}

fn no_such(what: &str) -> BackendError {
    BackendError::Unsupported(format!("there is no such {what}"))
}

impl CudaBackend {
    /// Copies the weights to the devices, and compiles every kernel that a step can need.
    pub fn new(weights: &Weights, options: BackendOptions, cuda: CudaOptions) -> Result<Self> {
        let mut parts = placement::split(&weights.spec, &cuda)?;
        let device =
            parts.iter().map(|part| part.gpu.name.as_str()).collect::<Vec<_>>().join(" + ");
        let mut info = BackendInfo {
            spec: weights.spec.clone(),
            options,
            pools: PoolSizes::default(),
            device,
            gpu: None,
        };
        info.pools = placement::plan(weights, &info, &mut parts, &cuda)?;
        let offloaded: Vec<_> =
            parts.iter().flat_map(|part| part.layers.clone().take(part.offload.layers)).collect();
        let experts =
            (!offloaded.is_empty()).then(|| CpuExperts::new(weights, &offloaded, cuda.cpu));
        let experts = experts.transpose()?.map(Arc::new);
        let on_host = cuda.workspace_on_host || parts.len() > 1;
        let shards = parts.into_iter().map(|part| {
            Shard::new(weights, &info, part, experts.clone(), cuda.copy_chunk_bytes, on_host)
        });
        let shards = shards.collect::<Result<Vec<_>>>()?;

        let (version, mut cards) = (shards[0].gpu.driver_version, HashMap::new());
        for shard in &shards {
            shard.gpu.bind()?;
            cards.insert(shard.gpu.ordinal(), shard.gpu.memory()?.1);
        }
        info.gpu = Some(GpuInfo {
            sm: shards[0].gpu.chip.sm,
            cuda_version: format!("{}.{}", version / 1000, version % 1000 / 10),
            bytes_used: shards.iter().map(|shard| shard.memory.bytes()).sum(),
            bytes_total: cards.values().sum(),
            cpu_experts: offloaded.len(),
        });
        Ok(Self { info, shards })
    }

    /// The shard that has the LM head.
    fn last(&mut self) -> &mut Shard {
        let last = self.shards.len() - 1;
        &mut self.shards[last]
    }
}

impl Backend for CudaBackend {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    fn forward(&mut self, batch: &[BatchEntry<'_>]) -> Result<()> {
        let hosted =
            self.info.options.workspace.as_deref().filter(|_| self.shards[0].planner.on_host);
        if let Some(workspace) = hosted {
            host_workspace::send_projections(workspace, batch, &self.shards)?;
        }
        let (mut handed_over, last) = (None, self.shards.len() - 1);
        for (index, shard) in self.shards.iter_mut().enumerate() {
            let (shape, residual) = (shard.upload_batch(batch)?, shard.planner.buffers.residual);
            if let Some(from) = handed_over.replace(residual) {
                shard.gpu.copy(from, residual, shape.tokens * self.info.spec.hidden_size * 4)?;
            }
            shard.forward(shape)?;
            if index < last {
                shard.gpu.synchronize()?;
            }
        }
        if let Some(workspace) = hosted {
            host_workspace::read(workspace, batch, &mut self.shards)?;
        }
        Ok(())
    }

    fn sample(&mut self, rules: &[SamplingMetadata]) -> Result<Vec<Output>> {
        self.last().sample(rules)
    }

    fn top(&mut self, output: usize, count: usize) -> Result<Vec<(Token, f32)>> {
        let shard = self.last();
        shard.readback.top(&shard.planner, &shard.kernels, output, count)
    }

    fn residual(&mut self, output: usize, hook: usize) -> Result<Vec<f32>> {
        let layer = self.info.options.hooked_layers.get(hook).ok_or_else(|| no_such("hook"))?;
        let shard = self
            .shards
            .iter_mut()
            .find(|shard| shard.planner.layers.contains(layer))
            .ok_or_else(|| no_such("layer"))?;
        shard.readback.residual(&shard.planner, output, hook)
    }

    fn workspace_output(&mut self, output: usize) -> Result<WorkspaceOutput> {
        self.shards[0].workspace_outputs.take(output).ok_or_else(|| no_such("reading"))
    }

    fn reading(&mut self, index: usize) -> Result<&[f32]> {
        let found = self.shards.iter_mut().find_map(|shard| shard.taps.reading(index));
        found.ok_or_else(|| no_such("reading"))
    }

    fn unembed(&mut self, rows: &[f32]) -> Result<Vec<f32>> {
        self.last().unembed(rows)
    }

    fn encode(&mut self, encoder: &Arc<Encoder>, rows: &[f32]) -> Result<Vec<f32>> {
        let shard = self.last();
        shard.encoders.encode(&shard.gpu, &shard.kernels, encoder, rows)
    }

    fn clamped_entries(&mut self) -> Vec<usize> {
        let seqs: BTreeSet<usize> =
            self.shards.iter_mut().flat_map(Shard::clamped_entries).collect();
        seqs.into_iter().collect()
    }

    fn move_pages(
        &mut self,
        pool: CacheKind,
        moves: &[(PageId, PageId)],
        shift: i32,
    ) -> Result<()> {
        self.shards.iter().try_for_each(|shard| {
            moves.iter().try_for_each(|&(from, to)| {
                shard.copy_page(pool, PageRef::Device(from), PageRef::Device(to), shift)
            })
        })
    }

    fn spill(&mut self, pool: CacheKind, page: PageId) -> Result<SpilledPage> {
        let copy = |shard: &Shard| {
            shard.gpu.bind()?;
            let copy = shard.planner.pools[pool as usize].host_page(&shard.gpu)?;
            shard.copy_page(pool, PageRef::Device(page), PageRef::Host(&copy), 0).map(|()| copy)
        };
        let copies = self.shards.iter().map(copy).collect::<Result<Vec<HostPage>>>()?;
        let bytes = copies.iter().map(|copy| copy.bytes).sum();
        Ok(SpilledPage { pool, bytes, contents: Box::new(copies) })
    }

    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<()> {
        let copies = spilled
            .contents
            .downcast_ref::<Vec<HostPage>>()
            .ok_or_else(|| no_such("spilled page"))?;
        self.shards.iter().zip(copies).try_for_each(|(shard, copy)| {
            shard.copy_page(spilled.pool, PageRef::Host(copy), PageRef::Device(page), 0)
        })
    }
}
