//! Random models, for checking one backend against another and for timing them.
//!
//! Activations stay near unit size and logits have a standard deviation of about 2, so that faults
//! show and nothing overflows. One seed gives the same weights whatever the number of threads.

mod adapter;
mod matrix;
mod student;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use ws_core::{CacheKind, Family, ModelSpec, Pairing, QueryGrowth, Rope, SWIGLU_LIMIT, Yarn};

pub use self::adapter::adapter;
pub use self::matrix::matrix;
use crate::{DType, Expert, Layer, Linear, Matrix, Mixer, Weights};

/// The types of a random model's matrices. Routers are F32. A matrix whose rows do not divide into
/// the blocks of its type gets Q8_0, or failing that F32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SynthOptions {
    /// The embedding.
    pub embedding: DType,
    /// The query, key, value and output projections.
    pub attention: DType,
    /// The gate, up and down projections.
    pub experts: DType,
    /// None ties the head to the embedding.
    pub head: Option<DType>,
    /// The seed for all of the weights.
    pub seed: u64,
}

impl SynthOptions {
    /// One type throughout, with a head of its own.
    pub fn uniform(dtype: DType) -> Self {
        Self { embedding: dtype, attention: dtype, experts: dtype, head: Some(dtype), seed: 0 }
    }
}

/// gpt-oss-20b's shape, with any number of layers and experts. The real one has 24 and 32.
pub fn gpt_oss_20b(layers: usize, experts: usize) -> ModelSpec {
    let family = Family::GptOss;
    ModelSpec {
        family,
        vocab_size: 201_088,
        hidden_size: 2880,
        intermediate_size: 2880,
        heads: 64,
        kv_heads: 8,
        head_dim: 64,
        window_heads: None,
        layers: family.caches(layers, None),
        shared_kv_layers: 0,
        window: 128,
        experts,
        active_experts: experts.min(4),
        activation: family.activation(SWIGLU_LIMIT),
        norm_eps: 1e-5,
        rope: Rope::yarn(64, family.default_rope_theta(), Pairing::Halves, Yarn::GPT_OSS),
        window_rope: None,
        embedding_scale: 1.0,
        post_norms: false,
        head_norms: false,
        value_norm: false,
        keys_as_values: false,
        query_growth: None,
        attention_gate: false,
        shared_expert_size: 0,
        dense_branch_size: 0,
        double_wide_mlp: false,
        layer_embedding_size: 0,
        layer_scalars: false,
        logit_cap: None,
        delta: None,
        context_length: 131_072,
        student: None,
    }
}

/// A gpt-oss of 4 layers and 8 experts. Its widths differ, and every block type fits them.
pub fn tiny_gpt_oss() -> ModelSpec {
    ModelSpec {
        vocab_size: 1000,
        hidden_size: 256,
        intermediate_size: 768,
        heads: 8,
        kv_heads: 2,
        context_length: 4096,
        ..gpt_oss_20b(4, 8)
    }
}

/// A Llama of 4 layers, with GGUF's pairing and three query heads to a KV head. Its widths differ,
/// and every block type fits them.
pub fn tiny_llama() -> ModelSpec {
    let family = Family::Llama;
    ModelSpec {
        family,
        intermediate_size: 512,
        heads: 12,
        kv_heads: 4,
        layers: family.caches(4, None),
        window: 0,
        experts: 1,
        active_experts: 1,
        activation: family.activation(SWIGLU_LIMIT),
        rope: Rope::plain(64, family.default_rope_theta(), Pairing::Adjacent),
        ..tiny_gpt_oss()
    }
}

/// A Qwen3 of 4 layers, with a norm on each query and key head.
pub fn tiny_qwen3() -> ModelSpec {
    let rope = Rope::plain(128, 1e6, Pairing::Halves);
    let (heads, kv_heads, head_dim) = (6, 2, 128);
    ModelSpec {
        family: Family::Qwen3,
        heads,
        kv_heads,
        head_dim,
        rope,
        head_norms: true,
        ..tiny_llama()
    }
}

/// The same, with as many experts as Qwen3-30B-A3B.
pub fn tiny_qwen3_moe() -> ModelSpec {
    ModelSpec {
        family: Family::Qwen3Moe,
        intermediate_size: 64,
        experts: 128,
        active_experts: 8,
        ..tiny_qwen3()
    }
}

