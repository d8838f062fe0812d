//! The knobs of training. They are also the flags of `ws-host train`.

use clap::Parser;
use serde::Serialize;
use ws_core::{MAX_NVIRT, ModelSpec, WorkspaceShape};

use crate::Error;

/// How the adapter will be served.
#[derive(Clone, Debug)]
pub struct HookSettings {
    /// The hooked layers, ascending.
    pub layers: Vec<usize>,
    /// The sizes of probes and slots.
    pub shape: WorkspaceShape,
    /// Entries made in a step.
    pub nvirt: usize,
    /// The largest write to a residual, as a share of its norm.
    pub max_write_ratio: f32,
}

/// How an adapter is fitted.
#[derive(Clone, Debug, Parser, Serialize)]
pub struct Settings {
    /// Decides the first parameters, the splits, the batches and the gates
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Optimiser steps
    #[arg(long, default_value_t = 160)]
    pub steps: usize,
    /// A step takes replies until it has this many tokens
    #[arg(long, default_value_t = 104)]
    pub batch_tokens: usize,
    /// Windows of anchor text in a step
    #[arg(long, default_value_t = 6)]
    pub anchor_windows: usize,
    /// Tokens in such a window
    #[arg(long, default_value_t = 14)]
    pub window_tokens: usize,
    /// The rank of the residual delta
    #[arg(long, default_value_t = 8)]
    pub rank: usize,
    /// Give all hooked layers one KV projector
    #[arg(long)]
    pub shared_projector: bool,
    /// What is added to the entries' attention scores at the start
    #[arg(long, default_value_t = -5.0, allow_negative_numbers = true)]
    pub logit_bias: f32,
    /// The learning rate of probes and slots
    #[arg(long, default_value_t = 0.005)]
    pub slot_rate: f64,
    /// The learning rate of the KV projector
    #[arg(long, default_value_t = 0.05)]
    pub entry_rate: f64,
    /// The learning rate of the residual delta
    #[arg(long, default_value_t = 0.02)]
    pub delta_rate: f64,
    /// The weight of the divergence from the base model on anchor text
    #[arg(long, default_value_t = 3.0)]
    pub kl: f32,
    /// The same on replies
    #[arg(long, default_value_t = 0.02)]
    pub reply_kl: f32,
    /// The weight of the squared sizes of deltas and of the projector
    #[arg(long, default_value_t = 0.001)]
    pub l2: f64,
    /// The weight of how open the delta's gates and the logit biases are
    #[arg(long, default_value_t = 0.001)]
    pub sparsity: f64,
    /// The share of replies and windows whose gate is held open
    #[arg(long, default_value_t = 0.3)]
    pub open_share: f64,
    /// On other anchor windows, the gate opens after a step with more entropy than this
    #[arg(long, default_value_t = 1.0)]
    pub gate_threshold: f32,
    /// The share of anchor windows that act as if many steps had left entries before them
    #[arg(long, default_value_t = 0.6)]
    pub crowded_share: f64,
    /// The most such steps
    #[arg(long, default_value_t = 384)]
    pub crowd_steps: usize,
    /// Refuse to start if training needs more MiB than this [default: 12288, or a GPU's free memory]
    #[arg(long)]
    pub memory_mib: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::parse_from(["train"])
    }
}

impl Settings {
    /// Refuses a value that is out of range, by its flag.
    pub fn check(&self) -> Result<(), Error> {
        let ranges = [
            ("--steps", self.steps as f64, 1.0, 1e7),
            ("--batch-tokens", self.batch_tokens as f64, 1.0, 4096.0),
            ("--anchor-windows", self.anchor_windows as f64, 0.0, 64.0),
            ("--window-tokens", self.window_tokens as f64, 1.0, 120.0),
            ("--rank", self.rank as f64, 1.0, 16.0),
            ("--logit-bias", f64::from(self.logit_bias), -30.0, 30.0),
            ("--slot-rate", self.slot_rate, 0.0, 10.0),
            ("--entry-rate", self.entry_rate, 0.0, 10.0),
            ("--delta-rate", self.delta_rate, 0.0, 10.0),
            ("--kl", f64::from(self.kl), 0.0, 1e4),
            ("--reply-kl", f64::from(self.reply_kl), 0.0, 1e4),
            ("--l2", self.l2, 0.0, 1e4),
            ("--sparsity", self.sparsity, 0.0, 1e4),
            ("--open-share", self.open_share, 0.0, 1.0),
            ("--gate-threshold", f64::from(self.gate_threshold), 0.0, 100.0),
            ("--crowded-share", self.crowded_share, 0.0, 1.0),
            ("--crowd-steps", self.crowd_steps as f64, 0.0, 1e6),
        ];
        ranges.into_iter().try_for_each(|(flag, found, low, high)| within(flag, found, low, high))
    }
}

impl HookSettings {
    /// Refuses a model that cannot take an adapter, and settings that do not fit it.
    pub fn check(&self, spec: &ModelSpec) -> Result<(), Error> {
        if spec.student.is_some() {
            let message = "expected a model with plain attention, found a TPA/KDA student; \
                           an adapter cannot be trained on one";
            return Err(Error::Invalid(message.to_owned()));
        }
        let (layers, count) = (&self.layers, spec.layers.len());
        if layers.last().is_none_or(|&last| last >= count) || !layers.is_sorted_by(|a, b| a < b) {
            return Err(Error::Invalid(format!(
                "hooks.layers: expected at least one layer below {count}, found {layers:?}"
            )));
        }
        within("hooks.nvirt", self.nvirt as f64, 1.0, MAX_NVIRT as f64)?;
        within("hooks.max_write_ratio", f64::from(self.max_write_ratio), 0.001, 1000.0)
    }
}

pub(crate) fn within(name: &str, found: f64, low: f64, high: f64) -> Result<(), Error> {
    if (low..=high).contains(&found) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{name}: expected {low} to {high}, found {found}")))
}
