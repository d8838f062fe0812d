//! Working memory, sized once for the largest step.

use ws_core::BackendInfo;

use super::attention::attention_partials;
use super::experts::exchange_bytes;
use super::heads::staged_floats;
use super::matmul::MAX_INPUT_SPLITS;
use super::norm::routing_norm_tokens;
use crate::arena::Arena;
use crate::batch::decode_spans;
use crate::driver::{Address, Result};
use crate::model::student;
use crate::pack::CHUNK;
use crate::sampling::SamplingInfo;
use crate::source::{SEGMENT_TOKENS, output_stride};
use crate::taps;

/// The kernels' files give each one's shape. The F16 inputs of products are padded to whole
/// chunks, and that padding is never written.
pub struct Buffers {
    pub residual: Address,
    /// A norm with a fused router writes the residual here, and the next norm reads it.
    pub spare_residual: Address,
    pub parts: Address,
    pub normed: Address,
    pub rotations: Address,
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
    /// A student's input projections, or those that `heads.cu` finishes.
    pub mixed: Address,
    /// The steps of a student's delta rule.
    pub steps: Address,
}

impl Buffers {
    pub fn new(arena: &mut Arena, info: &BackendInfo) -> Result<Self> {
        let BackendInfo { spec, options, .. } = info;
        let (tokens, outputs) = (options.max_step_tokens, options.max_outputs());
        let assignments = tokens * spec.active_experts;
        let inputs = |rows: usize, width: usize| rows * width.next_multiple_of(CHUNK) * 2;
        let attention_units = outputs * decode_spans(spec) * spec.kv_heads;
        let logits = outputs * output_stride(spec.vocab_size) * 4;
        Ok(Self {
            residual: arena.zeroed(tokens * spec.hidden_size * 4)?,
            spare_residual: arena
                .zeroed(routing_norm_tokens(options).min(tokens) * spec.hidden_size * 4)?,
            parts: arena.zeroed(
                tokens * spec.active_experts.max(MAX_INPUT_SPLITS) * spec.hidden_size * 4,
            )?,
            normed: arena.zeroed(inputs(tokens, spec.hidden_size))?,
            rotations: arena.zeroed(tokens * spec.head_dim * 4)?,
            queries: arena.zeroed(tokens * spec.heads * spec.head_dim * 2)?,
            attended: arena.zeroed(inputs(tokens, spec.heads * spec.head_dim))?,
            attention_partials: arena
                .zeroed(attention_partials(attention_units) * 16 * (spec.head_dim + 2) * 4)?,
            finished: arena.zeroed(attention_units * 4)?,
            exchange: arena.zeroed(exchange_bytes(spec))?,
            router_logits: arena.zeroed(tokens * output_stride(spec.experts) * 4)?,
            choices: arena.zeroed(assignments * 8)?,
            assignments: arena.zeroed(assignments * 16)?,
            items: arena.zeroed(assignments * 16)?,
            activations: arena.zeroed(inputs(assignments, spec.intermediate_size))?,
            sampling: arena.zeroed(outputs * size_of::<SamplingInfo>())?,
            logits: arena.zeroed(logits)?,
            tempered: arena.zeroed(logits)?,
            segments: arena.zeroed(outputs * spec.vocab_size.div_ceil(SEGMENT_TOKENS) * 24)?,
            captured: arena.zeroed(options.hooked_layers.len() * outputs * spec.hidden_size * 4)?,
            taps: arena.zeroed(taps::table_bytes(info))?,
            mixed: arena
                .zeroed(tokens * student::mixed_floats(spec).max(staged_floats(spec)) * 4)?,
            steps: arena.zeroed(tokens * student::step_floats(spec) * 4)?,
        })
    }
}
