//! Describes kernels and their launches, and builds the source that NVRTC compiles.

use std::fmt::Write;

use ws_core::{Activation, BackendInfo, CacheKind, MAX_OFFERS, WorkspaceShape};

use crate::sizes::{Heads, mixed_floats, span_group};

/// Logits that one block of `sample_scan.cu` takes.
pub const SEGMENT_TOKENS: usize = 2048;
/// Candidates that `top.cu` can list for one output.
pub const LIST_LENGTH: usize = 1023;

/// What kernels are planned and compiled for.
#[derive(Clone, Copy, Debug)]
pub struct Chip {
    /// Compute capability, as in 90.
    pub sm: u32,
    pub multiprocessors: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// Whether to use `wgmma`.
    pub hopper: bool,
}

impl Chip {
    /// The same chip, limited to the features that every supported one has.
    pub fn portable(self) -> Self {
        Self { shared_bytes: self.shared_bytes.min(99 << 10), hopper: false, ..self }
    }
}

/// A file in `kernels/` that defines a function `kernel`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub enum File {
    Embed,
    Norm,
    Join,
    LayerEmbedding,
    LoraIn,
    LoraOut,
    Heads,
    Route,
    Gemv,
    Gemm,
    Experts,
    AttentionDecode,
    AttentionMerge,
    AttentionPrefill,
    SampleScan,
    SamplePick,
    Top,
    Taps,
    Encode,
    AdapterPrepare,
    AdapterWrite,
    SlotsAttend,
    SlotsUpdate,
    MovePage,
    Tpa,
    RecurrentPrepare,
    RecurrentChunk,
    RecurrentCarry,
    RecurrentScan,
}

macro_rules! texts {
    ($($name:literal),+) => { concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!("../kernels/", $name))),+) };
}

impl File {
    /// The file's text, after the headers that it needs, other than `common.cuh`.
    fn text(self) -> &'static str {
        match self {
            Self::Embed => texts!("codec.cuh", "embed.cu"),
            Self::Norm => texts!("workspace.cuh", "quads.cuh", "norm.cu"),
            Self::Join => texts!("quads.cuh", "join.cu"),
            Self::LayerEmbedding => texts!("quads.cuh", "layer_embedding.cu"),
            Self::LoraIn => texts!("lora.cuh", "lora_in.cu"),
            Self::LoraOut => texts!("lora.cuh", "lora_out.cu"),
            Self::Heads => texts!("heads.cu"),
            Self::Route => texts!("routing.cuh", "route.cu"),
            Self::Gemv => texts!("codec.cuh", "routing.cuh", "matmul.cuh", "gemv.cu"),
            Self::Gemm => texts!("codec.cuh", "routing.cuh", "matmul.cuh", "gemm.cu"),
            Self::Experts => texts!("codec.cuh", "routing.cuh", "bulk.cuh", "experts.cu"),
            Self::AttentionDecode => {
                texts!("attention.cuh", "attention_split.cuh", "attention_decode.cu")
            }
            Self::AttentionMerge => {
                texts!("attention.cuh", "attention_split.cuh", "attention_merge.cu")
            }
            Self::AttentionPrefill => texts!("attention.cuh", "attention_prefill.cu"),
            Self::SampleScan => texts!("sample.cuh", "sample_scan.cu"),
            Self::SamplePick => texts!("sample.cuh", "sample_pick.cu"),
            Self::Top => texts!("top.cu"),
            Self::Taps => texts!("quads.cuh", "taps.cu"),
            Self::Encode => texts!("quads.cuh", "encode.cu"),
            Self::AdapterPrepare => texts!("workspace.cuh", "adapter_prepare.cu"),
            Self::AdapterWrite => texts!("workspace.cuh", "adapter_write.cu"),
            Self::SlotsAttend => texts!("workspace.cuh", "slots_attend.cu"),
            Self::SlotsUpdate => texts!("workspace.cuh", "slots_update.cu"),
            Self::MovePage => texts!("move_page.cu"),
            Self::Tpa => texts!("tpa.cu"),
            Self::RecurrentPrepare => texts!("recurrent/recurrent.cuh", "recurrent/prepare.cu"),
            Self::RecurrentChunk => texts!("recurrent/recurrent.cuh", "recurrent/chunk.cu"),
            Self::RecurrentCarry => texts!("recurrent/recurrent.cuh", "recurrent/carry.cu"),
            Self::RecurrentScan => texts!("recurrent/recurrent.cuh", "recurrent/scan.cu"),
        }
    }
}

/// One specialisation of a file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub file: File,
    pub defines: Vec<(&'static str, usize)>,
    pub threads: usize,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
}

