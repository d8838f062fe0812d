//! The settings of the latent workspace and of the two kinds of KV.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use ws_core::WorkspaceShape;
use ws_core::policy::Strength;
use ws_engine::{ControlOptions, HookConfig};

use super::{Config, HooksDevice, Overflow};

/// `hooks.*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HooksConfig {
    /// False serves the plain model: no layer is hooked and no guest runs.
    pub enabled: bool,
    /// The layers that can be read and steered. None is the adapter's, or every fourth from 1.
    pub layers: Option<Vec<usize>>,
    /// Whether `layers` may name sliding-window layers.
    pub allow_sliding: bool,
    /// The largest write to a residual, as a share of its norm.
    pub max_write_ratio: f32,
    /// A file from `ws-host train`. Without one, the workspace only reads.
    pub adapter: Option<PathBuf>,
    /// Where slots and projections are computed.
    pub device: HooksDevice,
    /// Whether probes update the slots.
    pub probes: bool,
    /// Whether the adapter synthesises virtual KV.
    pub kv_append: bool,
    /// Whether the adapter adds its delta to the residual.
    pub residual_delta: bool,
    /// Whether a gate guest sets the strengths at each step.
    pub gate: bool,
    /// Entries synthesised in a step.
    pub nvirt: usize,
    /// The most that a request may ask for.
    pub max_nvirt: usize,
    /// The strength of synthesised KV until a gate sets another.
    pub kv_strength: f32,
    /// The same for the delta.
    pub residual_strength: f32,
    /// A probe's width. An adapter brings its own, as it does for the next three.
    pub probe_dim: usize,
    /// How many slots there are.
    pub slots: usize,
    /// A slot's width.
    pub slot_dim: usize,
    /// Rounds of slot attention in a step.
    pub iterations: usize,
}

impl Default for HooksConfig {
    fn default() -> Self {
        let WorkspaceShape { probe_dim, slots, slot_dim, iterations } = WorkspaceShape::default();
        let HookConfig { nvirt, strength, .. } = HookConfig::default();
        Self {
            enabled: true,
            layers: None,
            allow_sliding: false,
            max_write_ratio: 0.5,
            adapter: None,
            device: HooksDevice::Model,
            probes: true,
            kv_append: true,
            residual_delta: true,
            gate: true,
            nvirt,
            max_nvirt: 16,
            kv_strength: strength.kv,
            residual_strength: strength.residual,
            probe_dim,
            slots,
            slot_dim,
            iterations,
        }
    }
}

impl HooksConfig {
    /// The sizes of a workspace that no adapter decides.
    pub fn shape(&self) -> WorkspaceShape {
        let Self { probe_dim, slots, slot_dim, iterations, .. } = *self;
        WorkspaceShape { probe_dim, slots, slot_dim, iterations }
    }

    /// Fails if `nvirt` is over `max_nvirt`.
    pub fn check_nvirt(&self, nvirt: usize) -> Result<(), String> {
        let cap = self.max_nvirt;
        if nvirt > cap {
            return Err(format!("expected at most hooks.max_nvirt, which is {cap}, found {nvirt}"));
        }
        Ok(())
    }
}

/// `recall.*`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RecallConfig {
    /// The layers that see recalled text. None is every full-attention layer.
    pub layers: Option<Vec<usize>>,
}

impl RecallConfig {
    /// The layers in the form of [`HookConfig::recall_layers`].
    pub fn layer_bits(&self) -> u128 {
        let Some(layers) = &self.layers else { return u128::MAX };
        (0..u128::BITS as usize).filter(|bit| layers.contains(bit)).map(|bit| 1_u128 << bit).sum()
    }
}

/// `retention.*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RetentionConfig {
    /// The most virtual entries that a sequence keeps in a layer.
    pub virt_kv_max_tokens_per_layer: usize,
    /// For how many steps it keeps one.
    pub virt_kv_ttl_steps: u32,
}

impl Default for RetentionConfig {
    fn default() -> Self {
        let HookConfig { max_entries, ttl_steps, .. } = HookConfig::default();
        Self { virt_kv_max_tokens_per_layer: max_entries, virt_kv_ttl_steps: ttl_steps }
    }
}

/// `kv.*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KvConfig {
    /// Memory for KV pages. None leaves it to the backend.
    pub pool_mib: Option<u64>,
    /// Whether requests reuse each other's KV.
    pub prefix_cache: bool,
    /// What becomes of a sequence that outgrows its context.
    pub overflow: Overflow,
    /// The most tokens that a sliding sequence keeps. None is as many as fit.
    pub window: Option<usize>,
    /// The first tokens, which it never evicts.
    pub keep_first: usize,
    /// Whether KV may move to host memory when the pool is full.
    pub spill: bool,
    /// The most host memory for that.
    pub spill_mib: u64,
}

impl Default for KvConfig {
    fn default() -> Self {
        Self {
            pool_mib: None,
            prefix_cache: true,
            overflow: Overflow::Error,
            window: None,
            keep_first: 256,
            spill: true,
            spill_mib: 4096,
        }
    }
}

impl KvConfig {
    /// The host memory that spilled pages may take.
    pub fn spill_bytes(&self) -> u64 {
        if self.spill { self.spill_mib << 20 } else { 0 }
    }
}

impl Config {
    /// What the workspace does for a request that asks for nothing else.
    pub fn hook_config(&self) -> HookConfig {
        let hooks = &self.hooks;
        if !hooks.enabled {
            return HookConfig::OFF;
        }
        HookConfig {
            probes: hooks.probes,
            kv_append: hooks.kv_append,
            residual_delta: hooks.residual_delta,
            nvirt: hooks.nvirt,
            strength: Strength { kv: hooks.kv_strength, residual: hooks.residual_strength },
            recall_layers: self.recall.layer_bits(),
            max_entries: self.retention.virt_kv_max_tokens_per_layer,
            ttl_steps: self.retention.virt_kv_ttl_steps,
        }
    }

    /// How a turn starts under these settings.
    pub fn control_options(&self) -> ControlOptions {
        ControlOptions {
            seed: 0,
            trace: false,
            max_withheld: self.guests.max_withheld,
            max_rewound: self.guests.max_rewound,
            max_forced: self.guests.max_forced,
            max_branches: self.guests.max_branches,
            max_branch_tokens: self.guests.max_branch_tokens,
            hooks: self.hook_config(),
        }
    }
}
