//! The order in which the device keeps an attention layer's rows.

use ws_core::{HeadShape, LoraTarget, ModelSpec, Pairing};

/// The checkpoint's query or key row that the device keeps at `row`. Scores do not change if queries
/// and keys are permuted alike, so the device keeps rotary pairs adjacent.
pub fn stored_row(spec: &ModelSpec, layer: usize, row: usize) -> usize {
    let rope = spec.rope_of(spec.layers[layer]);
    let (dim, pairs) = (row % spec.heads_of(spec.layers[layer]).head_dim, rope.frequencies.len());
    if rope.pairing == Pairing::Adjacent || dim >= 2 * pairs {
        return row;
    }
    row - dim + dim / 2 + dim % 2 * pairs
}

/// The projection and the row of it behind each of the device's rows: any gates of the output, then
/// queries, keys and values.
pub fn input_rows(spec: &ModelSpec, layer: usize) -> Vec<(LoraTarget, usize)> {
    let HeadShape { kv_heads, head_dim } = spec.heads_of(spec.layers[layer]);
    let queries = 0..spec.heads * head_dim;
    let cached = 0..if spec.shares_kv(layer) { 0 } else { kv_heads * head_dim };
    // A gate's rows follow those of its head.
    let gate_rows = if spec.attention_gate { head_dim } else { 0 };
    let query = |row: usize| (LoraTarget::Query, row + row / head_dim * gate_rows);
    let gates = queries.clone().filter(|_| spec.attention_gate).map(query);
    let values = if spec.has_keys_as_values(layer) { LoraTarget::Key } else { LoraTarget::Value };
    (gates.map(|(target, row)| (target, row + gate_rows)))
        .chain(queries.map(|row| query(stored_row(spec, layer, row))))
        .chain(cached.clone().map(|row| (LoraTarget::Key, stored_row(spec, layer, row))))
        .chain(cached.map(|row| (values, row)))
        .collect()
}
