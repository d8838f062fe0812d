use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use ws_core::{BatchEntry, CacheKind, ModelSpec, VirtualPage, VirtualPages};
use ws_model::synth;

use super::{Heads, empty};
use crate::Precision;
use crate::cache::SynthesisedKv;
use crate::device::Device;

const HEADS: usize = 6;
const KV_HEADS: usize = 2;
/// More than a line, and not whole vectors.
const HEAD_DIM: usize = 40;
const WINDOW: usize = 21;
const TOKENS: usize = 75;
const SINKS: [f32; HEADS] = [0.0, 1.0, -2.0, 4.0, 2.5, -0.5];

fn spec() -> ModelSpec {
    ModelSpec {
        heads: HEADS,
        kv_heads: KV_HEADS,
        head_dim: HEAD_DIM,
        layers: vec![CacheKind::Window, CacheKind::Full, CacheKind::Full],
        window: WINDOW,
        ..synth::tiny_gpt_oss()
    }
}

fn random_heads(layer: usize, tokens: usize, seed: u64) -> Heads<'static> {
    let mut source = StdRng::seed_from_u64(seed);
    let mut random = |heads: usize| -> Vec<f32> {
        (0..tokens * heads * HEAD_DIM).map(|_| source.random_range(-2.0..2.0)).collect()
    };
    let (queries, keys, values) = (random(HEADS), random(KV_HEADS), random(KV_HEADS));
    Heads { layer, queries, keys, values, sinks: Some(SINKS.as_slice()) }
}

