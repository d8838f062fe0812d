//! From settings to a running model. [`load`] does it all; its steps also serve on their own.

mod device;
mod layers;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ws_chat::{ChatFormat, FormatOptions};
use ws_core::{Backend, BackendOptions, Workspace};
use ws_engine::{Engine, EngineOptions};
use ws_model::{Checkpoint, LoadOptions, SamplingDefaults, Weights};
use ws_tokenizer::Tokenizer;

pub use self::device::{choose_gpu, make_backend_with};
pub use self::layers::{hooked_layers, no_virtual_kv, recall_layers};
use crate::Loras;
use crate::config::{Config, HooksConfig, ModelConfig};

/// A model that can generate.
pub struct Runtime {
    /// Runs requests. Its `info()` describes the model, its workspace and the device.
    pub engine: Engine,
    /// The model's tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    /// Turns conversations into prompts, and tokens into replies.
    pub chat: ChatFormat,
    /// The name that clients see.
    pub name: String,
    /// The types that the weights really have.
    pub quant_kind: String,
    /// How to sample when a request does not say.
    pub sampling: SamplingDefaults,
    /// The LoRAs that a request can pick.
    pub loras: Loras,
}

impl Runtime {
    /// Starts an engine on a backend that holds the checkpoint's weights.
    pub fn start(
        checkpoint: Checkpoint,
        backend: Box<dyn Backend>,
        config: &Config,
    ) -> Result<Self> {
        let Checkpoint { name, weights, tokenizer, quant_kind, sampling } = checkpoint;
        let format = FormatOptions { date: config.model.harmony_date.clone() };
        let chat = ChatFormat::new(tokenizer.clone(), weights.spec.family, format);
        drop(weights);
        return_freed_memory();
        let loras = Loras::new(backend.info().spec.clone());
        let engine = start_engine(backend, config)?;
        Ok(Self { engine, tokenizer, chat, name, quant_kind, sampling, loras })
    }

    /// The probes, the slots and any adapter. There are none when no layer is hooked.
    pub fn workspace(&self) -> Option<&Workspace> {
        self.engine.info().options.workspace.as_deref()
    }
}

/// Opens the configured model and starts an engine on it.
///
/// Where a backend refuses, the error downcasts to [`ws_core::BackendError`].
pub fn load(config: &Config) -> Result<Runtime> {
    let started = Instant::now();
    let checkpoint = open_checkpoint(&config.model)?;
    let backend = make_backend(&checkpoint.weights, config)?;
    let runtime = Runtime::start(checkpoint, backend, config)?;
    Loras::check(&config.model, &runtime.name)?;
    runtime.loras.refresh(&config.model.loras);
    let info = runtime.engine.info();
    let wanted = config.model.context_length.unwrap_or(info.spec.context_length);
    if runtime.engine.context_length() < wanted {
        let held = runtime.engine.context_length();
        tracing::warn!(
            "the KV pool holds {held} of the context's {wanted} tokens; kv.pool_mib sets its size"
        );
    }
    if let Some((original, _)) = info.spec.rope.short.as_ref().filter(|short| wanted > short.0) {
        tracing::warn!(
            "longrope takes its long factors at every position; model.context_length: {original} \
             gives the short ones, which suit prompts within that length"
        );
    }
    tracing::info!(
        model = %runtime.name,
        quant_kind = %runtime.quant_kind,
        device = %info.device,
        context_length = runtime.engine.context_length(),
        hooked_layers = ?info.options.hooked_layers,
        adapter = runtime.workspace().is_some_and(|workspace| workspace.adapter.is_some()),
        load_ms = started.elapsed().as_millis() as u64,
        "the model is ready"
    );
    Ok(runtime)
}

/// Building a tokenizer frees many small blocks, which glibc would keep for the life of the
/// process.
fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and may be called at any time.
    unsafe {
        libc::malloc_trim(0);
    }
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
    if let Some(length) = model.context_length {
        checkpoint.weights.spec.fit_context(length);
    }
    Ok(checkpoint)
}

/// Places weights and the configured workspace on the configured device.
pub fn make_backend(weights: &Weights, config: &Config) -> Result<Box<dyn Backend>> {
    make_backend_with(weights, config, backend_options(weights, config)?)
}

