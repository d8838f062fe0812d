//! Distillation of tiny random models.

mod arithmetic;
mod running;

use ws_core::{Activation, ModelSpec, Rope, StudentSpec, Token};
use ws_model::synth::{self, SynthOptions};
use ws_model::{DType, Weights};

const VOCAB: u32 = 96;

/// Widths that differ, and a head size that is not a multiple of any vector's.
fn shrunk(spec: ModelSpec) -> ModelSpec {
    let rope = Rope { scale: spec.rope.scale, ..Rope::plain(20, 100.0, spec.rope.pairing) };
    let vocab_size = VOCAB as usize;
    ModelSpec {
        vocab_size,
        hidden_size: 32,
        intermediate_size: 24,
        heads: 4,
        kv_heads: 2,
        head_dim: 20,
        rope,
        ..spec
    }
}

/// Has sinks, biases, experts that reach their clamps, and a short window.
fn gpt_oss() -> ModelSpec {
    let activation = Activation::ClampedSwiGlu { alpha: 1.702, limit: 2.0 };
    ModelSpec {
        window: 9,
        experts: 3,
        active_experts: 2,
        activation,
        ..shrunk(synth::tiny_gpt_oss())
    }
}

fn llama() -> ModelSpec {
    shrunk(synth::tiny_llama())
}

fn weights(spec: &ModelSpec) -> Weights {
    synth::weights(spec, &SynthOptions::uniform(DType::F32))
}

fn student_of(teacher: &ModelSpec) -> Weights {
    weights(&StudentSpec { ranks: [5, 2, 3], taps: 4 }.of(teacher))
}

fn tokens(len: u32, seed: u32) -> Vec<Token> {
    (0..len).map(|at| (at * at + 31 * at + 7 * seed) % (VOCAB - 7)).collect()
}
