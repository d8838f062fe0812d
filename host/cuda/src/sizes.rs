//! The sizes that a model has for the kernels, and those that they cannot be compiled for.

use ws_core::{BackendError, CacheKind, DeltaSpec, HeadShape, ModelSpec};

use crate::driver::Result;
use crate::source::output_stride;

/// The most value dims that one block of an attention kernel takes.
const SLICE_DIM: usize = 128;

/// The heads of one kind of attention layer.
#[derive(Clone, Copy)]
pub struct Heads {
    /// Under TPA, all queries share one.
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl Heads {
    pub fn of(spec: &ModelSpec, kind: CacheKind) -> Self {
        let HeadShape { kv_heads, head_dim } = spec.heads_of(kind);
        Self { kv_heads: if spec.student.is_some() { 1 } else { kv_heads }, head_dim }
    }

    /// The largest of some size over the kinds of layer.
    pub fn most(spec: &ModelSpec, size: impl Fn(Self) -> usize) -> usize {
        size(Self::of(spec, CacheKind::Full)).max(size(Self::of(spec, CacheKind::Window)))
    }

    pub fn slice_dim(self) -> usize {
        self.head_dim.min(SLICE_DIM)
    }

    /// The blocks of an attention kernel for each span.
    pub fn blocks(self) -> usize {
        self.kv_heads * self.head_dim / self.slice_dim()
    }

    pub fn defines(self) -> [(&'static str, usize); 3] {
        let scale = (self.head_dim as f32).sqrt().recip().to_bits() as usize;
        [("KV_HEADS", self.kv_heads), ("HEAD_DIM", self.head_dim), ("SCORE_SCALE_BITS", scale)]
    }
}

/// The most query heads that share a KV head, in any layer.
pub fn span_group(spec: &ModelSpec) -> usize {
    Heads::most(spec, |heads| spec.heads / heads.kv_heads)
}

/// The sizes of the recurrent layers, of either kind.
pub fn recurrence(spec: &ModelSpec) -> Option<DeltaSpec> {
    let ModelSpec { heads, head_dim, .. } = *spec;
    let kda = |taps| DeltaSpec { key_heads: heads, heads, head_dim, taps, is_tiled: false };
    spec.delta.or(spec.student.map(|student| kda(student.taps)))
}

/// Floats in a `HeadStep`.
pub fn step_floats(sizes: DeltaSpec) -> usize {
    5 * sizes.head_dim + 4
}

/// The width of the output projection's input, at most.
pub fn attended_width(spec: &ModelSpec) -> usize {
    let recurrent = recurrence(spec).map_or(0, |sizes| sizes.heads * sizes.head_dim);
    Heads::most(spec, |heads| spec.heads * heads.head_dim).max(recurrent)
}

/// The width inside a feed-forward block or routed expert, at most.
pub fn expert_width(spec: &ModelSpec) -> usize {
    if spec.experts > 1 { spec.intermediate_size } else { spec.dense_size(spec.layers.len() - 1) }
}

/// The width inside the dense block beside the experts, at most; 0 if there is none.
pub fn side_width(spec: &ModelSpec) -> usize {
    match spec.dense_branch_size {
        0 => spec.shared_expert_size,
        _ => spec.dense_size(spec.layers.len() - 1),
    }
}

/// The rows of an attention layer's input projections, at most.
pub fn head_rows(spec: &ModelSpec) -> usize {
    let queries = spec.heads * (1 + usize::from(spec.attention_gate));
    Heads::most(spec, |heads| (queries + 2 * heads.kv_heads) * heads.head_dim)
}

/// The F32 numbers for each token that input projections leave for another kernel; 0 if their own
/// epilogue can finish the heads.
pub fn mixed_floats(spec: &ModelSpec) -> usize {
    let ModelSpec { heads, head_dim, .. } = *spec;
    let other = match (spec.student, spec.delta) {
        (Some(student), _) => {
            let tpa = student.ranks.iter().sum::<usize>() * (heads + head_dim);
            tpa.max((3 * heads + 2) * head_dim + heads)
        }
        (None, Some(delta)) => delta.channels() + delta.heads * (delta.head_dim + 2),
        (None, None) => spec.layers.len() * spec.layer_embedding_size,
    };
    let is_plain = other == 0
        && !(spec.head_norms || spec.value_norm || spec.attention_gate)
        && spec.query_growth.is_none()
        && spec.window_heads.is_none();
    if is_plain { 0 } else { output_stride(head_rows(spec).max(other)) }
}

/// Refuses sizes that the kernels cannot be compiled for.
pub fn check(spec: &ModelSpec) -> Result<()> {
    let refuse = |expected: &str, found: usize| {
        Err(BackendError::Unsupported(format!(
            "the CUDA backend expects {expected}, found {found}"
        )))
    };
    let is_narrow = |head_dim: usize| head_dim.is_multiple_of(32) && head_dim <= SLICE_DIM;
    for HeadShape { head_dim, .. } in CacheKind::ALL.map(|kind| spec.heads_of(kind)) {
        if !is_narrow(head_dim) && ![256, 512].contains(&head_dim) {
            return refuse("heads of 32, 64, 96, 128, 256 or 512", head_dim);
        }
    }
    if let Some(sizes) = recurrence(spec).filter(|sizes| !is_narrow(sizes.head_dim)) {
        return refuse("recurrent heads of 32, 64, 96 or 128", sizes.head_dim);
    }
    let widths = [spec.hidden_size, spec.layer_embedding_size];
    if let Some(width) = widths.into_iter().find(|width| !width.is_multiple_of(4)) {
        return refuse("a width divisible by 4", width);
    }
    if spec.active_experts > 32 {
        return refuse("at most 32 active experts", spec.active_experts);
    }
    Ok(())
}
