//! Which layers go on which device, and whether they fit. Nothing is loaded until they all do.

use std::ops::Range;
use std::sync::Arc;

use ws_core::{BackendError, BackendInfo, CacheKind, ModelSpec, PAGE_TOKENS, PoolSizes};
use ws_cpu::CpuOptions;
use ws_model::Weights;

use crate::arena::Arena;
use crate::driver::{self, Gpu, Identity, Result};
use crate::model::{DeviceModel, Offload};
use crate::nvrtc::Nvrtc;
use crate::pages::KV_VALUE_BYTES;
use crate::pass::Planner;
use crate::sizes;
use crate::source::Chip;

/// Left free for kernels and graphs.
const RESERVE_BYTES: u64 = 256 << 20;
/// The least KV that is worth starting with.
const MIN_KV_BYTES: u64 = 64 << 20;
/// Experts leave the device until one sequence of this length fits.
const WANTED_TOKENS: usize = 16_384;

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
    spec.map_or(Ok(()), sizes::check)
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
    /// How many first layers keep their experts in host memory. None takes the fewest that fit.
    pub cpu_experts: Option<usize>,
    /// How the CPU runs those.
    pub cpu: CpuOptions,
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
            cpu_experts: Some(0),
            cpu: CpuOptions::default(),
            workspace_on_host: false,
            portable_kernels: false,
        }
    }
}

/// Consecutive layers on one device.
pub struct ShardPlan {
    pub gpu: Arc<Gpu>,
    pub chip: Chip,
    pub layers: Range<usize>,
    available: u64,
}

pub fn split(spec: &ModelSpec, cuda: &CudaOptions) -> Result<Vec<ShardPlan>> {
    let layers = spec.layers.len();
    let shards = if cuda.shards.is_empty() { &[(cuda.ordinal, layers)][..] } else { &cuda.shards };
    let counts: Vec<_> = shards.iter().map(|shard| shard.1).collect();
    if counts.contains(&0)
        || counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count)) != Some(layers)
    {
        return Err(BackendError::Unsupported(format!(
            "model.device_map: expected counts above 0 that add up to the model's {layers} layers, found {counts:?}"
        )));
    }
    if shards.len() > 1 && (spec.shared_kv_layers > 0 || spec.layer_embedding_size > 0) {
        return Err(BackendError::Unsupported(
            "model.device_map: a model with shared KV or per-layer embeddings runs on one GPU"
                .into(),
        ));
    }
    let mut first = 0;
    let part = |&(ordinal, count): &(usize, usize)| {
        check_gpu(ordinal, Some(spec))?;
        let gpu = Gpu::open(ordinal)?;
        let sharing = shards.iter().filter(|shard| shard.0 == ordinal).count() as u64;
        let available = gpu.memory()?.0.min(cuda.vram_limit_bytes.unwrap_or(u64::MAX)) / sharing;
        first += count;
        Ok(ShardPlan {
            chip: if cuda.portable_kernels { gpu.chip.portable() } else { gpu.chip },
            gpu,
            layers: first - count..first,
            available,
        })
    };
    shards.iter().map(part).collect()
}

/// Decides which experts stay in host memory, and sizes the pools.
pub fn plan(
    weights: &Weights,
    info: &BackendInfo,
    parts: &[ShardPlan],
    cpu_experts: Option<usize>,
) -> Result<(PoolSizes, Offload)> {
    let spec = &weights.spec;
    let most = if spec.experts > 1 { spec.layers.len() } else { 0 };
    let pools = |layers| plan_pools(weights, info, parts, Offload { layers, is_pinned: false });
    let layers = match cpu_experts {
        Some(layers) if layers > most => {
            return Err(BackendError::Unsupported(format!(
                "model.cpu_experts: this model has {most} layers with experts, found {layers}"
            )));
        }
        Some(layers) => layers,
        None => {
            let tokens = |pools: &PoolSizes| pools.full * PAGE_TOKENS;
            let wanted = pools(most).map(|roomiest| tokens(&roomiest).min(WANTED_TOKENS))?;
            let fits = |&layers: &usize| pools(layers).is_ok_and(|pools| tokens(&pools) >= wanted);
            (0..most).find(fits).unwrap_or(most)
        }
    };
    // The CPU rounds in another way, so a deterministic model leaves it every step.
    let is_pinned = layers > 0 && !info.options.deterministic && can_pin(weights, layers)?;
    Ok((pools(layers)?, Offload { layers, is_pinned }))
}

/// Whether host memory has ample room for a second copy of the offloaded experts.
fn can_pin(weights: &Weights, layers: usize) -> Result<bool> {
    let (mut arena, mut system) = (Arena::dry_run(), sysinfo::System::new());
    DeviceModel::upload(&mut arena, weights, 0..layers, Offload { layers, is_pinned: true })?;
    system.refresh_memory();
    let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    Ok(arena.pinned_bytes() <= system.available_memory().min(limit) / 5 * 2)
}

/// Sizes the pools. Every device has every page, for its own layers, so the tightest one decides.
fn plan_pools(
    weights: &Weights,
    info: &BackendInfo,
    parts: &[ShardPlan],
    offload: Offload,
) -> Result<PoolSizes> {
    let (spec, options) = (&weights.spec, &info.options);
    let fit = |part: &ShardPlan, what: &str, needed: u64| match needed <= part.available {
        true => Ok(()),
        false => {
            Err(BackendError::OutOfMemory { what: what.into(), needed, available: part.available })
        }
    };
    let needs = |part: &ShardPlan, pools| -> Result<u64> {
        let (mut arena, info) = (Arena::dry_run(), BackendInfo { pools, ..info.clone() });
        Planner::new(&mut arena, weights, &info, part.chip, part.layers.clone(), offload)?;
        // Each output's settings are allocated on first use. The logit bias is the largest.
        let settings = options.max_outputs() * (spec.vocab_size * 8).next_power_of_two();
        Ok(arena.bytes() + RESERVE_BYTES + settings as u64)
    };

    let mut pools =
        PoolSizes::plan(spec, options, options.kv_bytes.unwrap_or(u64::MAX / 2), KV_VALUE_BYTES);
    // Kernels number cache entries with 31 bits.
    pools.full = pools.full.min(i32::MAX as usize / PAGE_TOKENS / spec.kv_heads);
    for part in parts {
        let mut arena = Arena::dry_run();
        DeviceModel::upload(&mut arena, weights, part.layers.clone(), offload)?;
        fit(part, "the weights", arena.bytes())?;
        if options.kv_bytes.is_none() {
            let own = spec.with_layers(part.layers.clone());
            let budget = part.available.saturating_sub(needs(part, PoolSizes::default())?) / 10 * 9;
            let most = PoolSizes::plan(&own, options, budget.max(MIN_KV_BYTES), KV_VALUE_BYTES);
            for (kind, size, most) in [
                (CacheKind::Full, &mut pools.full, most.full),
                (CacheKind::Window, &mut pools.window, most.window),
                (CacheKind::State, &mut pools.state, most.state),
            ] {
                *size = if own.layers.contains(&kind) { most.min(*size) } else { *size };
            }
        }
    }
    for part in parts {
        fit(part, "the weights, the working buffers and the KV pool", needs(part, pools)?)?;
    }
    pools.check(spec)?;
    Ok(pools)
}
