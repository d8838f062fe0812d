//! From settings to a running model. [`load`] does it all; its steps also serve on their own.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use ws_chat::{ChatFormat, FormatOptions};
use ws_cpu::{CpuBackend, CpuOptions};
use ws_cuda::{CudaBackend, CudaOptions};
use ws_engine::{Engine, EngineOptions};
use ws_model::{
    Backend, BackendOptions, CacheKind, Checkpoint, LoadOptions, ModelSpec, Tokenizer, Weights,
};

use crate::config::{Config, Device, HooksConfig, ModelConfig, Precision};

/// A model that can generate.
pub struct Runtime {
    /// Runs requests. Its `info()` describes the model and the device.
    pub engine: Engine,
    /// The model's tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    /// Turns conversations into prompts, and tokens into replies.
    pub chat: ChatFormat,
    /// The name that clients see.
    pub name: String,
    /// The types that the weights really have.
    pub quant_kind: String,
}

/// Opens the configured model and starts an engine on it.
///
/// Where a backend refuses, the error downcasts to [`ws_model::BackendError`].
pub fn load(config: &Config) -> Result<Runtime> {
    let started = Instant::now();
    let Checkpoint { name, weights, tokenizer, quant_kind } = open_checkpoint(&config.model)?;
    let format = FormatOptions { date: config.model.harmony_date.clone() };
    let chat = ChatFormat::new(tokenizer.clone(), weights.spec.family, format);
    let engine = start_engine(make_backend(&weights, config)?, config)?;
    let info = engine.info();
    tracing::info!(
        model = %name,
        quant_kind = %quant_kind,
        device = %info.device,
        context_length = engine.context_length(),
        hooked_layers = ?info.options.hooked_layers,
        load_ms = started.elapsed().as_millis() as u64,
        "the model is ready"
    );
    Ok(Runtime { engine, tokenizer, chat, name, quant_kind })
}

/// Opens the checkpoint, downloading and quantising it if need be, under its configured name.
pub fn open_checkpoint(model: &ModelConfig) -> Result<Checkpoint> {
    let (source, quantize) = model.checkpoint();
    tracing::info!(source, "loading the model");
    let mut checkpoint = Checkpoint::open(source, &LoadOptions { quantize })
        .with_context(|| format!("cannot load the model {source}"))?;
    if let Some(name) = &model.name {
        checkpoint.name.clone_from(name);
    }
    Ok(checkpoint)
}

