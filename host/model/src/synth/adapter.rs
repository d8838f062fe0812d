//! A random adapter.

use ws_core::{Adapter, ModelSpec, SplitMix64, Workspace};

/// An adapter for a model from [`super::weights`]. Its entries draw about as much attention as real
/// tokens do, and its deltas are about a fifth of the residual. With `shared`, the layers have one
/// projector.
pub fn adapter(
    spec: &ModelSpec,
    workspace: &Workspace,
    nvirt: usize,
    rank: usize,
    shared: bool,
    seed: u64,
) -> Adapter {
    let (hooks, hidden) = (workspace.layers.len(), spec.hidden_size);
    let (slots, slot_dim) = (workspace.shape.slots, workspace.shape.slot_dim);
    let width = 2 * spec.kv_heads * spec.head_dim;
    let projectors = if shared { 1 } else { hooks };
    let mut stream = SplitMix64::new(seed, u64::MAX);
    Adapter {
        nvirt,
        rank,
        mix: stream.matrix(nvirt, slots),
        projector: stream.matrix(projectors * width, slot_dim),
        head_scale: stream.vector(hooks * 2 * spec.kv_heads, 1.5, 0.3),
        entry_bias: stream.vector(hooks * nvirt * width, 0.0, 0.6),
        logit_bias: stream.vector(hooks, -0.5, 0.4),
        delta_in: stream.matrix(hooks * rank, hidden),
        delta_gate: stream.vector(hooks * rank * slot_dim, 0.0, 4.0 / (slot_dim as f32).sqrt()),
        delta_gate_bias: stream.vector(hooks * rank, 0.0, 0.5),
        delta_out: stream.vector(hooks * rank * hidden, 0.0, 0.4 / (rank as f32).sqrt()),
        layer_gate: stream.vector(hooks, 1.0, 0.15),
    }
}
