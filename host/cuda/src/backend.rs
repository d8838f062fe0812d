//! Loading a model onto a GPU, and running steps on it.

use std::collections::HashMap;
use std::sync::Arc;

use ws_model::{
    Backend, BackendError, BackendInfo, BackendOptions, GpuInfo, Output, PAGE_TOKENS, PoolSizes,
    Row, Token, Weights,
};

use crate::arena::Arena;
use crate::batch::{Batch, Shape};
use crate::buffers::{Buffers, KV_VALUE_BYTES, place_caches};
use crate::driver::{self, Gpu, Graph, Pinned, Result};
use crate::kernels::Kernels;
use crate::model::DeviceModel;
use crate::nvrtc::Nvrtc;
use crate::pass::{Overrides, Planner};
use crate::readback::Readback;
use crate::source::Target;

/// Left free for kernels, graphs and guests' settings.
const RESERVE_BYTES: u64 = 256 << 20;
/// The least KV that is worth starting with.
const MIN_KV_BYTES: u64 = 64 << 20;

/// How many GPUs can be used. The error says what is missing.
pub fn device_count() -> Result<usize> {
    let count = driver::device_count()?;
    Nvrtc::get()?;
    Ok(count)
}

/// Which GPU to use, and how.
#[derive(Clone, Debug)]
pub struct CudaOptions {
    /// The device's number.
    pub ordinal: usize,
    /// The size of each copy of weights to the device.
    pub copy_chunk_bytes: usize,
    /// Acts as if no more than this were free.
    pub vram_limit_bytes: Option<u64>,
    /// Uses only the instructions and limits of the oldest supported chips, even on Hopper.
    pub portable_kernels: bool,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self {
            ordinal: 0,
            copy_chunk_bytes: 1 << 20,
            vram_limit_bytes: None,
            portable_kernels: false,
        }
    }
}

/// A model on one GPU.
pub struct CudaBackend {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) planner: Planner,
    graphs: HashMap<Shape, Graph>,
    pub(crate) kernels: Kernels,
    batch: Batch,
    staging: Pinned<u8>,
    readback: Readback,
    _memory: Arena,
}

/// Bytes that the description of any step fits in. Shared pages are listed once for each row.
fn description_bytes(info: &BackendInfo) -> usize {
    let words_per_row = info.pools.full.min(1 << 15) + info.pools.window.min(1 << 15) + 4096;
    Shape::largest(info).layout(0).lists as usize + info.options.max_sequences * words_per_row * 4
}

/// Finds whether the model fits before anything is loaded, and sizes the pools.
fn plan_pools(weights: &Weights, options: &BackendOptions, available: u64) -> Result<PoolSizes> {
    let mut dry_run = Arena::dry_run();
    let fit = |what: &str, needed: u64| match needed <= available {
        true => Ok(()),
        false => Err(BackendError::OutOfMemory { what: what.into(), needed, available }),
    };
    DeviceModel::place(&mut dry_run, weights)?;
    fit("the weights", dry_run.bytes())?;
    Buffers::new(&mut dry_run, &weights.spec, options)?;
    let fixed = dry_run.bytes() + RESERVE_BYTES;
    let budget =
        options.kv_bytes.unwrap_or((available.saturating_sub(fixed) / 10 * 9).max(MIN_KV_BYTES));
    let mut pools = PoolSizes::plan(&weights.spec, options, budget, KV_VALUE_BYTES);
    // Kernels number cache entries with 31 bits.
    pools.full = pools.full.min(i32::MAX as usize / PAGE_TOKENS / weights.spec.kv_heads);
    fit(
        "the weights, the working buffers and the KV pool",
        fixed + pools.bytes(&weights.spec, KV_VALUE_BYTES),
    )?;
    Ok(pools)
}