/// One token's answer in F64, over entries given as their source, token and bias.
fn formula(queries: &[f32], entries: &[(&Heads<'_>, usize, f64)]) -> Vec<f64> {
    let mut answer = Vec::new();
    for (head, query) in queries.chunks(HEAD_DIM).enumerate() {
        let mut total = f64::from(SINKS[head]).exp();
        let mut sums = [0.0f64; HEAD_DIM];
        for &(source, token, bias) in entries {
            let start = (token * KV_HEADS + head / (HEADS / KV_HEADS)) * HEAD_DIM;
            let pairs = query.iter().zip(&source.keys[start..]);
            let dot: f64 = pairs.map(|(&q, &k)| f64::from(q) * f64::from(k)).sum();
            let weight = (dot / (HEAD_DIM as f64).sqrt() + bias).exp();
            total += weight;
            for (sum, &value) in sums.iter_mut().zip(&source.values[start..]) {
                *sum += weight * f64::from(value);
            }
        }
        answer.extend(sums.map(|sum| sum / total));
    }
    answer
}

fn assert_close(device: &Device, found: &[f32], expected: &[f64]) {
    let limit = if device.precision == Precision::Fast { 5e-3 } else { 1e-5 };
    assert_eq!(found.len(), expected.len());
    for (&found, &expected) in found.iter().zip(expected) {
        let error = (f64::from(found) - expected).abs();
        assert!(error < limit, "{found} is not {expected} on {:?}", device.isa);
    }
}

fn devices() -> impl Iterator<Item = Device> {
    Device::each(Precision::Fast).chain(Device::each(Precision::F32))
}

fn seq(tokens: &[u32]) -> BatchEntry<'_> {
    BatchEntry { tokens, full_pages: &[4, 0, 2], window_pages: &[1, 3, 0], ..BatchEntry::default() }
}

#[test]
fn attention_with_a_sink_follows_the_formula_in_full_and_window_layers() {
    let (spec, batch) = (spec(), [seq(&[0; TOKENS])]);
    for device in devices() {
        for (layer, reach) in [(0, WINDOW), (2, TOKENS)] {
            let mut attention = empty(&spec, device.precision);
            attention.allocate(&spec, &batch);
            let found = attention.attend(&device, &spec, &batch, random_heads(layer, TOKENS, 1));

            let heads = random_heads(layer, TOKENS, 1);
            let mut expected = Vec::new();
            for (token, queries) in heads.queries.chunks(HEADS * HEAD_DIM).enumerate() {
                let seen = (token + 1).saturating_sub(reach)..=token;
                let entries: Vec<_> = seen.map(|seen| (&heads, seen, 0.0)).collect();
                expected.extend(formula(queries, &entries));
            }
            assert_close(&device, &found, &expected);
        }
    }
}

#[test]
fn a_virtual_page_shows_only_its_entries_and_only_to_its_full_layers() {
    let spec = spec();
    let shown =
        VirtualPages { pages: &[VirtualPage { page: 4, entries: 0x8000_000d }], layers: 0b011 };
    let writer = [seq(&[0; 32])];
    let reader = [BatchEntry { full_pages: &[1], recalled: shown, ..seq(&[0]) }];
    for device in devices() {
        let mut attention = empty(&spec, device.precision);
        attention.allocate(&spec, &writer);
        attention.allocate(&spec, &reader);
        for layer in 0..3 {
            // Entry 1 is hidden, so not even a NaN there may matter.
            let mut spoilt = random_heads(layer, 32, 2);
            spoilt.keys[KV_HEADS * HEAD_DIM] = f32::NAN;
            spoilt.values[KV_HEADS * HEAD_DIM] = f32::NAN;
            attention.attend(&device, &spec, &writer, spoilt);
            let found = attention.attend(&device, &spec, &reader, random_heads(layer, 1, 3));

            let (stored, own) = (random_heads(layer, 32, 2), random_heads(layer, 1, 3));
            let mut entries = vec![(&own, 0, 0.0)];
            if layer == 1 {
                entries.extend([0, 2, 3, 31].map(|token| (&stored, token, 0.0)));
            }
            assert_close(&device, &found, &formula(&own.queries, &entries));
        }
    }
}

#[test]
fn a_layer_that_shares_kv_reads_the_last_caching_layer_of_its_kind() {
    let (full, window) = (CacheKind::Full, CacheKind::Window);
    let layers = vec![full, window, full, window, full];
    let (spec, batch) = (ModelSpec { layers, shared_kv_layers: 2, ..spec() }, [seq(&[0; TOKENS])]);
    assert_eq!([full, window].map(|kind| spec.count_layers(kind)), [2, 1]);
    for device in devices() {
        let mut attention = empty(&spec, device.precision);
        attention.allocate(&spec, &batch);
        let mut own = Vec::new();
        for layer in 0..3 {
            let heads = random_heads(layer, TOKENS, layer as u64);
            own.push(attention.attend(&device, &spec, &batch, heads));
        }
        for (layer, source) in [(3, 1_usize), (4, 2)] {
            let heads = random_heads(layer, TOKENS, source as u64);
            let heads = Heads { keys: Vec::new(), values: Vec::new(), ..heads };
            assert_eq!(attention.attend(&device, &spec, &batch, heads), own[source]);
        }
    }
}

#[test]
fn only_a_synthesised_page_adds_its_entries_biases_and_a_shut_entry_is_never_read() {
    const WIDTH: usize = KV_HEADS * HEAD_DIM;
    let (spec, own, mut stored) = (spec(), random_heads(2, 1, 4), random_heads(2, 3, 5));
    stored.values[2 * WIDTH] = f32::NAN;
    let biases = [(0, 1.5), (17, -0.5), (18, f32::NEG_INFINITY)];
    for device in devices() {
        let mut attention = empty(&spec, device.precision);
        for (token, (entry, bias)) in biases.into_iter().enumerate() {
            let part = |all: &[f32]| all[token * WIDTH..][..WIDTH].to_vec();
            let (keys, values) = (part(&stored.keys), part(&stored.values));
            let made = SynthesisedKv { page: 3, entry, page_layer: 1, keys, values, bias };
            attention.insert(made);
        }
        for (synthesised, entries, added) in
            [(true, 0x6_0001, [1.5, -0.5]), (false, 0x2_0001, [0.0, 0.0])]
        {
            let shown = VirtualPages { pages: &[VirtualPage { page: 3, entries }], layers: 0b100 };
            let batch = [match synthesised {
                true => BatchEntry { synthesised: shown, ..seq(&[0]) },
                false => BatchEntry { recalled: shown, ..seq(&[0]) },
            }];
            attention.allocate(&spec, &batch);
            let found = attention.attend(&device, &spec, &batch, random_heads(2, 1, 4));
            let seen = [(&own, 0, 0.0), (&stored, 0, added[0]), (&stored, 1, added[1])];
            assert_close(&device, &found, &formula(&own.queries, &seen));
        }
    }
}
