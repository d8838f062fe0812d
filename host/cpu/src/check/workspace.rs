//! The workspace's part of the contract.

use ws_core::{
    Adapter, BackendError, BackendInfo, BatchEntry, CacheKind, Entries, MAX_NVIRT, MAX_OFFERS,
    ModelSpec, PAGE_TOKENS, Workspace, WorkspaceShape,
};

pub(super) fn parameters(
    spec: &ModelSpec,
    hooked: &[usize],
    workspace: &Workspace,
) -> Result<(), BackendError> {
    let layers = &workspace.layers;
    require!(!layers.is_empty(), "a workspace has no layers");
    require!(
        layers.as_slice() == hooked,
        "expected a workspace over the hooked layers {hooked:?}, found one over {layers:?}"
    );
    let WorkspaceShape { probe_dim, slots, slot_dim, iterations } = workspace.shape;
    within("probe_dim", probe_dim, 512)?;
    within("slots", slots, 16)?;
    within("slot_dim", slot_dim, 512)?;
    within("iterations", iterations, 4)?;
    size("probes", &workspace.probes, layers.len() * probe_dim * spec.hidden_size)?;
    size("initial", &workspace.initial, slots * slot_dim)?;
    size("query", &workspace.query, probe_dim * slot_dim)?;
    size("update", &workspace.update, 2 * slot_dim * (probe_dim + slot_dim))?;
    size("update_bias", &workspace.update_bias, 2 * slot_dim)?;
    workspace.adapter.as_ref().map_or(Ok(()), |given| adapter(spec, workspace, given))
}

fn adapter(spec: &ModelSpec, workspace: &Workspace, adapter: &Adapter) -> Result<(), BackendError> {
    let WorkspaceShape { slots, slot_dim, .. } = workspace.shape;
    let (hooks, nvirt, rank) = (workspace.layers.len(), adapter.nvirt, adapter.rank);
    within("nvirt", nvirt, MAX_NVIRT)?;
    within("rank", rank, 16)?;
    let writing = workspace.layers.iter().filter(|&&layer| spec.takes_virtual_kv(layer));
    let places: Vec<usize> = writing.map(|&layer| spec.layer_in_page(layer)).collect();
    require!(
        places.is_sorted_by(|a, b| a < b),
        "an adapter cannot make entries for two layers that share keys and values, among {:?}",
        workspace.layers
    );
    let width = 2 * spec.kv_heads * spec.head_dim;
    let projectors = if adapter.projector.len() == width * slot_dim { 1 } else { hooks };
    size("mix", &adapter.mix, nvirt * slots)?;
    size("projector", &adapter.projector, projectors * width * slot_dim)?;
    size("head_scale", &adapter.head_scale, hooks * 2 * spec.kv_heads)?;
    size("entry_bias", &adapter.entry_bias, hooks * nvirt * width)?;
    size("logit_bias", &adapter.logit_bias, hooks)?;
    size("delta_in", &adapter.delta_in, hooks * rank * spec.hidden_size)?;
    size("delta_gate", &adapter.delta_gate, hooks * rank * slot_dim)?;
    size("delta_gate_bias", &adapter.delta_gate_bias, hooks * rank)?;
    size("delta_out", &adapter.delta_out, hooks * rank * spec.hidden_size)?;
    size("layer_gate", &adapter.layer_gate, hooks)
}

pub(super) fn input(info: &BackendInfo, seq: &BatchEntry<'_>) -> Result<(), BackendError> {
    let Some(inputs) = &seq.workspace else { return Ok(()) };
    let Some(workspace) = info.options.workspace.as_deref() else {
        return Err(BackendError::Unsupported("this backend has no workspace".to_owned()));
    };
    require!(seq.samples, "a row that runs the workspace has no draw");
    size("slots", inputs.slots, workspace.initial.len())?;
    let (probe_dim, found) = (workspace.shape.probe_dim, inputs.offers.len());
    require!(
        found.is_multiple_of(probe_dim) && found / probe_dim <= MAX_OFFERS,
        "expected at most {MAX_OFFERS} offers of {probe_dim} numbers, found {found} numbers"
    );
    let (hooks, deltas) = (workspace.layers.len(), inputs.delta_strength);
    require!(
        (deltas.is_empty() || deltas.len() == hooks)
            && deltas.iter().all(|value| value.is_finite()),
        "expected no delta_strength or {hooks} finite ones, found {deltas:?}"
    );

    let Some(Entries { page, first, count }) = inputs.entries else { return Ok(()) };
    let Some(adapter) = &workspace.adapter else {
        return Err(BackendError::Unsupported("there is no adapter to make entries".to_owned()));
    };
    let (tokens, strengths) = (seq.tokens.len(), inputs.kv_strength);
    require!(tokens == 1, "expected one token in a row with entries, found {tokens}");
    require!(
        strengths.len() == hooks && strengths.iter().all(|value| (0.0..=1.0).contains(value)),
        "expected a kv_strength from 0 to 1 for each of {hooks} hooks, found {strengths:?}"
    );
    within("count of entries", count, adapter.nvirt)?;
    super::index("the last entry", first.saturating_add(count - 1), PAGE_TOKENS)?;
    super::page(info, CacheKind::Full, page)
}

fn within(what: &str, found: usize, most: usize) -> Result<(), BackendError> {
    require!(
        (1..=most).contains(&found),
        "expected the workspace's {what} to be from 1 to {most}, found {found}"
    );
    Ok(())
}

fn size(what: &str, numbers: &[f32], expected: usize) -> Result<(), BackendError> {
    let found = numbers.len();
    require!(
        found == expected,
        "expected {expected} numbers in the workspace's {what}, found {found}"
    );
    Ok(())
}