impl CudaBackend {
    /// Copies the weights to the device, and compiles every kernel that a step can need.
    pub fn new(weights: &Weights, options: BackendOptions, cuda: CudaOptions) -> Result<Self> {
        Nvrtc::get()?;
        let gpu = Gpu::open(cuda.ordinal)?;
        if gpu.chip.sm < 80 {
            return Err(BackendError::Unavailable(format!(
                "{} has compute capability {}; 80 or more is needed",
                gpu.name, gpu.chip.sm
            )));
        }
        let chip = if cuda.portable_kernels { gpu.chip.portable() } else { gpu.chip };
        let spec = &weights.spec;
        let (free, bytes_total) = gpu.memory()?;
        let pools = plan_pools(weights, &options, free.min(cuda.vram_limit_bytes.unwrap_or(free)))?;

        let mut memory = Arena::new(&gpu, cuda.copy_chunk_bytes);
        let mut info =
            BackendInfo { spec: spec.clone(), options, pools, device: gpu.name.clone(), gpu: None };
        let model = DeviceModel::place(&mut memory, weights)?;
        let buffers = Buffers::new(&mut memory, spec, &info.options)?;
        let caches = place_caches(&mut memory, spec, pools)?;
        let description = memory.zeroed(description_bytes(&info))?;
        let cuda_version =
            format!("{}.{}", gpu.driver_version / 1000, gpu.driver_version % 1000 / 10);
        info.gpu =
            Some(GpuInfo { sm: chip.sm, cuda_version, bytes_used: memory.bytes(), bytes_total });
        let readback = Readback::new(&gpu, &info)?;
        let mut backend = Self {
            graphs: HashMap::new(),
            kernels: Kernels::new(&gpu, Target::new(spec, chip)),
            batch: Batch::default(),
            staging: Pinned::new(&gpu, description_bytes(&info))?,
            planner: Planner {
                info,
                chip,
                model,
                buffers,
                caches,
                description,
                drawn: readback.drawn_address(),
                overrides: Overrides::new(),
            },
            readback,
            gpu,
            _memory: memory,
        };
        backend.warm_up()?;
        Ok(backend)
    }

    /// Compiles and captures now, so that no request waits for either.
    fn warm_up(&mut self) -> Result<()> {
        let planner = &self.planner;
        let mut launches: Vec<_> =
            planner.every_shape().into_iter().flat_map(|shape| planner.plan(shape)).collect();
        launches.push(planner.top(1, 1, 0));
        self.kernels.prepare(&launches)?;
        for rows in 1..=planner.info.options.max_sequences {
            let shape = Shape::decode(&planner.info, rows);
            if !self.graphs.contains_key(&shape) {
                let launches = planner.plan(shape);
                self.kernels.prepare(&launches)?;
                self.graphs
                    .insert(shape, self.gpu.capture(|| self.kernels.queue(&launches, None))?);
            }
        }
        self.gpu.synchronize()
    }

    /// Sends the rows' description in one copy.
    pub(crate) fn describe(&mut self, rows: &[Row<'_>]) -> Result<Shape> {
        self.gpu.bind()?;
        let shape = self.batch.build(&self.gpu, &self.planner.info, rows)?;
        let (staging, mut length) = (self.staging.values(), 0);
        for part in self.batch.parts() {
            let room = staging.get_mut(length..length + part.len());
            room.ok_or_else(|| {
                BackendError::Unsupported("the step's page tables are too long".into())
            })?
            .copy_from_slice(part);
            length += part.len();
        }
        self.gpu.upload(self.planner.description, &staging[..length])?;
        Ok(shape)
    }
}

impl Backend for CudaBackend {
    fn info(&self) -> &BackendInfo {
        &self.planner.info
    }

    fn step(&mut self, rows: &[Row<'_>]) -> Result<Vec<Output>> {
        let shape = self.describe(rows)?;
        match self.graphs.get(&shape) {
            Some(graph) => graph.launch()?,
            None => {
                let launches = self.planner.plan(shape);
                self.kernels.prepare(&launches)?;
                self.kernels.queue(&launches, None)?;
            }
        }
        self.readback.collect(self.batch.outputs)
    }

    fn top(&mut self, output: usize, count: usize) -> Result<Vec<(Token, f32)>> {
        self.gpu.bind()?;
        self.readback.top(&self.planner, &self.kernels, output, count)
    }

    fn residual(&mut self, output: usize, hook: usize) -> Result<Vec<f32>> {
        self.gpu.bind()?;
        self.readback.residual(&self.planner, output, hook)
    }
}
