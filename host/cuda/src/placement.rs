//! Which layers go on which device, and whether they fit. Nothing is loaded until they all do.

use std::ops::Range;
use std::sync::Arc;

use ws_core::{
    BackendError, BackendInfo, BackendOptions, CacheKind, ModelSpec, PAGE_TOKENS, PoolSizes,
};
use ws_model::Weights;

use crate::arena::Arena;
use crate::driver::{Chip, Gpu, Result};
use crate::model::DeviceModel;
use crate::pages::KV_VALUE_BYTES;
use crate::pass::Planner;
use crate::{CudaOptions, check_gpu};

/// Left free for kernels and graphs.
const RESERVE_BYTES: u64 = 256 << 20;
/// The least KV that is worth starting with.
const MIN_KV_BYTES: u64 = 64 << 20;

/// Consecutive layers on one device.
pub struct Part {
    pub gpu: Arc<Gpu>,
    pub chip: Chip,
    pub layers: Range<usize>,
    available: u64,
}

pub fn split(spec: &ModelSpec, cuda: &CudaOptions) -> Result<Vec<Part>> {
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
    let mut first = 0;
    let part = |&(ordinal, count): &(usize, usize)| {
        check_gpu(ordinal, Some(spec))?;
        let gpu = Gpu::open(ordinal)?;
        let sharing = shards.iter().filter(|shard| shard.0 == ordinal).count() as u64;
        let available = gpu.memory()?.0.min(cuda.vram_limit_bytes.unwrap_or(u64::MAX)) / sharing;
        first += count;
        Ok(Part {
            chip: if cuda.portable_kernels { gpu.chip.portable() } else { gpu.chip },
            gpu,
            layers: first - count..first,
            available,
        })
    };
    shards.iter().map(part).collect()
}

/// Sizes the pools. Every device has every page, for its own layers, so the tightest one decides.
pub fn plan_pools(weights: &Weights, info: &BackendInfo, parts: &[Part]) -> Result<PoolSizes> {
    let (spec, options): (_, &BackendOptions) = (&weights.spec, &info.options);
    let fit = |part: &Part, what: &str, needed: u64| match needed <= part.available {
        true => Ok(()),
        false => {
            Err(BackendError::OutOfMemory { what: what.into(), needed, available: part.available })
        }
    };
    let needs = |part: &Part, pools| -> Result<u64> {
        let (mut arena, info) = (Arena::dry_run(), BackendInfo { pools, ..info.clone() });
        Planner::new(&mut arena, weights, &info, part.chip, part.layers.clone())?;
        // Each sequence's settings are allocated when they are first used; offsets are the largest.
        let settings = options.max_sequences * (spec.vocab_size * 8).next_power_of_two();
        Ok(arena.bytes() + RESERVE_BYTES + settings as u64)
    };

    let mut pools =
        PoolSizes::plan(spec, options, options.kv_bytes.unwrap_or(u64::MAX / 2), KV_VALUE_BYTES);
    // Kernels number cache entries with 31 bits.
    pools.full = pools.full.min(i32::MAX as usize / PAGE_TOKENS / spec.kv_heads);
    for part in parts {
        let mut arena = Arena::dry_run();
        DeviceModel::cache_index(&mut arena, weights, part.layers.clone())?;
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