/// The sizes and the workspace that a backend gets, once the settings are seen to fit this model.
pub fn backend_options(weights: &Weights, config: &Config) -> Result<BackendOptions> {
    if let Some(length) = config.model.context_length {
        let trained = weights.spec.context_length;
        ensure!(
            length <= trained,
            "model.context_length: expected at most the model's {trained} tokens, found {length}"
        );
    }
    recall_layers(&weights.spec, &config.recall)?;
    let workspace = make_workspace(weights, &config.hooks)?;
    let server = &config.server;
    let on_gpu = choose_gpu(&config.model, Some(&weights.spec))?.is_some();
    let step_tokens = server.max_step_tokens.unwrap_or(if on_gpu { 2048 } else { 256 });
    Ok(BackendOptions {
        max_sequences: server.max_concurrency,
        max_step_tokens: step_tokens.max(server.max_concurrency),
        kv_bytes: config.kv.pool_mib.map(|mib| mib << 20),
        lora_bytes: crate::loras::most_bytes(&config.model),
        hooked_layers: workspace.as_ref().map_or_else(Vec::new, |made| made.layers.clone()),
        max_write_ratio: config.hooks.max_write_ratio,
        workspace: workspace.map(Arc::new),
        deterministic: config.model.deterministic,
    })
}

/// The adapter's workspace, or else a seeded one; none if no layer is hooked.
fn make_workspace(weights: &Weights, hooks: &HooksConfig) -> Result<Option<Workspace>> {
    let layers = hooked_layers(&weights.spec, hooks)?;
    let Some(path) = hooks.adapter.as_deref().filter(|_| hooks.enabled) else {
        let seeded = || Workspace::seeded(weights.spec.hidden_size, &layers, hooks.shape(), 0);
        return Ok((!layers.is_empty()).then(seeded));
    };
    let workspace = ws_model::adapter_file::load(path, weights)
        .with_context(|| format!("hooks.adapter: cannot use {}", path.display()))?;
    ensure!(
        hooks.layers.is_none() || layers == workspace.layers,
        "hooks.layers: expected the adapter's layers {:?} or null, found {layers:?}",
        workspace.layers
    );
    Ok(Some(workspace))
}

/// Starts the engine's thread on a backend.
fn start_engine(backend: Box<dyn Backend>, config: &Config) -> Result<Engine> {
    let kv = &config.kv;
    let options = EngineOptions {
        context_length: config.model.context_length,
        max_queue: config.server.max_queue,
        max_mixed_tokens: config.server.max_mixed_tokens,
        prefix_cache: kv.prefix_cache,
        overflow: kv.overflow,
        window: kv.window,
        keep_first: kv.keep_first,
        spill_bytes: kv.spill_bytes(),
        drafts: config.speculation.enabled,
        overlap: backend.info().gpu.is_some(),
        ..EngineOptions::default()
    };
    Engine::start(backend, options).context("cannot start the engine's thread")
}

#[cfg(test)]
mod tests {
    use ws_model::{DType, synth};

    use super::*;
    use crate::config::Device;

    fn options_after(edit: impl FnOnce(&mut Config)) -> BackendOptions {
        let weights =
            synth::weights(&synth::tiny_llama(), &synth::SynthOptions::uniform(DType::F32));
        let mut config = Config::default();
        config.model.device = Device::Cpu;
        edit(&mut config);
        backend_options(&weights, &config).unwrap()
    }

    #[test]
    fn a_step_has_room_for_a_token_of_every_sequence() {
        let options = options_after(|config| config.server.max_concurrency = 300);
        assert_eq!(options.max_step_tokens, 300);
    }

    #[test]
    fn without_an_adapter_the_workspace_has_the_configured_shape_and_writes_nothing() {
        let options = options_after(|config| config.hooks.slots = 3);
        let workspace = options.workspace.unwrap();
        assert_eq!((workspace.shape.slots, &workspace.layers), (3, &options.hooked_layers));
        assert!(workspace.adapter.is_none());
    }

    #[test]
    fn with_no_layer_hooked_there_is_no_workspace() {
        assert!(options_after(|config| config.hooks.layers = Some(Vec::new())).workspace.is_none());
    }
}
