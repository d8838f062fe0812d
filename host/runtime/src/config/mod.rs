//! The settings, and how they are read: built-in defaults, then a file, then overrides.
//!
//! `configs/default.yaml` shows every key.

mod access;
mod choice;
mod document;
pub mod extra;
mod keys;
mod live;
mod paths;
mod respell;
mod source;
mod tenants;
#[cfg(test)]
mod tests;
mod validate;
mod values;
mod workspace;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use access::{ApiKey, TENANT_PREFIX, check_tenant};
pub use choice::{Chain, GuestChoice};
pub use document::{plain_lines, read_text, records};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use source::{Override, Source};
pub use tenants::{GENERATED_TENANT, TenantConfig};
pub use values::{Device, HooksDevice, LogFormat, Precision, ReasoningField, Shard};
pub use workspace::{HooksConfig, KvConfig, RecallConfig, RetentionConfig};
use ws_engine::ControlOptions;
pub use ws_engine::Overflow;
use ws_model::DType;

/// Every setting, checked.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// What to load, and where to run it.
    pub model: ModelConfig,
    /// Where guests reach into the model.
    pub hooks: HooksConfig,
    /// Where recalled text is seen.
    pub recall: RecallConfig,
    /// How much virtual KV is kept.
    pub retention: RetentionConfig,
    /// The KV cache.
    pub kv: KvConfig,
    /// Drafts.
    pub speculation: SpeculationConfig,
    /// The store of episodes, and its search.
    pub memory: ws_memory::Settings,
    /// HTTP and scheduling.
    pub server: ServerConfig,
    /// The guests and their sandbox.
    pub guests: GuestsConfig,
    /// Named `extra` objects, picked with `MODEL:PROFILE`. Each parses as
    /// [`crate::config::extra::Extra`].
    pub profiles: BTreeMap<String, Value>,
    /// The rules for the tenants of `server.api_keys`, by name.
    pub tenants: BTreeMap<String, TenantConfig>,
    /// What `--data` named; read it with [`Self::data_folder`].
    #[serde(skip)]
    data: Option<PathBuf>,
    /// Whether a reload has removed a profile; read it with [`Self::uses_profiles`].
    #[serde(skip)]
    had_profiles: bool,
    /// The same for LoRAs and [`Self::uses_loras`].
    #[serde(skip)]
    had_loras: bool,
}

impl Config {
    /// The data folder, which may not exist yet.
    pub fn data_folder(&self) -> PathBuf {
        self.data.clone().unwrap_or_else(paths::platform_data)
    }

    /// Whether a model name's suffix must be a profile. This stays true after a reload removes
    /// every profile, because a half-saved file has none while clients still rely on them.
    pub fn uses_profiles(&self) -> bool {
        self.had_profiles || !self.profiles.is_empty()
    }

    /// Whether there are LoRAs, or have been. A removed one's clients must not get the base model.
    pub fn uses_loras(&self) -> bool {
        self.had_loras || !self.model.loras.is_empty()
    }

    /// The store, as a message names it.
    pub fn memory_place(&self) -> String {
        match self.memory.url {
            Some(_) => "the database at memory.url".into(),
            None => self.memory_file().display().to_string(),
        }
    }

    /// The database of episodes, unless `memory.url` is set.
    pub fn memory_file(&self) -> PathBuf {
        self.memory.path.clone().unwrap_or_else(|| self.data_folder().join("memory.sqlite"))
    }
}

/// `model.*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelConfig {
    /// A GGUF file, a Hugging Face folder or a hub id. None is the default model.
    pub source: Option<String>,
    /// The name that clients see. None takes the checkpoint's.
    pub name: Option<String>,
    /// More names for it.
    pub aliases: Vec<String>,
    /// PEFT folders, by the name that a request gives as its `model`.
    pub loras: BTreeMap<String, PathBuf>,
    /// Where the model runs.
    pub device: Device,
    /// Consecutive layers for each of several GPUs. None puts all on `device`.
    pub device_map: Option<Vec<Shard>>,
    /// The type that matrices are converted to at load.
    #[serde(with = "values::dtype")]
    pub quantize: Option<DType>,
    /// The arithmetic.
    pub precision: Precision,
    /// Whether a GPU gives a reply the same bits whatever else is in the batch or the cache.
    pub deterministic: bool,
    /// The most tokens in a prompt and its reply. None is the model's trained length.
    pub context_length: Option<usize>,
    /// The CPU backend's threads. None uses every core.
    pub threads: Option<usize>,
    /// The size of each copy of weights to a GPU.
    pub copy_chunk_kib: usize,
    /// The most GPU memory to use. None allows all that is free.
    pub vram_limit_mib: Option<u64>,
    /// How many layers keep their experts in host memory. None takes the fewest that fit the GPU.
    pub cpu_experts: Option<usize>,
    /// The date that prompts state, as `YYYY-MM-DD`. None is today's, and empty leaves it out.
    pub harmony_date: Option<String>,
}

impl Default for ModelConfig {
    fn default() -> Self {
        Self {
            source: None,
            name: None,
            aliases: Vec::new(),
            loras: BTreeMap::new(),
            device: Device::Auto,
            device_map: None,
            quantize: None,
            precision: Precision::Fast,
            deterministic: false,
            context_length: None,
            threads: None,
            copy_chunk_kib: 1024,
            vram_limit_mib: None,
            cpu_experts: None,
            harmony_date: None,
        }
    }
}

impl ModelConfig {
    /// The checkpoint to open, and the type to convert it to.
    pub fn checkpoint(&self) -> (&str, Option<DType>) {
        match &self.source {
            Some(source) => (source, self.quantize),
            None => ("HuggingFaceTB/SmolLM2-360M-Instruct", self.quantize.or(Some(DType::Q8_0))),
        }
    }