/// A Ministral 3 of 4 layers, whose queries grow much sooner and faster than the real one's.
pub fn tiny_ministral3() -> ModelSpec {
    let query_growth = Some(QueryGrowth { beta: 0.3, period: 16 });
    ModelSpec { family: Family::Ministral3, query_growth, ..tiny_llama() }
}

/// A Phi-4-mini of 4 layers: RoPE rotates and scales three quarters of each head.
pub fn tiny_phi4() -> ModelSpec {
    let rope = Rope { scale: 1.19, ..Rope::plain(48, 10_000.0, Pairing::Halves) };
    ModelSpec { family: Family::Phi3, rope, ..tiny_llama() }
}

/// Random weights for a spec, with the biases, sinks and routers of its family.
pub fn weights(spec: &ModelSpec, recipe: &SynthOptions) -> Weights {
    let mut generator = Generator(SmallRng::seed_from_u64(recipe.seed));
    let (vocab, hidden) = (spec.vocab_size, spec.hidden_size);
    let head_std = 2.0 / (hidden as f32).sqrt();
    // A tied head is as large as the embedding, so the last norm scales the logits down.
    let last_gain = if recipe.head.is_some() { 1.0 } else { head_std };
    Weights {
        spec: spec.clone(),
        embedding: generator.matrix(recipe.embedding, vocab, hidden, 1.0),
        layer_embeddings: None,
        layers: spec.layers.iter().map(|&cache| generator.layer(spec, cache, recipe)).collect(),
        output_norm: generator.vector(hidden, last_gain, 0.2 * last_gain),
        head: recipe.head.map(|dtype| generator.matrix(dtype, vocab, hidden, head_std)),
    }
}

struct Generator(SmallRng);

impl Generator {
    fn layer(&mut self, spec: &ModelSpec, cache: CacheKind, recipe: &SynthOptions) -> Layer {
        let (hidden, inner) = (spec.hidden_size, spec.intermediate_size);
        let (q_dim, kv_dim) = (spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim);
        let gpt_oss = spec.family == Family::GptOss;
        let softmax_oss = gpt_oss && cache != CacheKind::State;
        let attention_bias = gpt_oss || spec.family == Family::Qwen2;
        Layer {
            attention_norm: self.vector(hidden, 1.0, 0.2),
            mixer: match spec.student {
                Some(student) => self.student_mixer(spec, student, cache, recipe.attention),
                None => Mixer::Attention(Box::new(
                    [q_dim, kv_dim, kv_dim]
                        .map(|rows| self.linear(recipe.attention, rows, hidden, attention_bias)),
                )),
            },
            head_norms: spec
                .head_norms
                .then(|| [(); 2].map(|()| self.vector(spec.head_dim, 1.0, 0.5))),
            post_norms: spec.post_norms.then(|| [(); 2].map(|()| self.vector(hidden, 1.0, 0.2))),
            output: self.linear(recipe.attention, hidden, q_dim, softmax_oss),
            sinks: softmax_oss.then(|| self.vector(spec.heads, 1.0, 2.0)),
            expert_norm: self.vector(hidden, 1.0, 0.2),
            router: (gpt_oss || spec.experts > 1)
                .then(|| self.linear(DType::F32, spec.experts, hidden, gpt_oss)),
            shared_expert: None,
            dense_branch: None,
            embedding_block: None,
            scalar: None,
            experts: (0..spec.experts)
                .map(|_| Expert {
                    gate: self.linear(recipe.experts, inner, hidden, gpt_oss),
                    up: self.linear(recipe.experts, inner, hidden, gpt_oss),
                    down: self.linear(recipe.experts, hidden, inner, gpt_oss),
                })
                .collect(),
        }
    }

    fn linear(&mut self, dtype: DType, rows: usize, cols: usize, biased: bool) -> Linear {
        let weight = self.matrix(dtype, rows, cols, (cols as f32).sqrt().recip());
        Linear { weight, bias: biased.then(|| self.vector(rows, 0.0, 0.3)) }
    }

    fn matrix(&mut self, dtype: DType, rows: usize, cols: usize, std: f32) -> Matrix {
        let fitting =
            [dtype, DType::Q8_0].into_iter().find(|dtype| dtype.row_bytes(cols).is_some());
        matrix(fitting.unwrap_or(DType::F32), rows, cols, std, self.0.random())
    }

    /// Uniform within `reach` of `centre`.
    fn vector(&mut self, len: usize, centre: f32, reach: f32) -> Vec<f32> {
        (0..len).map(|_| centre + reach * (2.0 * self.0.random::<f32>() - 1.0)).collect()
    }
}