/// Places weights on the configured device.
pub fn make_backend(weights: &Weights, config: &Config) -> Result<Box<dyn Backend>> {
    let model = &config.model;
    if let Some(length) = model.context_length {
        let trained = weights.spec.context_length;
        ensure!(
            length <= trained,
            "model.context_length: expected at most the model's {trained} tokens, found {length}"
        );
    }
    let gpu = choose_gpu(model)?;
    let options = backend_options(&weights.spec, config, gpu.is_some())?;
    if let Some(ordinal) = gpu {
        let cuda = CudaOptions {
            ordinal,
            copy_chunk_bytes: model.copy_chunk_kib << 10,
            vram_limit_bytes: model.vram_limit_mib.map(|mib| mib << 20),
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

/// Starts the engine's thread on a backend.
pub fn start_engine(backend: Box<dyn Backend>, config: &Config) -> Result<Engine> {
    let options = EngineOptions {
        context_length: config.model.context_length,
        max_queue: config.server.max_queue,
        max_mixed_tokens: config.server.max_mixed_tokens,
        prefix_cache: config.kv.prefix_cache,
        ..EngineOptions::default()
    };
    Engine::start(backend, options).context("cannot start the engine's thread")
}

/// The ordinal of the GPU to run on; none means the CPU.
pub fn choose_gpu(model: &ModelConfig) -> Result<Option<usize>> {
    match model.device {
        Device::Cpu => Ok(None),
        Device::Auto if model.precision == Precision::F32 => Ok(None),
        Device::Auto => {
            let reason = match ws_cuda::device_count() {
                Ok(0) => "the driver lists no GPU".to_owned(),
                Ok(_) => return Ok(Some(0)),
                Err(error) => error.to_string(),
            };
            tracing::info!(%reason, "CUDA cannot be used, so the model runs on the CPU");
            Ok(None)
        }
        Device::Cuda(ordinal) => {
            let count = ws_cuda::device_count().context("model.device: CUDA cannot be used")?;
            ensure!(
                ordinal < count,
                "model.device: found cuda:{ordinal}, and there are {count} GPUs"
            );
            Ok(Some(ordinal))
        }
    }
}

/// The sizes that a backend gets for this model.
pub fn backend_options(spec: &ModelSpec, config: &Config, on_gpu: bool) -> Result<BackendOptions> {
    let server = &config.server;
    let step_tokens = server.max_step_tokens.unwrap_or(if on_gpu { 2048 } else { 256 });
    Ok(BackendOptions {
        max_sequences: server.max_concurrency,
        max_step_tokens: step_tokens.max(server.max_concurrency),
        kv_bytes: config.kv.pool_mib.map(|mib| mib << 20),
        hooked_layers: hooked_layers(&spec.layers, &config.hooks)?,
        max_write_ratio: config.hooks.max_write_ratio,
    })
}

/// The layers to hook, ascending.
fn hooked_layers(layers: &[CacheKind], hooks: &HooksConfig) -> Result<Vec<usize>> {
    if !hooks.enabled {
        return Ok(Vec::new());
    }
    let is_full = |layer: &usize| layers[*layer] == CacheKind::Full;
    let Some(mut chosen) = hooks.layers.clone() else {
        return Ok((1..layers.len()).step_by(4).filter(is_full).collect());
    };
    chosen.sort_unstable();
    chosen.dedup();
    for layer in &chosen {
        let count = layers.len();
        ensure!(*layer < count, "hooks.layers: expected layers below {count}, found {layer}");
        if !is_full(layer) && !hooks.allow_sliding {
            let full: Vec<usize> = (0..count).filter(is_full).collect();
            bail!(
                "hooks.layers: layer {layer} has a sliding window; pick from the full-attention \
                 layers {full:?}, or set hooks.allow_sliding"
            );
        }
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alternating() -> Vec<CacheKind> {
        [CacheKind::Window, CacheKind::Full].repeat(12)
    }

    fn hooking(layers: &[usize]) -> HooksConfig {
        HooksConfig { layers: Some(layers.to_vec()), ..HooksConfig::default() }
    }

    #[test]
    fn every_fourth_full_attention_layer_is_hooked_by_default() {
        let hooks = HooksConfig::default();
        assert_eq!(hooked_layers(&alternating(), &hooks).unwrap(), [1, 5, 9, 13, 17, 21]);
        assert!(hooked_layers(&[CacheKind::Window; 8], &hooks).unwrap().is_empty());
    }

    #[test]
    fn a_sliding_layer_is_hooked_only_with_the_override() {
        let error = hooked_layers(&alternating(), &hooking(&[3, 2])).unwrap_err().to_string();
        assert!(error.contains("layer 2") && error.contains("hooks.allow_sliding"), "{error}");
        let hooks = HooksConfig { allow_sliding: true, ..hooking(&[3, 2, 3]) };
        assert_eq!(hooked_layers(&alternating(), &hooks).unwrap(), [2, 3]);
    }

    #[test]
    fn a_layer_that_the_model_lacks_is_refused() {
        let error = hooked_layers(&alternating(), &hooking(&[24])).unwrap_err().to_string();
        assert!(error.contains("below 24, found 24"), "{error}");
    }

    #[test]
    fn switching_hooks_off_hooks_no_layer() {
        let hooks = HooksConfig { enabled: false, ..hooking(&[1]) };
        assert!(hooked_layers(&alternating(), &hooks).unwrap().is_empty());
    }

    #[test]
    fn a_step_has_room_for_a_token_of_every_sequence() {
        let spec = ws_model::synth::tiny_llama();
        let mut config = Config::default();
        config.server.max_concurrency = 300;
        assert_eq!(backend_options(&spec, &config, false).unwrap().max_step_tokens, 300);
        assert_eq!(backend_options(&spec, &config, true).unwrap().max_step_tokens, 2048);
    }
}
