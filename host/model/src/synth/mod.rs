//! Random models, for checking one backend against another and for timing them.
//!
//! Activations stay near unit size and logits have a standard deviation of about 2, so that faults
//! show and nothing overflows. One seed gives the same weights whatever the number of threads.

mod adapter;
mod lora;
mod matrix;
mod mixers;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use ws_core::{
    Activation, CacheKind, DeltaSpec, Family, HeadShape, ModelSpec, Pairing, QueryGrowth, Rope,
    SWIGLU_LIMIT, Yarn,
};

pub use self::adapter::adapter;
pub use self::lora::lora;
pub use self::matrix::matrix;
use crate::{
    DType, DenseBranch, EmbeddingBlock, Expert, Layer, LayerEmbeddings, Linear, Matrix,
    SharedExpert, Weights,
};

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

/// A Ministral 3 of 4 layers, whose queries grow much sooner than the real one's.
pub fn tiny_ministral3() -> ModelSpec {
    let query_growth = Some(QueryGrowth { beta: 0.1, period: 16 });
    ModelSpec { family: Family::Ministral3, query_growth, ..tiny_llama() }
}

/// A Phi-4-mini of 4 layers: RoPE rotates and scales three quarters of each head.
pub fn tiny_phi4() -> ModelSpec {
    let rope = Rope { scale: 1.19, ..Rope::plain(48, 10_000.0, Pairing::Halves) };
    ModelSpec { family: Family::Phi3, rope, ..tiny_llama() }
}

/// A Qwen3.5 of 4 layers, with experts beside a shared one. Two layers are gated delta layers.
pub fn tiny_qwen35() -> ModelSpec {
    ModelSpec {
        family: Family::Qwen35Moe,
        layers: [CacheKind::State, CacheKind::Full].repeat(2),
        heads: 4,
        head_dim: 256,
        rope: Rope::plain(64, 1e7, Pairing::Halves),
        attention_gate: true,
        intermediate_size: 64,
        shared_expert_size: 96,
        experts: 16,
        active_experts: 4,
        delta: Some(DeltaSpec { key_heads: 2, heads: 4, head_dim: 128, taps: 4, is_tiled: false }),
        ..tiny_qwen3()
    }
}

/// A Gemma 3 of 4 layers, in which every other one has a window.
pub fn tiny_gemma3() -> ModelSpec {
    ModelSpec {
        family: Family::Gemma3,
        layers: [CacheKind::Window, CacheKind::Full].repeat(2),
        window: 128,
        heads: 4,
        head_dim: 256,
        rope: Rope::plain(256, 1e6, Pairing::Halves),
        window_rope: Some(Rope::plain(256, 1e4, Pairing::Halves)),
        activation: Activation::GeGlu,
        embedding_scale: 1.5,
        post_norms: true,
        ..tiny_qwen3()
    }
}

/// A Gemma 4 of 4 layers, with a dense block beside its experts.
pub fn tiny_gemma4() -> ModelSpec {
    let mut rope = Rope::plain(512, 1e6, Pairing::Halves);
    rope.frequencies[64..].fill(0.0);
    ModelSpec {
        family: Family::Gemma4,
        kv_heads: 1,
        head_dim: 512,
        window_heads: Some(HeadShape { kv_heads: 2, head_dim: 256 }),
        rope,
        value_norm: true,
        keys_as_values: true,
        layer_scalars: true,
        logit_cap: Some(6.0),
        intermediate_size: 64,
        dense_branch_size: 96,
        experts: 16,
        active_experts: 4,
        ..tiny_gemma3()
    }
}

