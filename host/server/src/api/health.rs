//! `/health`: whether the server can generate, and with what.

use std::collections::BTreeMap;
use std::path::Path;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use serde_json::Value;
use ws_core::Token;
use ws_engine::Stats;
use ws_runtime::Runtime;
use ws_runtime::config::{Config, HooksDevice, Overflow};
use ws_runtime::load::{no_virtual_kv, recall_layers};

use super::Api;
use super::error::ApiError;
use crate::state::ModelState;

/// The reply. Every field is always there, as null where it is not known.
#[derive(Serialize)]
pub struct Health {
    status: &'static str,
    error: Option<Value>,
    version: &'static str,
    uptime_seconds: f64,
    hooks: HookStatus,
    kv: Kv,
    #[serde(flatten)]
    loaded: Loaded,
}

#[derive(Serialize)]
struct HookStatus {
    enabled: bool,
    layers: Vec<usize>,
    probes: bool,
    kv_append: bool,
    residual_delta: bool,
    gate: bool,
    nvirt: usize,
    /// The file's name alone, since this route needs no key.
    adapter: Option<String>,
    device: HooksDevice,
    recall_layers: Vec<usize>,
    /// The hooks that this model cannot have, each with the reason.
    unavailable: BTreeMap<&'static str, &'static str>,
}

impl HookStatus {
    /// What acts on a request that sets no switch.
    fn of(config: &Config, runtime: Option<&Runtime>) -> Self {
        let hooks = &config.hooks;
        let workspace = runtime.and_then(Runtime::workspace);
        let adapter = workspace.and_then(|workspace| workspace.adapter.as_ref());
        let lack = runtime.and_then(|runtime| no_virtual_kv(&runtime.engine.info().spec));
        let nvirt = adapter
            .filter(|_| hooks.kv_append && lack.is_none())
            .map_or(0, |made| made.nvirt.min(hooks.nvirt));
        let file = adapter.and(hooks.adapter.as_deref()).and_then(Path::file_name);
        let recalling = runtime
            .filter(|_| hooks.enabled)
            .and_then(|runtime| recall_layers(&runtime.engine.info().spec, &config.recall).ok());
        Self {
            enabled: hooks.enabled,
            layers: workspace.map_or_else(Vec::new, |workspace| workspace.layers.clone()),
            probes: workspace.is_some() && hooks.probes,
            kv_append: nvirt > 0,
            residual_delta: adapter.is_some() && hooks.residual_delta,
            gate: hooks.enabled && hooks.gate,
            nvirt,
            adapter: file.map(|name| name.to_string_lossy().into_owned()),
            device: hooks.device,
            recall_layers: recalling.unwrap_or_default(),
            unavailable: lack
                .into_iter()
                .flat_map(|why| [("kv_append", why), ("mid_reply_recall", why)])
                .collect(),
        }
    }
}

#[derive(Serialize)]
struct Kv {
    overflow: Overflow,
    window: Option<usize>,
    spill: bool,
    spill_bytes_limit: u64,
}

#[derive(Default, Serialize)]
struct Loaded {
    model: Option<String>,
    resident: bool,
    quant_kind: Option<String>,
    device: Option<String>,
    vram_bytes_used: u64,
    vram_bytes_total: u64,
    cpu_experts: usize,
    sm: Option<u32>,
    cuda_runtime_version: Option<String>,
    tokenizer_kind: Option<&'static str>,
    vocab_size: Option<usize>,
    context_length: Option<usize>,
    eos_id: Option<Token>,
    bos_id: Option<Token>,
    memory_pressure: f32,
    engine: Option<Stats>,
}

impl Loaded {
    fn of(runtime: &Runtime) -> Self {
        let (info, stats) = (runtime.engine.info(), runtime.engine.stats());
        let gpu = info.gpu.as_ref();
        Self {
            model: Some(runtime.name.clone()),
            resident: true,
            quant_kind: Some(runtime.quant_kind.clone()),
            device: Some(info.device.clone()),
            vram_bytes_used: gpu.map_or(0, |gpu| gpu.bytes_used),
            vram_bytes_total: gpu.map_or(0, |gpu| gpu.bytes_total),
            cpu_experts: gpu.map_or(0, |gpu| gpu.cpu_experts),
            sm: gpu.map(|gpu| gpu.sm),
            cuda_runtime_version: gpu.map(|gpu| gpu.cuda_version.clone()),
            tokenizer_kind: Some(runtime.tokenizer.kind()),
            vocab_size: Some(info.spec.vocab_size),
            context_length: Some(runtime.engine.context_length()),
            eos_id: runtime.tokenizer.eos(),
            bos_id: runtime.tokenizer.bos(),
            memory_pressure: stats.kv_pressure,
            engine: Some(stats),
        }
    }
}