    /// The ordinal and the count of layers of each GPU in `device_map`.
    pub fn shards(&self) -> Vec<(usize, usize)> {
        let on_gpu = |shard: &Shard| match shard.device {
            Device::Cuda(ordinal) => Some((ordinal, shard.layers)),
            Device::Auto | Device::Cpu => None,
        };
        self.device_map.iter().flatten().filter_map(on_gpu).collect()
    }
}

/// `speculation.*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SpeculationConfig {
    /// Whether steps verify drafts.
    pub enabled: bool,
}

impl Default for SpeculationConfig {
    fn default() -> Self {
        Self { enabled: true }
    }
}

/// `server.*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerConfig {
    /// The address or name to listen on.
    pub host: String,
    /// 0 takes any free port.
    pub port: u16,
    /// The most sequences in a batch.
    pub max_concurrency: usize,
    /// The most tokens in a step. None depends on the device.
    pub max_step_tokens: Option<usize>,
    /// The most prompt tokens in a step that other sequences decode in.
    pub max_mixed_tokens: usize,
    /// The most sequences that may wait to join the batch.
    pub max_queue: usize,
    /// How long a request may take, from its arrival to its last token.
    #[serde(rename = "request_timeout_s", with = "values::seconds")]
    pub request_timeout: Duration,
    /// How long a connection may wait for a request's headers.
    #[serde(rename = "header_timeout_s", with = "values::seconds")]
    pub header_timeout: Duration,
    /// How long a request's body may take to arrive.
    #[serde(rename = "body_timeout_s", with = "values::seconds")]
    pub body_timeout: Duration,
    /// How long a client may leave a response unread.
    #[serde(rename = "send_timeout_s", with = "values::seconds")]
    pub send_timeout: Duration,
    /// How long running requests get to finish after SIGTERM.
    #[serde(rename = "drain_timeout_s", with = "values::seconds")]
    pub drain_timeout: Duration,
    /// The largest JSON body.
    pub max_body_bytes: usize,
    /// The most choices in one request.
    pub max_n: usize,
    /// The most prompts in one request.
    pub max_prompts: usize,
    /// Where a chat completion has its reasoning.
    pub reasoning_field: ReasoningField,
    /// Whether a response is stored if its request does not say.
    pub store_responses: bool,
    /// How long a stored response is kept, in seconds.
    #[serde(rename = "response_ttl_s")]
    pub response_ttl: u32,
    /// Whether `/v1/activations` answers.
    pub activations: bool,
    /// The largest JSON schema.
    pub max_schema_bytes: usize,
    /// Bearer tokens for the API. With none, it is open.
    pub api_keys: Vec<ApiKey>,
    /// The bearer token that changes guests. With none, those routes are off.
    pub admin_key: Option<String>,
    /// Origins whose pages may call the API, or `*`.
    pub cors_origins: Vec<String>,
    /// `Host` names that a loopback listener accepts besides its own.
    pub allowed_hosts: Vec<String>,
    /// None is JSON for `serve` when stderr is no terminal, and text otherwise.
    pub log_format: Option<LogFormat>,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8000,
            max_concurrency: 64,
            max_step_tokens: None,
            max_mixed_tokens: 512,
            max_queue: 1024,
            request_timeout: Duration::from_secs(600),
            header_timeout: Duration::from_secs(75),
            body_timeout: Duration::from_secs(30),
            send_timeout: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(30),
            max_body_bytes: 8 << 20,
            max_n: 16,
            max_prompts: 256,
            reasoning_field: ReasoningField::Both,
            store_responses: false,
            response_ttl: 30 * 24 * 3600,
            activations: true,
            max_schema_bytes: 128 << 10,
            api_keys: Vec::new(),
            admin_key: None,
            cors_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            log_format: None,
        }
    }
}

/// `guests.*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GuestsConfig {
    /// The guests folder. [`Source::load`] fills it in; read it with [`Self::folder`].
    dir: Option<PathBuf>,
    /// Controllers that run last on every generation.
    pub required: Chain,
    /// The sandbox's budgets.
    pub limits: ws_wasm::Limits,
    /// The most tokens that a controller may withhold.
    pub max_withheld: u32,
    /// The most tokens that it may undo in one turn.
    pub max_rewound: u32,
    /// The most forced tokens that it may queue.
    pub max_forced: u32,
    /// The most branches that a search may run at once.
    pub max_branches: u32,
    /// The most tokens that it may generate, over all branches.
    pub max_branch_tokens: u32,
    /// Options for the guests called `default`.
    pub default_options: DefaultOptions,
}

impl Default for GuestsConfig {
    fn default() -> Self {
        let ControlOptions {
            max_withheld,
            max_rewound,
            max_forced,
            max_branches,
            max_branch_tokens,
            ..
        } = ControlOptions::default();
        Self {
            dir: None,
            required: Chain::default(),
            limits: ws_wasm::Limits::default(),
            max_withheld,
            max_rewound,
            max_forced,
            max_branches,
            max_branch_tokens,
            default_options: DefaultOptions::default(),
        }
    }
}

impl GuestsConfig {
    /// The guests folder, which may not exist yet.
    pub fn folder(&self) -> PathBuf {
        self.dir.clone().unwrap_or_else(|| paths::platform_data().join("guests"))
    }
}

/// `guests.default_options.*`. A request's own options go over these, key by key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DefaultOptions {
    /// For the default controller.
    pub controller: Map<String, Value>,
    /// For the default gate.
    pub gate: Map<String, Value>,
    /// For the default memory policy.
    pub memory_policy: Map<String, Value>,
}