/// A Gemma 4 like E2B: dense, with per-layer embeddings, and with two last layers that share KV.
pub fn tiny_gemma4_edge() -> ModelSpec {
    ModelSpec {
        layers: [CacheKind::Window, CacheKind::Full].repeat(3),
        shared_kv_layers: 2,
        double_wide_mlp: true,
        layer_embedding_size: 32,
        keys_as_values: false,
        dense_branch_size: 0,
        experts: 1,
        active_experts: 1,
        ..tiny_gemma4()
    }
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
        layer_embeddings: (spec.layer_embedding_size > 0).then(|| {
            let (size, layers) = (spec.layer_embedding_size, spec.layers.len());
            let std = (size as f32).sqrt().recip();
            LayerEmbeddings {
                table: generator.matrix(recipe.embedding, vocab, layers * size, std),
                projection: generator.linear(recipe.attention, layers * size, hidden, false),
                norm: generator.vector(size, 1.0, 0.2),
            }
        }),
        layers: (0..spec.layers.len()).map(|index| generator.layer(spec, index, recipe)).collect(),
        output_norm: generator.vector(hidden, last_gain, 0.2 * last_gain),
        head: recipe.head.map(|dtype| generator.matrix(dtype, vocab, hidden, head_std)),
    }
}

struct Generator(SmallRng);

impl Generator {
    fn layer(&mut self, spec: &ModelSpec, index: usize, recipe: &SynthOptions) -> Layer {
        let (hidden, cache) = (spec.hidden_size, spec.layers[index]);
        let head_dim = spec.heads_of(cache).head_dim;
        let attended = match spec.delta.filter(|_| cache == CacheKind::State) {
            Some(delta) => delta.heads * delta.head_dim,
            None => spec.heads * head_dim,
        };
        let inner = if spec.experts > 1 { spec.intermediate_size } else { spec.dense_size(index) };
        let gpt_oss = spec.family == Family::GptOss;
        let softmax_oss = gpt_oss && cache != CacheKind::State;
        let key_gains = if spec.shares_kv(index) { 0 } else { head_dim };
        Layer {
            attention_norm: self.vector(hidden, 1.0, 0.2),
            mixer: self.mixer(spec, index, recipe.attention),
            head_norms: (spec.head_norms && cache != CacheKind::State)
                .then(|| [head_dim, key_gains].map(|len| self.vector(len, 1.0, 0.5))),
            post_norms: spec.post_norms.then(|| [(); 2].map(|()| self.vector(hidden, 1.0, 0.2))),
            output: self.linear(recipe.attention, hidden, attended, softmax_oss),
            sinks: softmax_oss.then(|| self.vector(spec.heads, 1.0, 2.0)),
            expert_norm: self.vector(hidden, 1.0, 0.2),
            router: (gpt_oss || spec.experts > 1)
                .then(|| self.linear(DType::F32, spec.experts, hidden, gpt_oss)),
            shared_expert: (spec.shared_expert_size > 0).then(|| SharedExpert {
                expert: self.expert(recipe.experts, hidden, spec.shared_expert_size, false),
                share: self.linear(DType::F32, 1, hidden, false),
            }),
            dense_branch: (spec.dense_branch_size > 0).then(|| DenseBranch {
                norm: self.vector(hidden, 1.0, 0.2),
                expert: self.expert(recipe.experts, hidden, spec.dense_size(index), false),
                router_norm: self.vector(hidden, 1.0, 0.2),
                expert_scales: self.vector(spec.experts, 1.0, 0.5),
                post_norms: [(); 2].map(|()| self.vector(hidden, 1.0, 0.2)),
            }),
            embedding_block: (spec.layer_embedding_size > 0).then(|| EmbeddingBlock {
                gate: self.linear(recipe.attention, spec.layer_embedding_size, hidden, false),
                down: self.linear(recipe.attention, hidden, spec.layer_embedding_size, false),
                norm: self.vector(hidden, 0.5, 0.1),
            }),
            scalar: spec.layer_scalars.then(|| self.vector(1, 0.8, 0.1)[0]),
            experts: (0..spec.experts)
                .map(|_| self.expert(recipe.experts, hidden, inner, gpt_oss))
                .collect(),
        }
    }

    fn expert(&mut self, dtype: DType, hidden: usize, inner: usize, biased: bool) -> Expert {
        Expert {
            gate: self.linear(dtype, inner, hidden, biased),
            up: self.linear(dtype, inner, hidden, biased),
            down: self.linear(dtype, hidden, inner, biased),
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
