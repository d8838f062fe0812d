//! Which layers go on which device, and whether they fit. Nothing is loaded until they all do.

use std::ops::Range;
use std::sync::Arc;

use ws_core::{BackendError, BackendInfo, CacheKind, ModelSpec, PAGE_TOKENS, PoolSizes};
use ws_cpu::CpuOptions;
use ws_model::Weights;

use crate::arena::Arena;
use crate::driver::{self, Gpu, Identity, Result};
use crate::loras;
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
/// And until there is room for this many recurrent states.
const WANTED_STATES: usize = 24;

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
    /// The longest sequence that will be served, if that is not the model's.
    pub context_length: Option<usize>,
    /// How the CPU runs those experts.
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
            context_length: None,
            cpu: CpuOptions::default(),
            workspace_on_host: false,
            portable_kernels: false,
        }
    }
}

/// Consecutive layers on one device.
#[derive(Clone)]
pub struct ShardPlan {
    pub gpu: Arc<Gpu>,
    pub chip: Chip,
    pub layers: Range<usize>,
    pub offload: Offload,
    available: u64,
}

impl ShardPlan {
    /// What is left for LoRAs, once the model has `taken` its bytes.
    pub fn spare_bytes(&self, info: &BackendInfo, taken: u64) -> u64 {
        self.available.saturating_sub(taken + reserve(info))
    }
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
            offload: Offload::default(),
            available,
        })
    };
    shards.iter().map(part).collect()
}

/// Decides what each device leaves in host memory, and sizes the pools.
pub fn plan(
    weights: &Weights,
    info: &BackendInfo,
    parts: &mut [ShardPlan],
    cuda: &CudaOptions,
) -> Result<PoolSizes> {
    let most = if weights.spec.experts > 1 { weights.layers.len() } else { 0 };
    if let Some(layers) = cuda.cpu_experts.filter(|&layers| layers > most) {
        return Err(BackendError::Unsupported(format!(
            "model.cpu_experts: this model has {most} layers with experts, found {layers}"
        )));
    }
    let mut arena = Arena::dry_run();
    for part in parts.iter_mut() {
        let own = |layers: usize| layers.min(part.layers.end).saturating_sub(part.layers.start);
        part.offload = match cuda.cpu_experts {
            Some(layers) => Offload { layers: own(layers), is_pinned: false, tables: layers > 0 },
            None => least_offload(weights, info, part, own(most), cuda.context_length)?,
        };
        let pinned = Offload { is_pinned: true, ..part.offload };
        DeviceModel::upload(&mut arena, weights, part.layers.clone(), pinned)?;
    }
    // The CPU rounds in another way, so a deterministic model leaves it every step.
    let is_pinned = !info.options.deterministic && arena.pinned_bytes() <= host_bytes() / 5 * 2;
    parts.iter_mut().for_each(|part| part.offload.is_pinned = is_pinned);
    plan_pools(weights, info, parts)
}

/// The least that leaves pools large enough to serve with, or else as large as they can be.
fn least_offload(
    weights: &Weights,
    info: &BackendInfo,
    part: &ShardPlan,
    most_layers: usize,
    context_length: Option<usize>,
) -> Result<Offload> {
    let pools = |offload| plan_pools(weights, info, &[ShardPlan { offload, ..part.clone() }]);
    let offloading = |layers| Offload { layers, is_pinned: false, tables: true };
    let roomiest = pools(offloading(most_layers))?;
    let tokens = context_length.unwrap_or(weights.spec.context_length).min(WANTED_TOKENS);
    let windows = 2 * weights.spec.window.min(tokens) + info.options.max_step_tokens;
    let wanted = [tokens.div_ceil(PAGE_TOKENS), windows.div_ceil(PAGE_TOKENS), WANTED_STATES];
    let suffices = |pools: PoolSizes| {
        let mut kinds = CacheKind::ALL.into_iter().zip(wanted);
        kinds.all(|(kind, wanted)| pools.of(kind) >= wanted.min(roomiest.of(kind)))
    };
    let is_enough = |offload| pools(offload).is_ok_and(suffices);
    if is_enough(Offload::default()) {
        return Ok(Offload::default());
    }
    let counts: Vec<_> = (0..most_layers).collect();
    Ok(offloading(counts.partition_point(|&layers| !is_enough(offloading(layers)))))
}

/// The host memory that this process could still take.
fn host_bytes() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    system.available_memory().min(limit)
}

/// What is allocated on first use, besides LoRAs: each output's logit bias is the largest part.
fn reserve(info: &BackendInfo) -> u64 {
    let settings = info.options.max_outputs() * (info.spec.vocab_size * 8).next_power_of_two();
    RESERVE_BYTES + settings as u64
}

/// Sizes the pools. Every device has every page, for its own layers, so the tightest one decides.
fn plan_pools(weights: &Weights, info: &BackendInfo, parts: &[ShardPlan]) -> Result<PoolSizes> {
    let (spec, options) = (&weights.spec, &info.options);
    let fit = |part: &ShardPlan, what: &str, needed: u64| match needed <= part.available {
        true => Ok(()),
        false => {
            Err(BackendError::OutOfMemory { what: what.into(), needed, available: part.available })
        }
    };
    let needs = |part: &ShardPlan, pools| -> Result<u64> {
        let (mut arena, info) = (Arena::dry_run(), BackendInfo { pools, ..info.clone() });
        Planner::new(&mut arena, weights, &info, part.chip, part.layers.clone(), part.offload)?;
        let scratch: usize = loras::scratch_bytes(&info).iter().sum();
        let share = options.lora_bytes / spec.layers.len() as u64 * part.layers.len() as u64;
        let loras = if options.lora_bytes > 0 { share + scratch as u64 } else { 0 };
        Ok(arena.bytes() + reserve(&info) + loras)
    };

    let mut pools =
        PoolSizes::plan(spec, options, options.kv_bytes.unwrap_or(u64::MAX / 2), KV_VALUE_BYTES);
    // Kernels number cache entries with 31 bits.
    pools.full = pools.full.min(i32::MAX as usize / PAGE_TOKENS / spec.kv_heads);
    for part in parts {
        let mut arena = Arena::dry_run();
        DeviceModel::upload(&mut arena, weights, part.layers.clone(), part.offload)?;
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
