//! The backend: a model's shards, run one after another.

use std::collections::BTreeSet;

use ws_core::{
    Backend, BackendError, BackendInfo, BackendOptions, BatchEntry, CacheKind, GpuInfo, ModelSpec,
    Output, PageId, PoolSizes, SpilledPage, Token, WorkspaceOutput,
};
use ws_model::Weights;

use crate::driver::{self, Identity, Result};
use crate::nvrtc::Nvrtc;
use crate::pages::{HostPage, Place};
use crate::shard::Shard;
use crate::{hosted, model, placement};

/// Whether a GPU can be used, and for this model if there is one. The error says why not.
pub fn check_gpu(ordinal: usize, spec: Option<&ModelSpec>) -> Result<()> {
    let Identity { name, sm, driver_version } = driver::identify(ordinal)?;
    if sm < 80 {
        return Err(BackendError::Unavailable(format!(
            "{name} has compute capability {}.{}, and the kernels need 8.0 or later",
            sm / 10,
            sm % 10
        )));
    }
    Nvrtc::find(sm, driver_version)?;
    spec.map_or(Ok(()), model::check_shape)
}

/// Which GPUs to use, and how.
#[derive(Clone, Debug)]
pub struct CudaOptions {
    /// The device's number, if there are no `shards`.
    pub ordinal: usize,
    /// Splits the layers, in order: each device's number, and how many it takes.
    pub shards: Vec<(usize, usize)>,
    /// The size of each copy of weights to a device.
    pub copy_chunk_bytes: usize,
    /// Acts as if no more than this were free on each device.
    pub vram_limit_bytes: Option<u64>,
    /// Runs probes, slots and projections on the CPU. Several shards always do, since no one of
    /// them sees every hooked layer.
    pub workspace_on_host: bool,
    /// Uses only the instructions and limits of the oldest supported chips, even on Hopper.
    pub portable_kernels: bool,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self {
            ordinal: 0,
            shards: Vec::new(),
            copy_chunk_bytes: 1 << 20,
            vram_limit_bytes: None,
            workspace_on_host: false,
            portable_kernels: false,
        }
    }
}

/// A model on one or more GPUs.
pub struct CudaBackend {
    info: BackendInfo,
    /// At least one.
    pub(crate) shards: Vec<Shard>,
    /// The last step's readings with their outputs, if the workspace is on the host.
    hosted_readings: Option<Vec<(usize, WorkspaceOutput)>>,
}

fn misuse(what: &str) -> BackendError {
    BackendError::Unsupported(format!("there is no such {what}"))
}

impl CudaBackend {
    /// Copies the weights to the devices, and compiles every kernel that a step can need.
    pub fn new(weights: &Weights, options: BackendOptions, cuda: CudaOptions) -> Result<Self> {
        let parts = placement::split(&weights.spec, &cuda)?;
        let device =
            parts.iter().map(|part| part.gpu.name.as_str()).collect::<Vec<_>>().join(" + ");
        let mut info = BackendInfo {
            spec: weights.spec.clone(),
            options,
            pools: PoolSizes::default(),
            device,
            gpu: None,
        };
        info.pools = placement::plan_pools(weights, &info, &parts)?;
        let on_host = cuda.workspace_on_host || parts.len() > 1;
        let shards = parts
            .into_iter()
            .map(|part| Shard::new(weights, &info, part, cuda.copy_chunk_bytes, on_host));
        let shards = shards.collect::<Result<Vec<_>>>()?;

        let (version, mut cards) = (shards[0].gpu.driver_version, std::collections::HashMap::new());
        for shard in &shards {
            shard.gpu.bind()?;
            cards.insert(shard.gpu.ordinal(), shard.gpu.memory()?.1);
        }
        info.gpu = Some(GpuInfo {
            sm: shards[0].gpu.chip.sm,
            cuda_version: format!("{}.{}", version / 1000, version % 1000 / 10),
            bytes_used: shards.iter().map(|shard| shard.memory.bytes()).sum(),
            bytes_total: cards.values().sum(),
        });
        Ok(Self { info, shards, hosted_readings: on_host.then(Vec::new) })
    }