/// `GET /health` and `/healthz`.
pub(super) async fn report(State(api): State<Api>) -> (StatusCode, Json<Health>) {
    // Read before the model, so that "ok" never comes without the model's fields.
    let error = api.runtime().err();
    let status = match error.as_ref().map(ApiError::code) {
        None => "ok",
        Some("model_loading") => "loading",
        Some("draining") => "draining",
        Some(_) => "error",
    };
    let runtime = match api.app.model() {
        ModelState::Ready(runtime) => Some(runtime),
        _ => None,
    };
    let config = api.app.config();
    let kv = &config.kv;
    let health = Health {
        status,
        error: error.as_ref().map(ApiError::to_json),
        version: env!("CARGO_PKG_VERSION"),
        uptime_seconds: api.app.uptime().as_secs_f64(),
        hooks: HookStatus::of(&config, runtime.as_deref()),
        kv: Kv {
            overflow: kv.overflow,
            window: kv.window,
            spill: kv.spill,
            spill_bytes_limit: kv.spill_bytes(),
        },
        loaded: runtime.as_deref().map(Loaded::of).unwrap_or_default(),
    };
    (if error.is_none() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ws_core::*;
    use ws_cpu::{CpuBackend, CpuOptions};
    use ws_engine::{ControlOptions, Event, Request};
    use ws_model::synth::{self, SynthOptions};
    use ws_model::*;
    use ws_tokenizer::Tokenizer;
    use ws_wasm::{Limits, Registry};

    use super::*;
    use crate::state::AppState;

    struct Failing(BackendInfo, BackendError);

    impl Backend for Failing {
        fn info(&self) -> &BackendInfo {
            &self.0
        }

        fn forward(&mut self, _: &[BatchEntry<'_>]) -> Result<(), BackendError> {
            Err(self.1.clone())
        }

        fn sample(&mut self, _: &[SamplingMetadata]) -> Result<Vec<Output>, BackendError> {
            unreachable!()
        }

        fn top(&mut self, _: usize, _: usize) -> Result<Vec<(Token, f32)>, BackendError> {
            unreachable!()
        }

        fn residual(&mut self, _: usize, _: usize) -> Result<Vec<f32>, BackendError> {
            unreachable!()
        }

        fn workspace_output(&mut self, _: usize) -> Result<WorkspaceOutput, BackendError> {
            unreachable!()
        }

        fn reading(&mut self, _: usize) -> Result<&[f32], BackendError> {
            unreachable!()
        }

        fn unembed(&mut self, _: &[f32]) -> Result<Vec<f32>, BackendError> {
            unreachable!()
        }

        fn encode(
            &mut self,
            _: &Arc<ws_core::Encoder>,
            _: &[f32],
        ) -> Result<Vec<f32>, BackendError> {
            unreachable!()
        }

        fn move_pages(
            &mut self,
            _: CacheKind,
            _: &[(PageId, PageId)],
            _: i32,
        ) -> Result<(), BackendError> {
            unreachable!()
        }

        fn spill(&mut self, _: CacheKind, _: PageId) -> Result<SpilledPage, BackendError> {
            unreachable!()
        }

        fn restore(&mut self, _: &SpilledPage, _: PageId) -> Result<(), BackendError> {
            unreachable!()
        }
    }

    /// The report of a server once a request's step has failed with this error.
    fn health_after(error: BackendError) -> (StatusCode, Health) {
        let weights = synth::weights(&synth::tiny_llama(), &SynthOptions::uniform(DType::F32));
        let options = BackendOptions { kv_bytes: Some(1 << 20), ..BackendOptions::default() };
        let working = CpuBackend::new(weights.clone(), options, CpuOptions::default()).unwrap();
        let checkpoint = Checkpoint {
            name: "tiny".into(),
            weights,
            tokenizer: Arc::new(Tokenizer::of_bytes(&[], &[], None)),
            quant_kind: "F32".into(),
            sampling: SamplingDefaults::default(),
        };
        let backend = Box::new(Failing(working.info().clone(), error));
        let runtime = Runtime::start(checkpoint, backend, &Config::default()).unwrap();
        let request = Request::new(vec![1], runtime.engine.control(ControlOptions::default()));
        assert!(matches!(
            runtime.engine.submit(request).unwrap().blocking_next(),
            Event::Failed(_)
        ));

        let guests = Registry::open(tempfile::tempdir().unwrap().path(), Limits::default());
        let app = Arc::new(AppState::new(Config::default(), guests, true));
        app.finish_loading(ModelState::Ready(Arc::new(runtime)));

        let (status, Json(health)) =
            futures_util::FutureExt::now_or_never(report(State(Api::new(app)))).unwrap();
        (status, health)
    }

    #[test]
    fn a_device_error_is_reported_with_its_cause() {
        let (status, health) = health_after(BackendError::Device("an illegal address".into()));
        assert_eq!((status, health.status), (StatusCode::SERVICE_UNAVAILABLE, "error"));
        assert!(health.error.unwrap().to_string().contains("an illegal address"));
    }

    #[test]
    fn a_step_that_only_lacked_memory_leaves_the_server_healthy() {
        let error = BackendError::OutOfMemory { what: "graphs".into(), needed: 2, available: 1 };
        assert_eq!(health_after(error).0, StatusCode::OK);
    }
}
