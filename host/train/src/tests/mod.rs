//! The trainer on tiny random models.

mod arithmetic;
mod learning;

use ws_core::{CacheKind, ModelSpec, Token, WorkspaceShape};
use ws_model::synth::{self, SynthOptions};
use ws_model::{DType, Weights};

use crate::{Example, HookSettings};

/// Has sinks, biases, experts, YaRN, and a window that is shorter than the examples.
fn gpt_oss() -> ModelSpec {
    let layers = [CacheKind::Window, CacheKind::Full].repeat(2);
    ModelSpec { layers, window: 8, experts: 4, active_experts: 2, ..synth::tiny_gpt_oss() }
}

fn weights(spec: &ModelSpec) -> Weights {
    synth::weights(spec, &SynthOptions::uniform(DType::Q8_0))
}

/// Layer 0 of [`gpt_oss`] has a window, so it gets a delta and no entries.
fn hooking() -> HookSettings {
    let shape = WorkspaceShape { probe_dim: 16, slots: 3, slot_dim: 24, iterations: 2 };
    HookSettings { layers: vec![0, 1, 3], shape, nvirt: 2, max_write_ratio: 0.18 }
}

fn tokens(len: u32, seed: u32) -> Vec<Token> {
    (0..len).map(|at| (at * at + 31 * at + 97 * seed) % 500).collect()
}

/// All prompts start with the same six tokens.
fn example(seed: u32, reply: Vec<Token>) -> Example {
    Example { prompt: [tokens(6, 0), tokens(3 + seed % 3, seed + 1)].concat(), reply }
}