impl Kernel {
    pub fn new(file: File, threads: usize, defines: &[(&'static str, usize)]) -> Self {
        Self { file, defines: defines.to_vec(), threads, shared_bytes: 0 }
    }
}

/// One kernel launch.
pub struct Launch {
    /// The name that profiles and overrides use.
    pub stage: &'static str,
    pub kernel: Kernel,
    pub grid: [usize; 3],
    /// The kernel's argument struct.
    pub args: Vec<u64>,
}

/// Two 32-bit fields of an argument struct.
pub fn pair(first: usize, second: usize) -> u64 {
    u64::from(first as u32) | u64::from(second as u32) << 32
}

/// The same, for a number and then a float.
pub fn with_float(first: usize, second: f32) -> u64 {
    pair(first, second.to_bits() as usize)
}

/// Rows of F32 outputs are written in pairs, and read in aligned runs.
pub fn output_stride(outputs: usize) -> usize {
    outputs.next_multiple_of(32)
}

/// What all kernels of one model on one chip have in common.
pub struct Target {
    pub options: Vec<String>,
    prelude: String,
    /// Only for the kernels that need them, so that a change of adapter recompiles few.
    workspace_defines: String,
    hopper: bool,
}

impl Target {
    pub fn new(info: &BackendInfo, chip: Chip) -> Self {
        let (spec, hopper) = (&info.spec, chip.hopper);
        let (alpha, cubic, limit, shift) = match spec.activation {
            Activation::SwiGlu => (1.0, 0.0, f32::MAX, 0.0),
            Activation::GeGlu => ((8.0 / std::f32::consts::PI).sqrt(), 0.044_715, f32::MAX, 0.0),
            Activation::ClampedSwiGlu { alpha, limit } => (alpha, 0.0, limit, 1.0),
        };
        let ranks = spec.student.map_or([1; 3], |student| student.ranks);
        // A kernel for layers with other heads defines its own.
        let usual_heads = defines(&Heads::of(spec, CacheKind::Full).defines());
        let mut prelude = format!("#ifndef HEAD_DIM\n{usual_heads}#endif\n");
        prelude += &defines(&[
            ("HOPPER", hopper.into()),
            ("DETERMINISTIC", info.options.deterministic.into()),
            ("VOCAB", spec.vocab_size),
            ("LOGIT_STRIDE", output_stride(spec.vocab_size)),
            ("HIDDEN", spec.hidden_size),
            ("HEADS", spec.heads),
            ("SPAN_GROUP", span_group(spec)),
            ("GATED", spec.attention_gate.into()),
            ("FACTORED", spec.student.is_some().into()),
            ("QUERY_RANK", ranks[0]),
            ("KEY_RANK", ranks[1]),
            ("VALUE_RANK", ranks[2]),
            ("MIXED_STRIDE", mixed_floats(spec)),
            ("EXPERTS", spec.experts),
            ("ACTIVE_EXPERTS", spec.active_experts),
            ("ROUTER_STRIDE", output_stride(spec.experts)),
            ("SEGMENT_TOKENS", SEGMENT_TOKENS),
            ("LIST_LENGTH", LIST_LENGTH),
        ]);
        for (name, value) in [
            ("NORM_EPS", spec.norm_eps),
            ("UNIT_EPS", ws_model::student::UNIT_EPS),
            ("LOGIT_CAP", spec.logit_cap.unwrap_or(1.0)),
            ("GLU_CUBIC", cubic),
            ("GLU_ALPHA", alpha),
            ("GLU_LIMIT", limit),
            ("GLU_SHIFT", shift),
        ] {
            let _ = writeln!(prelude, "#define {name} ({value:e}f)");
        }
        prelude += texts!("common.cuh");
        let architecture =
            format!("--gpu-architecture=sm_{}{}", chip.sm, if hopper { "a" } else { "" });
        let options = [&architecture, "--std=c++17", "--ptxas-options=-v", "--diag-suppress=177"];
        // Two kernels could fuse one expression's multiplications and additions differently.
        let unfused = info.options.deterministic.then_some("--fmad=false");
        Self {
            options: options.into_iter().chain(unfused).map(String::from).collect(),
            prelude,
            workspace_defines: workspace_defines(info),
            hopper,
        }
    }

    pub fn source(&self, kernel: &Kernel) -> String {
        let mut source = defines(&kernel.defines) + &self.prelude;
        if self.hopper && kernel.file == File::Gemm {
            source.extend([16, 32, 64, 128].map(wgmma));
        }
        if kernel.file.text().starts_with(texts!("workspace.cuh")) {
            source += &self.workspace_defines;
        }
        source + kernel.file.text()
    }
}

fn workspace_defines(info: &BackendInfo) -> String {
    let workspace = info.options.workspace.as_deref();
    let shape = workspace.map_or_else(WorkspaceShape::default, |workspace| workspace.shape);
    let adapter = workspace.and_then(|workspace| workspace.adapter.as_ref());
    defines(&[
        ("HOOKS", info.options.hooked_layers.len().max(1)),
        ("PROBE_DIM", shape.probe_dim),
        ("PROBE_STRIDE", output_stride(shape.probe_dim)),
        ("SLOTS", shape.slots),
        ("SLOT_DIM", shape.slot_dim),
        ("MAX_OFFERS", MAX_OFFERS),
        ("NVIRT", adapter.map_or(1, |adapter| adapter.nvirt)),
        ("RANK", adapter.map_or(1, |adapter| adapter.rank)),
        ("PROJECTORS", adapter.map_or(1, |adapter| adapter.projectors())),
    ])
}

fn defines(values: &[(&str, usize)]) -> String {
    values.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect()
}

/// `sums[64 x width] += a[64 x 16] * b`, for one warpgroup. Inline PTX must list each accumulator.
fn wgmma(width: usize) -> String {
    let count = width / 2;
    let list = |range: std::ops::Range<usize>, item: &dyn Fn(usize) -> String| {
        range.map(item).collect::<Vec<_>>().join(",")
    };
    let operand = |index| format!("%{index}");
    format!(
        r#"DEVICE void wgmma(float (&sums)[{count}], const u32 (&a)[4], u64 b) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{width}k16.f32.f16.f16 {{{}}}, {{{}}}, %{}, 1, 1, 1, 0;"
                 : {} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}
"#,
        list(0..count, &operand),
        list(count..count + 4, &operand),
        count + 4,
        list(0..count, &|index| format!(r#""+f"(sums[{index}])"#)),
    )
}
