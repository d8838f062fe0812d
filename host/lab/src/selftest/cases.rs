//! The generated models.

use ws_core::{
    BackendOptions, CacheKind, DeltaSpec, ModelSpec, Pairing, Rope, StudentSpec, Workspace,
    WorkspaceShape,
};
use ws_model::synth::{self, SynthOptions};
use ws_model::{DType, Weights};

use super::script;

/// How a GPU runs a case.
#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Plain,
    PortableKernels,
    WorkspaceOnHost,
    /// Those of the first three layers.
    ExpertsOnHost,
    /// Both on one card.
    TwoShards,
}

pub struct Case {
    pub name: String,
    spec: ModelSpec,
    recipe: SynthOptions,
    /// Gives value and up matrices another type than their neighbours, as K-quant mixes do.
    mixed: bool,
    pub variant: Variant,
    pub is_deterministic: bool,
}

impl Case {
    pub fn new(name: &str, spec: ModelSpec, recipe: SynthOptions) -> Self {
        Self {
            name: name.into(),
            spec,
            recipe,
            mixed: false,
            variant: Variant::Plain,
            is_deterministic: false,
        }
    }

    fn with_variant(self, variant: Variant) -> Self {
        Self { variant, ..self }
    }

    fn deterministic(self) -> Self {
        Self { is_deterministic: true, ..self }
    }

    fn with_mixed_types(self) -> Self {
        Self { mixed: true, ..self }
    }

    /// Models with experts, and wide ones, get the default workspace. The others get one with awkward
    /// sizes, two rounds of slot attention and a shared projector.
    pub fn options(&self, weights: &Weights) -> BackendOptions {
        let spec = &weights.spec;
        let mut hooked_layers = vec![0, 1, spec.layers.len() - 1];
        hooked_layers.dedup();
        let awkward = WorkspaceShape { probe_dim: 42, slots: 5, slot_dim: 70, iterations: 2 };
        let (shape, rank, shared) = if spec.experts > 1 || spec.hidden_size > 1024 {
            (WorkspaceShape::default(), 8, false)
        } else {
            (awkward, 3, true)
        };
        let mut workspace = Workspace::seeded(spec.hidden_size, &hooked_layers, shape, 0);
        workspace.adapter = Some(synth::adapter(spec, &workspace, script::NVIRT, rank, shared, 0));
        BackendOptions {
            max_sequences: script::MAX_SEQUENCES,
            max_step_tokens: script::MAX_TOKENS,
            // Each sequence needs a few recurrent states.
            kv_bytes: Some(if spec.layers.contains(&CacheKind::State) { 4 << 30 } else { 2 << 30 }),
            hooked_layers,
            workspace: Some(workspace.into()),
            deterministic: self.is_deterministic,
            ..BackendOptions::default()
        }
    }

    /// Rounding can tip a close routing decision, which would change every later token. So before
    /// the last layer a bias settles which experts win, though not their weights. In the last,
    /// where a tie touches one output only, routing is free.
    pub fn weights(&self) -> Weights {
        let (spec, mut weights) = (&self.spec, synth::weights(&self.spec, &self.recipe));
        for (index, layer) in weights.layers.iter_mut().enumerate() {
            if let Some(router) = layer.router.as_mut().filter(|_| index + 1 < spec.layers.len()) {
                let bias = router.bias.get_or_insert_with(|| vec![0.0; spec.experts]);
                (0..spec.active_experts)
                    .for_each(|rank| bias[(index + 3 * rank) % spec.experts] += 20.0);
            }
            if self.mixed {
                for linear in [layer.mixer.inputs_mut().swap_remove(2), &mut layer.experts[0].up] {
                    let (rows, cols) = (linear.weight.rows(), linear.weight.cols());
                    let std = (cols as f32).sqrt().recip();
                    linear.weight = synth::matrix(DType::Q8_0, rows, cols, std, index as u64);
                }
            }
        }
        weights
    }
}

fn llama(hidden_size: usize, heads: usize, kv_heads: usize, head_dim: usize) -> ModelSpec {
    let rope = Rope::plain(head_dim, 10_000.0, Pairing::Adjacent);
    ModelSpec {
        hidden_size,
        heads,
        kv_heads,
        head_dim,
        rope,
        vocab_size: 4099,
        intermediate_size: 352,
        ..synth::tiny_llama()
    }
}

