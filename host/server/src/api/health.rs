//! `/health`: whether the server can generate, and with what.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use serde_json::Value;
use ws_engine::Stats;
use ws_model::Token;

use super::Api;
use super::error::ApiError;
use crate::runtime::Runtime;
use crate::state::ModelState;

/// The reply. Every field is always there, as null where it is not known.
#[derive(Serialize)]
pub struct Health {
    status: &'static str,
    error: Option<Value>,
    version: &'static str,
    uptime_seconds: f64,
    hooks: Hooks,
    #[serde(flatten)]
    loaded: Loaded,
}

#[derive(Serialize)]
struct Hooks {
    enabled: bool,
    layers: Vec<usize>,
}

#[derive(Default, Serialize)]
struct Loaded {
    model: Option<String>,
    resident: bool,
    quant_kind: Option<String>,
    device: Option<String>,
    vram_bytes_used: u64,
    vram_bytes_total: u64,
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
    let (loaded, layers) = match api.app.model() {
        ModelState::Ready(runtime) => {
            (Loaded::of(&runtime), runtime.engine.info().options.hooked_layers.clone())
        }
        _ => (Loaded::default(), Vec::new()),
    };
    let health = Health {
        status,
        error: error.as_ref().map(ApiError::to_json),
        version: env!("CARGO_PKG_VERSION"),
        uptime_seconds: api.app.uptime().as_secs_f64(),
        hooks: Hooks { enabled: api.app.config().hooks.enabled, layers },
        loaded,
    };
    (if error.is_none() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health))
}
