//! Working memory, sized once for the largest step.

use ws_core::BackendInfo;

use super::attention::attention_partials;
use super::experts::exchange_bytes;
use super::matmul::MAX_INPUT_SPLITS;
use super::norm::routing_norm_tokens;
use crate::arena::Arena;
use crate::batch::decode_spans;
use crate::driver::{Address, Result};
use crate::pack::CHUNK;
use crate::sampling::SamplingInfo;
use crate::sizes::{self, Heads};
use crate::source::{SEGMENT_TOKENS, output_stride};
use crate::taps;

/// The kernels' files give each one's shape. The F16 inputs of products are padded to whole
/// chunks, and that padding is never written.
pub struct Buffers {
    pub residual: Address,
    /// A norm with a fused router moves the residual to whichever of the two it does not read.
    pub spare_residual: Address,
    pub parts: Address,
    pub normed: Address,
    /// For full-attention layers and for window layers, which may share them.
    pub rotations: [Address; 2],
    pub queries: Address,
    pub attended: Address,
    pub attention_partials: Address,
    /// Counters that the last block to finish resets.
    pub finished: Address,
    /// What the blocks of `experts.cu` share.
    pub exchange: Address,
    pub router_logits: Address,
    pub choices: Address,
    pub assignments: Address,
    pub items: Address,
    pub activations: Address,
    pub sampling: Address,
    pub logits: Address,
    pub tempered: Address,
    pub segments: Address,
    /// `[hooks][outputs][hidden]`.
    pub captured: Address,
    /// The step's table of taps.
    pub taps: Address,
    /// Of a dense block beside the experts, and its result.
    pub side_activations: Address,
    pub side: Address,
    /// Every layer's embedding of each token, and one layer's after its gate.
    pub layer_embeddings: Address,
    pub gated_embedding: Address,
    /// Input projections that another kernel finishes.
    pub mixed: Address,
    /// The steps of the delta rule.
    pub steps: Address,
}

impl Buffers {
    pub fn new(arena: &mut Arena, info: &BackendInfo) -> Result<Self> {
        let BackendInfo { spec, options, .. } = info;
        let (tokens, outputs) = (options.max_step_tokens, options.max_outputs());
        let assignments = tokens * spec.active_experts;
        let inputs = |rows: usize, width: usize| rows * width.next_multiple_of(CHUNK) * 2;
        let attention_units = outputs * decode_spans(spec) * Heads::most(spec, Heads::blocks);
        let head_dim = Heads::most(spec, |heads| heads.head_dim);
        let rotations = arena.zeroed(tokens * head_dim * 4)?;
        let side_tokens = if sizes::side_width(spec) > 0 { tokens } else { 0 };
        let steps = sizes::recurrence(spec).map_or(0, |own| own.heads * sizes::step_floats(own));
        let logits = outputs * output_stride(spec.vocab_size) * 4;
        Ok(Self {
            residual: arena.zeroed(tokens * spec.hidden_size * 4)?,
            spare_residual: arena
                .zeroed(routing_norm_tokens(options).min(tokens) * spec.hidden_size * 4)?,
            parts: arena.zeroed(
                tokens * spec.active_experts.max(MAX_INPUT_SPLITS) * spec.hidden_size * 4,
            )?,
            normed: arena.zeroed(inputs(tokens, spec.hidden_size))?,
            rotations: match spec.window_rope.is_some() || spec.window_heads.is_some() {
                true => [rotations, arena.zeroed(tokens * head_dim * 4)?],
                false => [rotations; 2],
            },
            queries: arena.zeroed(tokens * spec.heads * head_dim * 2)?,
            attended: arena.zeroed(inputs(tokens, sizes::attended_width(spec)))?,
            attention_partials: arena.zeroed(
                attention_partials(attention_units)
                    * 16
                    * (Heads::most(spec, Heads::slice_dim) + 2)
                    * 4,
            )?,
            finished: arena.zeroed(attention_units * 4)?,
            exchange: arena.zeroed(exchange_bytes(spec))?,
            router_logits: arena.zeroed(tokens * output_stride(spec.experts) * 4)?,
            choices: arena.zeroed(assignments * 8)?,
            assignments: arena.zeroed(assignments * 16)?,
            items: arena.zeroed(assignments * 16)?,
            activations: arena.zeroed(inputs(assignments, sizes::expert_width(spec)))?,
            sampling: arena.zeroed(outputs * size_of::<SamplingInfo>())?,
            logits: arena.zeroed(logits)?,
            tempered: arena.zeroed(logits)?,
            segments: arena.zeroed(outputs * spec.vocab_size.div_ceil(SEGMENT_TOKENS) * 24)?,
            captured: arena.zeroed(options.hooked_layers.len() * outputs * spec.hidden_size * 4)?,
            taps: arena.zeroed(taps::table_bytes(info))?,
            side_activations: arena.zeroed(inputs(tokens, sizes::side_width(spec)))?,
            side: arena.zeroed(side_tokens * spec.hidden_size * 4)?,
            layer_embeddings: arena
                .zeroed(tokens * spec.layers.len() * spec.layer_embedding_size * 4)?,
            gated_embedding: arena.zeroed(inputs(tokens, spec.layer_embedding_size))?,
            mixed: arena.zeroed(tokens * sizes::mixed_floats(spec) * 4)?,
            steps: arena.zeroed(tokens * steps * 4)?,
        })
    }
}
