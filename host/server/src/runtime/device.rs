//! Which device runs the model.

use std::sync::Once;

use anyhow::{Context, Result, ensure};
use ws_cpu::{CpuBackend, CpuOptions};
use ws_cuda::{CudaBackend, CudaOptions};
use ws_model::{Backend, BackendOptions, Weights};

use crate::config::{Config, Device, HooksDevice, ModelConfig, Precision};

/// Places weights on the configured device, with options of the caller's.
pub fn make_backend_with(
    weights: &Weights,
    config: &Config,
    options: BackendOptions,
) -> Result<Box<dyn Backend>> {
    let model = &config.model;
    if let Some(ordinal) = choose_gpu(model)? {
        let shards = model.shards();
        let mapped: usize = shards.iter().map(|(_, layers)| layers).sum();
        let count = weights.spec.layers.len();
        ensure!(
            shards.is_empty() || mapped == count,
            "model.device_map: expected the model's {count} layers in all, found {mapped}"
        );
        let cuda = CudaOptions {
            ordinal,
            shards,
            copy_chunk_bytes: model.copy_chunk_kib << 10,
            vram_limit_bytes: model.vram_limit_mib.map(|mib| mib << 20),
            workspace_on_host: config.hooks.device == HooksDevice::Cpu,
            ..CudaOptions::default()
        };
        return Ok(Box::new(CudaBackend::new(weights, options, cuda)?));
    }
    let precision = match model.precision {
        Precision::Fast => ws_cpu::Precision::Fast,
        Precision::F32 => ws_cpu::Precision::F32,
    };
    let cpu = CpuOptions { precision, threads: model.threads };
    Ok(Box::new(CpuBackend::new(weights.clone(), options, cpu)?))
}

/// The ordinal of the GPU to run on, or of the first of several; none means the CPU.
pub fn choose_gpu(model: &ModelConfig) -> Result<Option<usize>> {
    let shards = model.shards();
    if let Some(&(first, _)) = shards.first() {
        shards.iter().try_for_each(|&(ordinal, _)| require_gpu("model.device_map", ordinal))?;
        return Ok(Some(first));
    }
    match model.device {
        Device::Cpu => Ok(None),
        Device::Auto if model.precision == Precision::F32 => Ok(None),
        Device::Auto => {
            static EXPLAINED: Once = Once::new();
            let reason = match ws_cuda::device_count() {
                Ok(0) => "the driver lists no GPU".to_owned(),
                Ok(_) => return Ok(Some(0)),
                Err(error) => error.to_string(),
            };
            EXPLAINED.call_once(|| {
                tracing::info!(%reason, "CUDA cannot be used, so the model runs on the CPU");
            });
            Ok(None)
        }
        Device::Cuda(ordinal) => require_gpu("model.device", ordinal).map(|()| Some(ordinal)),
    }
}

fn require_gpu(key: &str, ordinal: usize) -> Result<()> {
    let count = ws_cuda::device_count().with_context(|| format!("{key}: CUDA cannot be used"))?;
    ensure!(ordinal < count, "{key}: found cuda:{ordinal}, and there are {count} GPUs");
    Ok(())
}
