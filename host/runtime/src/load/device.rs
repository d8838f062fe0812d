//! Which device runs the model.

use std::sync::Once;

use anyhow::{Context, Result, ensure};
use ws_core::{Backend, BackendOptions, ModelSpec};
use ws_cpu::{CpuBackend, CpuOptions};
use ws_cuda::{CudaBackend, CudaOptions};
use ws_model::Weights;

use crate::config::{Config, Device, HooksDevice, ModelConfig, Precision};

/// Places weights on the configured device, with options of the caller's.
pub fn make_backend_with(
    weights: &Weights,
    config: &Config,
    options: BackendOptions,
) -> Result<Box<dyn Backend>> {
    let model = &config.model;
    let precision = match model.precision {
        Precision::Fast => ws_cpu::Precision::Fast,
        Precision::F32 => ws_cpu::Precision::F32,
    };
    let cpu = CpuOptions { precision, threads: model.threads };
    if let Some(ordinal) = choose_gpu(model, Some(&weights.spec))? {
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
            cpu_experts: model.cpu_experts,
            context_length: model.context_length,
            cpu,
            workspace_on_host: config.hooks.device == HooksDevice::Cpu,
            ..CudaOptions::default()
        };
        let backend = CudaBackend::new(weights, options, cuda)?;
        if let Some(layers @ 1..) = backend.info().gpu.as_ref().map(|gpu| gpu.cpu_experts) {
            tracing::info!("the experts of {layers} of {count} layers are in host memory");
        }
        return Ok(Box::new(backend));
    }
    Ok(Box::new(CpuBackend::new(weights.clone(), options, cpu)?))
}

/// The ordinal of the GPU to run on, or of the first of several; none means the CPU. With a `spec`,
/// a GPU counts only if it can run that model.
pub fn choose_gpu(model: &ModelConfig, spec: Option<&ModelSpec>) -> Result<Option<usize>> {
    let require = |key: &str, ordinal: usize| {
        ws_cuda::check_gpu(ordinal, spec)
            .with_context(|| format!("{key}: CUDA cannot be used on cuda:{ordinal}"))
    };
    let shards = model.shards();
    if let Some(&(first, _)) = shards.first() {
        shards.iter().try_for_each(|&(ordinal, _)| require("model.device_map", ordinal))?;
        return Ok(Some(first));
    }
    match model.device {
        Device::Cpu => Ok(None),
        Device::Auto if model.precision == Precision::F32 => Ok(None),
        Device::Auto => Ok(first_usable_gpu(spec)),
        Device::Cuda(ordinal) => require("model.device", ordinal).map(|()| Some(ordinal)),
    }
}

/// Logs once why any GPU was passed over.
fn first_usable_gpu(spec: Option<&ModelSpec>) -> Option<usize> {
    static EXPLAINED: Once = Once::new();
    let count = ws_cuda::device_count();
    let mut reasons = Vec::new();
    let usable = (0..*count.as_ref().unwrap_or(&0)).find(|&ordinal| {
        let checked = ws_cuda::check_gpu(ordinal, spec);
        checked.inspect_err(|error| reasons.push(format!("cuda:{ordinal}: {error}"))).is_ok()
    });
    EXPLAINED.call_once(|| match (usable, reasons.join("; ")) {
        (Some(_), reason) if reason.is_empty() => {}
        (Some(ordinal), reason) => tracing::warn!(%reason, "the model runs on cuda:{ordinal}"),
        (None, reason) if reason.is_empty() => {
            let reason =
                count.err().map_or("the driver lists no GPU".into(), |error| error.to_string());
            tracing::info!(%reason, "CUDA cannot be used, so the model runs on the CPU");
        }
        (None, reason) => {
            tracing::warn!(%reason, "CUDA cannot be used, so the model runs on the CPU")
        }
    });
    usable
}