pub fn all() -> Vec<Case> {
    let published = |dense, experts| SynthOptions { experts, ..SynthOptions::uniform(dense) };
    let (gguf, real) = (published(DType::Q8_0, DType::Mxfp4), || synth::gpt_oss_20b(2, 32));
    let tied = |dtype| SynthOptions { head: None, ..SynthOptions::uniform(dtype) };
    let tiny = DType::ALL.map(|dtype| {
        Case::new(
            &format!("tiny gpt-oss, {dtype:?}"),
            synth::tiny_gpt_oss(),
            SynthOptions::uniform(dtype),
        )
    });
    let others = [
        Case::new("tiny llama, mixed types", llama(160, 9, 3, 64), tied(DType::Q5_0))
            .with_mixed_types(),
        Case::new("tiny llama, heads of 96", llama(192, 2, 2, 96), tied(DType::F16)),
        Case::new(
            "tiny llama, portable kernels",
            llama(256, 4, 2, 128),
            SynthOptions::uniform(DType::Q4K),
        )
        .with_variant(Variant::PortableKernels),
        Case::new(
            "tiny llama, 20 heads of 128 a group",
            llama(256, 20, 1, 128),
            SynthOptions::uniform(DType::Q4_0),
        ),
        Case::new("tiny gpt-oss, workspace on the host", synth::tiny_gpt_oss(), gguf)
            .with_variant(Variant::WorkspaceOnHost),
        Case::new("tiny gpt-oss, experts on the host", synth::tiny_gpt_oss(), gguf)
            .with_variant(Variant::ExpertsOnHost),
        Case::new("tiny gpt-oss, two shards", synth::tiny_gpt_oss(), gguf)
            .with_variant(Variant::TwoShards),
        Case::new("20b widths, GGUF types", real(), gguf),
        Case::new("20b widths, Hugging Face types", real(), published(DType::BF16, DType::Mxfp4Hf)),
        Case::new("20b widths, portable kernels", real(), gguf)
            .with_variant(Variant::PortableKernels),
    ];
    // The fused MoE kernel has branches for rows that end within a chunk, and for tiles whose chunks
    // do not divide among its warps.
    let ragged = ModelSpec { hidden_size: 1184, intermediate_size: 672, ..synth::tiny_gpt_oss() };
    // The GEMV loads matrices of this size in stages.
    let dense = ModelSpec {
        intermediate_size: 10_240,
        layers: vec![CacheKind::Full; 2],
        ..llama(4096, 8, 2, 128)
    };
    let q4k = SynthOptions::uniform(DType::Q4K);
    let ragged_types = SynthOptions::uniform(DType::Q8_0);
    let student = StudentSpec::default().of(&synth::tiny_gpt_oss());
    let deterministic = [
        Case::new("deterministic, ragged experts", ragged.clone(), ragged_types),
        Case::new("deterministic, portable kernels", synth::tiny_gpt_oss(), gguf)
            .with_variant(Variant::PortableKernels),
        Case::new("deterministic, student", student, SynthOptions::uniform(DType::BF16)),
        Case::new("deterministic, wide dense", dense.clone(), q4k),
        Case::new("deterministic, 20b widths", real(), gguf),
    ];
    let shapes = [
        Case::new("gpt-oss, ragged experts", ragged.clone(), ragged_types),
        Case::new("gpt-oss, ragged MXFP4 experts", ragged, gguf),
        Case::new("llama, wide dense", dense, q4k),
    ];
    let deterministic = deterministic.map(Case::deterministic);
    let cases = tiny.into_iter().chain(others).chain(shapes).chain(deterministic);
    cases.chain(families()).chain(students()).collect()
}

fn families() -> [Case; 14] {
    let (bf16, q4k) = (SynthOptions::uniform(DType::BF16), SynthOptions::uniform(DType::Q4K));
    let (full, slides) = (CacheKind::Full, CacheKind::Window);
    let windowed =
        ModelSpec { layers: vec![slides, full, slides, full], window: 128, ..synth::tiny_qwen3() };
    let dense_delta = ModelSpec {
        experts: 1,
        active_experts: 1,
        shared_expert_size: 0,
        delta: Some(DeltaSpec { key_heads: 2, heads: 6, head_dim: 128, taps: 4, is_tiled: true }),
        ..synth::tiny_qwen35()
    };
    [
        Case::new("qwen3.5, shared expert", synth::tiny_qwen35(), bf16),
        Case::new("qwen3.5, dense with tiled heads", dense_delta, bf16).with_mixed_types(),
        Case::new("deterministic, qwen3.5 on the host", synth::tiny_qwen35(), bf16)
            .with_variant(Variant::ExpertsOnHost)
            .deterministic(),
        Case::new("gemma 3", synth::tiny_gemma3(), bf16),
        Case::new("gemma 4, dense branch", synth::tiny_gemma4(), bf16),
        Case::new("gemma 4, per-layer embeddings", synth::tiny_gemma4_edge(), bf16),
        Case::new("deterministic, gemma 4", synth::tiny_gemma4(), q4k)
            .with_variant(Variant::PortableKernels)
            .deterministic(),
        Case::new("qwen3, head norms", synth::tiny_qwen3(), bf16),
        Case::new("qwen3, mixed types", synth::tiny_qwen3(), q4k).with_mixed_types(),
        Case::new("qwen3, windows and portable kernels", windowed, bf16)
            .with_variant(Variant::PortableKernels),
        Case::new(
            "qwen3, 128 experts",
            synth::tiny_qwen3_moe(),
            SynthOptions::uniform(DType::Q8_0),
        ),
        Case::new("deterministic, qwen3", synth::tiny_qwen3_moe(), bf16).deterministic(),
        Case::new("ministral 3, growing queries", synth::tiny_ministral3(), bf16),
        Case::new("phi-4, partial rotary", synth::tiny_phi4(), bf16),
    ]
}

fn students() -> [Case; 5] {
    let (usual, bf16) = (StudentSpec::default(), SynthOptions::uniform(DType::BF16));
    let mut awkward = StudentSpec { ranks: [5, 3, 2], taps: 3 }.of(&llama(160, 3, 3, 96));
    awkward.layers[2] = CacheKind::Full;
    let mut full = usual.of(&llama(128, 64, 8, 32));
    full.layers[2] = CacheKind::Full;
    let untapped = StudentSpec { taps: 1, ..usual }.of(&llama(256, 2, 2, 128));
    [
        Case::new("tiny student, two shards", usual.of(&synth::tiny_gpt_oss()), bf16)
            .with_variant(Variant::TwoShards),
        Case::new("tiny student, awkward sizes", awkward, SynthOptions::uniform(DType::Q4_0))
            .with_mixed_types(),
        Case::new("tiny student, portable kernels", untapped, SynthOptions::uniform(DType::Q8_0))
            .with_variant(Variant::PortableKernels),
        Case::new("tiny student, 64 heads, full", full, bf16),
        Case::new("student of 20b widths", usual.of(&synth::gpt_oss_20b(2, 8)), bf16),
    ]
}
