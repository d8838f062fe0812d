//! Models, batch entries and comparisons that the tests share.

use std::sync::Arc;

use ws_core::{
    Backend, BackendOptions, BatchEntry, CacheKind, Entries, ModelSpec, Output, PageId, Pairing,
    Rope, Token, VirtualPage, VirtualPages, Workspace, WorkspaceInput, WorkspaceShape,
};
use ws_cpu::{CpuBackend, CpuOptions, Precision};
use ws_model::synth::{self, SynthOptions};
use ws_model::{DType, Weights};

pub const PAGES: &[PageId] = &[3, 1, 0, 2];
pub const WINDOW: usize = 24;
pub const WRITE_RATIO: f32 = 0.25;
/// Three of the adapter's four, across the middle of a page.
pub const ENTRIES: Entries = Entries { page: 20, first: 14, count: 3 };

pub fn gpt_oss() -> ModelSpec {
    let layers = vec![CacheKind::Window, CacheKind::Full, CacheKind::Window, CacheKind::Full];
    ModelSpec { layers, window: WINDOW, ..synth::tiny_gpt_oss() }
}

/// A Llama whose RoPE has a scale.
pub fn yarn_llama(pairing: Pairing) -> ModelSpec {
    ModelSpec { rope: Rope { pairing, ..gpt_oss().rope }, ..synth::tiny_llama() }
}

pub fn weights(spec: &ModelSpec) -> Weights {
    synth::weights(spec, &SynthOptions::uniform(DType::Q8_0))
}

/// Hooks the first and the last layer.
pub fn options(spec: &ModelSpec, workspace: Option<&Workspace>) -> BackendOptions {
    BackendOptions {
        hooked_layers: vec![0, spec.layers.len() - 1],
        max_write_ratio: WRITE_RATIO,
        workspace: workspace.cloned().map(Arc::new),
        ..BackendOptions::default()
    }
}

pub fn start(spec: &ModelSpec, precision: Precision, threads: usize) -> CpuBackend {
    let cpu = CpuOptions { precision, threads: Some(threads) };
    CpuBackend::new(weights(spec), options(spec, None), cpu).unwrap()
}

pub fn exact(spec: &ModelSpec) -> CpuBackend {
    start(spec, Precision::F32, 2)
}

pub fn start_with(spec: &ModelSpec, precision: Precision, workspace: &Workspace) -> CpuBackend {
    let cpu = CpuOptions { precision, threads: Some(2) };
    CpuBackend::new(weights(spec), options(spec, Some(workspace)), cpu).unwrap()
}

/// A workspace whose adapter's entries get real attention weight.
pub fn adapted(spec: &ModelSpec) -> Workspace {
    let shape = WorkspaceShape { probe_dim: 16, slots: 3, slot_dim: 24, iterations: 2 };
    let mut workspace =
        Workspace::seeded(spec.hidden_size, &options(spec, None).hooked_layers, shape, 1);
    let mut adapter = synth::adapter(spec, &workspace, 4, 3, false, 2);
    adapter.logit_bias = vec![1.5, 2.5];
    workspace.adapter = Some(adapter);
    workspace
}

pub fn prompt(len: u32, seed: u32) -> Vec<Token> {
    (0..len).map(|i| (i * i + 31 * i + seed) % 200).collect()
}

/// A greedy batch entry that starts at `cache_index`.
pub fn seq(tokens: &[Token], cache_index: usize) -> BatchEntry<'_> {
    BatchEntry {
        tokens,
        cache_index,
        position: cache_index,
        full_pages: PAGES,
        window_pages: PAGES,
        samples: true,
        ..BatchEntry::default()
    }
}

/// Synthesises [`ENTRIES`] from the first slots, and adds no delta.
pub fn synthesis<'a>(workspace: &'a Workspace, kv_strength: &'a [f32]) -> WorkspaceInput<'a> {
    WorkspaceInput {
        slots: &workspace.initial,
        entries: Some(ENTRIES),
        kv_strength,
        ..WorkspaceInput::default()
    }
}

/// Shows the positions of [`ENTRIES`] in a page.
pub fn shown(page: PageId) -> [VirtualPage; 1] {
    [VirtualPage { page, entries: 0b111 << ENTRIES.first }]
}

/// Shows pages to both hooked layers.
pub fn to_hooked(pages: &[VirtualPage]) -> VirtualPages<'_> {
    VirtualPages { pages, layers: 0b1001 }
}

/// Runs one batch entry, and returns the logprob of every token in the order of their ids.
pub fn logprobs(backend: &mut CpuBackend, seq: BatchEntry<'_>) -> Vec<f32> {
    backend.step(&[seq]).unwrap();
    let mut all = backend.top(0, usize::MAX).unwrap();
    all.sort_by_key(|&(token, _)| token);
    all.into_iter().map(|(_, logprob)| logprob).collect()
}

/// The largest difference between two lists of finite numbers.
pub fn gap(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().chain(expected).all(|value| value.is_finite()));
    found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

pub fn assert_same(found: &[Output], expected: &[Output]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        let close = (found.logprob - expected.logprob).abs() < 1e-3
            && (found.entropy - expected.entropy).abs() < 1e-3;
        assert!(close && found.token == expected.token, "{found:?} is not {expected:?}");
    }
}

pub fn norm(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum::<f32>().sqrt()
}