    /// The shard that has the head.
    fn last(&mut self) -> &mut Shard {
        let last = self.shards.len() - 1;
        &mut self.shards[last]
    }
}

impl Backend for CudaBackend {
    fn info(&self) -> &BackendInfo {
        &self.info
    }

    fn step(&mut self, rows: &[BatchEntry<'_>]) -> Result<Vec<Output>> {
        let hosted =
            self.info.options.workspace.as_deref().filter(|_| self.hosted_readings.is_some());
        if let Some(workspace) = hosted {
            hosted::send_projections(workspace, rows, &self.shards)?;
        }
        let mut handed_over = None;
        for shard in &mut self.shards {
            let (shape, residual) = (shard.describe(rows)?, shard.planner.buffers.residual);
            if let Some(from) = handed_over.replace(residual) {
                shard.gpu.copy(from, residual, shape.tokens * self.info.spec.hidden_size * 4)?;
            }
            shard.run(shape)?;
        }
        if let Some(workspace) = hosted {
            self.hosted_readings = Some(hosted::read(workspace, rows, &mut self.shards)?);
        }
        Ok(self.last().readback.outputs())
    }

    fn top(&mut self, output: usize, count: usize) -> Result<Vec<(Token, f32)>> {
        let shard = self.last();
        shard.readback.top(&shard.planner, &shard.kernels, output, count)
    }

    fn residual(&mut self, output: usize, hook: usize) -> Result<Vec<f32>> {
        let layer = self.info.options.hooked_layers.get(hook).ok_or_else(|| misuse("hook"))?;
        let shard = self
            .shards
            .iter_mut()
            .find(|shard| shard.planner.layers.contains(layer))
            .ok_or_else(|| misuse("layer"))?;
        shard.readback.residual(&shard.planner, output, hook)
    }

    fn workspace_output(&mut self, output: usize) -> Result<WorkspaceOutput> {
        let workspace_output = match &self.hosted_readings {
            Some(readings) => readings
                .iter()
                .find(|workspace_output| workspace_output.0 == output)
                .map(|workspace_output| workspace_output.1.clone()),
            None => self
                .info
                .options
                .workspace
                .as_deref()
                .map(|workspace| self.shards[0].readback.workspace_output(workspace, output)),
        };
        workspace_output.ok_or_else(|| misuse("reading"))
    }

    fn clamped_rows(&mut self) -> Vec<usize> {
        let rows: BTreeSet<usize> = self.shards.iter_mut().flat_map(Shard::clamped_rows).collect();
        rows.into_iter().collect()
    }

    fn move_pages(
        &mut self,
        pool: CacheKind,
        moves: &[(PageId, PageId)],
        shift: i32,
    ) -> Result<()> {
        self.shards.iter().try_for_each(|shard| {
            moves.iter().try_for_each(|&(from, to)| {
                shard.copy_page(pool, Place::Device(from), Place::Device(to), shift)
            })
        })
    }

    fn spill(&mut self, pool: CacheKind, page: PageId) -> Result<SpilledPage> {
        let copy = |shard: &Shard| {
            shard.gpu.bind()?;
            let copy = shard.planner.pools[pool as usize].host_page(&shard.gpu)?;
            shard.copy_page(pool, Place::Device(page), Place::Host(&copy), 0).map(|()| copy)
        };
        let copies = self.shards.iter().map(copy).collect::<Result<Vec<HostPage>>>()?;
        let bytes = self
            .shards
            .iter()
            .map(|shard| shard.planner.pools[pool as usize].host_page_bytes())
            .sum();
        Ok(SpilledPage { pool, bytes, contents: Box::new(copies) })
    }

    fn restore(&mut self, spilled: &SpilledPage, page: PageId) -> Result<()> {
        let copies = spilled
            .contents
            .downcast_ref::<Vec<HostPage>>()
            .ok_or_else(|| misuse("spilled page"))?;
        self.shards.iter().zip(copies).try_for_each(|(shard, copy)| {
            shard.copy_page(spilled.pool, Place::Host(copy), Place::Device(page), 0)
        })
    }
}
