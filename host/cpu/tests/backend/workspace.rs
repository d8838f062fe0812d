//! Synthesised entries, the delta, and what is read back.

use std::sync::Arc;

use ws_core::{
    Backend, BatchEntry, Entries, ModelSpec, Pairing, Token, VirtualPages, Workspace,
    WorkspaceInput,
};
use ws_cpu::{CpuBackend, CpuOptions, Precision};
use ws_model::{Linear, Weights, synth};

use crate::support::{
    ENTRIES, WRITE_RATIO, adapted, exact, gap, gpt_oss, logprobs, norm, options, prompt, seq,
    shown, start, start_with, synthesis, to_hooked, weights, yarn_llama,
};

#[test]
fn a_shut_adapter_or_none_leaves_the_logits_bit_equal_to_the_base_models() {
    let (tokens, pages) = (prompt(40, 1), shown(ENTRIES.page));
    let last = |backend: &mut CpuBackend, last_seq: BatchEntry<'_>| -> Vec<u32> {
        backend.step(&[seq(&tokens[..39], 0)]).unwrap();
        logprobs(backend, last_seq).into_iter().map(f32::to_bits).collect()
    };
    for (spec, precision) in [(gpt_oss(), Precision::Fast), (synth::tiny_llama(), Precision::F32)] {
        let base = last(&mut start(&spec, precision, 2), seq(&tokens[39..], 39));
        let hooked = |workspace: &Workspace, strength: f32| {
            let strengths = [strength; 2];
            let entries = workspace.adapter.as_ref().map(|_| ENTRIES);
            let inputs = WorkspaceInput {
                entries,
                delta_strength: &strengths,
                ..synthesis(workspace, &strengths)
            };
            let synthesised = to_hooked(&pages[..usize::from(entries.is_some())]);
            let hooked =
                BatchEntry { workspace: Some(inputs), synthesised, ..seq(&tokens[39..], 39) };
            last(&mut start_with(&spec, precision, workspace), hooked)
        };

        let mut workspace = adapted(&spec);
        assert_ne!(hooked(&workspace, 1.0), base);
        assert_eq!(hooked(&workspace, 0.0), base);
        let adapter = workspace.adapter.as_mut().unwrap();
        adapter.logit_bias.fill(f32::NEG_INFINITY);
        adapter.layer_gate.fill(0.0);
        assert_eq!(hooked(&workspace, 1.0), base);
        workspace.adapter = None;
        assert_eq!(hooked(&workspace, 1.0), base);
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn apply(linear: &Linear, input: &[f32]) -> Vec<f32> {
    let mut numbers = vec![0.0; input.len()];
    let output = |index: usize| {
        linear.weight.dequantize_row(index, &mut numbers);
        dot(&numbers, input)
    };
    (0..linear.weight.rows()).map(output).collect()
}

/// One head after RoPE, with its pairs as halves whichever way they came.
fn rope(spec: &ModelSpec, head: &[f32], pairing: Pairing, position: usize) -> Vec<f32> {
    let (pairs, mut rotated) = (head.len() / 2, vec![0.0; head.len()]);
    for (pair, frequency) in spec.rope.frequencies.iter().enumerate() {
        let (x, y) = match pairing {
            Pairing::Halves => (head[pair], head[pairs + pair]),
            Pairing::Adjacent => (head[2 * pair], head[2 * pair + 1]),
        };
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        rotated[pair] = spec.rope.scale * (x * cos - y * sin);
        rotated[pairs + pair] = spec.rope.scale * (x * sin + y * cos);
    }
    rotated
}

/// A Llama's first post-attention residual for a lone token at `position`, which also sees
/// entries that were made at `made_at`.
fn formula(
    weights: &Weights,
    token: Token,
    position: usize,
    entries: &[Vec<f32>],
    made_at: usize,
    bias: f32,
) -> Vec<f32> {
    let (spec, layer) = (&weights.spec, &weights.layers[0]);
    let (dim, pairing) = (spec.head_dim, spec.rope.pairing);
    let mut embedded = vec![0.0; spec.hidden_size];
    weights.embedding.dequantize_row(token as usize, &mut embedded);
    let rms = (dot(&embedded, &embedded) / embedded.len() as f32 + spec.norm_eps).sqrt();
    let input: Vec<f32> =
        embedded.iter().zip(&layer.attention_norm).map(|(x, gain)| x / rms * gain).collect();
    let [queries, keys, values] = [0, 1, 2].map(|part| apply(layer.mixer.inputs()[part], &input));

    let mut attended: Vec<f32> = Vec::new();
    for (head, query) in queries.chunks(dim).enumerate() {
        let query = rope(spec, query, pairing, position);
        let score = |key: Vec<f32>| dot(&query, &key) / (dim as f32).sqrt();
        let at = head / (spec.heads / spec.kv_heads) * dim;
        let own = score(rope(spec, &keys[at..at + dim], pairing, position));
        let mut seen = vec![(own.exp(), &values[at..])];
        for entry in entries {
            let key = rope(spec, &entry[at..at + dim], Pairing::Halves, made_at);
            seen.push(((score(key) + bias).exp(), &entry[keys.len() + at..]));
        }
        let total: f32 = seen.iter().map(|&(weight, _)| weight).sum();
        attended.extend(
            (0..dim).map(|i| {
                seen.iter().map(|&(weight, value)| weight / total * value[i]).sum::<f32>()
            }),
        );
    }
    embedded.iter().zip(apply(&layer.output, &attended)).map(|(x, update)| x + update).collect()
}

#[test]
fn entries_follow_the_formula_when_made_and_in_a_later_step_under_both_pairings() {
    for pairing in [Pairing::Halves, Pairing::Adjacent] {
        let spec = yarn_llama(pairing);
        let (weights, workspace, pages) = (weights(&spec), adapted(&spec), shown(ENTRIES.page));
        let adapter = workspace.adapter.as_ref().unwrap();
        let entries: Vec<_> =
            (0..ENTRIES.count).map(|entry| adapter.entry(0, entry, &workspace.initial)).collect();
        let bias = adapter.logit_bias[0] + 0.25f32.ln();

        let mut backend = start_with(&spec, Precision::F32, &workspace);
        for (position, inputs) in [(9, Some(synthesis(&workspace, &[0.25, 1.0]))), (14, None)] {
            let lone = BatchEntry {
                position,
                synthesised: to_hooked(&pages),
                workspace: inputs,
                ..seq(&[7], 0)
            };
            backend.step(&[lone]).unwrap();
            let found = backend.residual(0, 0).unwrap();
            let error = gap(&found, &formula(&weights, 7, position, &entries, 9, bias));
            assert!(error < 2e-4, "{error} at {position} with {pairing:?}");
            assert!(gap(&found, &formula(&weights, 7, position, &[], 9, bias)) > 1e-2);
        }
    }
}

#[test]
fn the_last_tokens_delta_and_direction_are_summed_and_then_clipped() {
    let (spec, tokens) = (synth::tiny_llama(), prompt(5, 2));
    let workspace = adapted(&spec);
    let mut backend = start_with(&spec, Precision::F32, &workspace);
    backend.step(&[seq(&tokens, 0)]).unwrap();
    let residual = backend.residual(0, 0).unwrap();
    let delta = workspace.adapter.as_ref().unwrap().delta(0, &workspace.initial, &residual);
    let limit = WRITE_RATIO * norm(&residual);

    // Each of the two parts has this share of the limit.
    for share in [0.3, 3.0] {
        let strengths = [share * limit / norm(&delta), 0.0];
        let mut direction = vec![0.0f32; spec.hidden_size];
        direction[3] = share * limit;
        let sum: Vec<f32> =
            direction.iter().zip(&delta).map(|(own, delta)| own + strengths[0] * delta).collect();
        let written = norm(&sum).min(limit);
        let [apart, summed]: [[Option<Arc<[f32]>>; 1]; 2] =
            [direction, sum].map(|numbers| [Some(numbers.into())]);

        let steered = BatchEntry { steering: &summed, steered_from: 4, ..seq(&tokens, 0) };
        let expected = logprobs(&mut backend, steered.clone());
        let inputs = WorkspaceInput {
            slots: &workspace.initial,
            delta_strength: &strengths,
            ..WorkspaceInput::default()
        };
        let found = logprobs(
            &mut backend,
            BatchEntry { steering: &apart, workspace: Some(inputs), ..steered },
        );
        assert!(gap(&found, &expected) < 1e-3);
        assert!(
            gap(&backend.workspace_output(0).unwrap().write_norms, &[written, 0.0]) < 1e-4 * limit
        );
    }
}

#[test]
fn each_entrys_workspace_output_comes_from_its_own_residuals_slots_and_offers() {
    let (spec, tokens) = (gpt_oss(), prompt(6, 3));
    let (workspace, pages) = (adapted(&spec), shown(ENTRIES.page));
    let slots: Vec<f32> = workspace.initial.iter().map(|value| 0.1 - value / 2.0).collect();
    let offers: Vec<f32> = (0..2 * workspace.shape.probe_dim).map(|i| (i as f32).sin()).collect();
    let offered = WorkspaceInput { slots: &slots, offers: &offers, ..WorkspaceInput::default() };
    let writing =
        WorkspaceInput { delta_strength: &[1.0, 1.0], ..synthesis(&workspace, &[1.0, 0.5]) };
    let batch = [
        BatchEntry {
            slot: 2,
            targets: &tokens[1..3],
            workspace: Some(offered.clone()),
            ..seq(&tokens, 0)
        },
        BatchEntry {
            full_pages: &[5],
            window_pages: &[5],
            synthesised: to_hooked(&pages),
            workspace: Some(writing.clone()),
            ..seq(&[9], 0)
        },
    ];
    let mut backend = start_with(&spec, Precision::F32, &workspace);
    backend.step(&batch).unwrap();

    assert!(backend.workspace_output(1).is_err(), "a target has no reading");
    for (output, inputs) in [(2, offered), (3, writing)] {
        let probe = |hook: usize| workspace.probe(hook, &backend.residual(output, hook).unwrap());
        let probes: Vec<f32> = (0..2).flat_map(probe).collect();
        let candidates = [probes.as_slice(), inputs.offers].concat();
        let found = backend.workspace_output(output).unwrap();
        assert_eq!(found.probes, probes);
        assert_eq!(*found.slots, workspace.next_slots(inputs.slots, &candidates));
    }

    let (quiet, loud) =
        (backend.workspace_output(2).unwrap(), backend.workspace_output(3).unwrap());
    assert_eq!([quiet.write_norms, quiet.kv_norms].concat(), [0.0; 4]);
    assert!(loud.write_norms.iter().all(|&written| written > 0.0));
    let adapter = workspace.adapter.as_ref().unwrap();
    let made: Vec<f32> =
        (0..ENTRIES.count).flat_map(|entry| adapter.entry(1, entry, &workspace.initial)).collect();
    // The first hook is a window layer, which gets no entries.
    assert!(gap(&loud.kv_norms, &[0.0, norm(&made)]) < 1e-4 * norm(&made));
}

#[test]
fn a_workspace_entry_that_breaks_the_contract_gets_an_error_that_names_the_cause() {
    let spec = synth::tiny_llama();
    let workspace = adapted(&spec);
    let good = synthesis(&workspace, &[1.0, 1.0]);
    let with = |inputs| BatchEntry { workspace: Some(inputs), ..seq(&[1], 0) };
    let placed = |entries| with(WorkspaceInput { entries: Some(entries), ..good.clone() });
    let everywhere = VirtualPages { pages: &shown(0), layers: u128::MAX };
    let cases = [
        (BatchEntry { samples: false, ..with(good.clone()) }, "no draw"),
        (BatchEntry { tokens: &[1, 2], ..with(good.clone()) }, "one token"),
        (BatchEntry { synthesised: everywhere, ..seq(&[1], 0) }, "hooked layers"),
        (with(WorkspaceInput { slots: &[0.0], ..good.clone() }), "slots"),
        (with(WorkspaceInput { offers: &[0.0; 9 * 16], ..good.clone() }), "offers"),
        (with(WorkspaceInput { kv_strength: &[1.0, -0.5], ..good.clone() }), "kv_strength"),
        (with(WorkspaceInput { delta_strength: &[1.0], ..good.clone() }), "delta_strength"),
        (placed(Entries { count: 5, ..ENTRIES }), "count of entries"),
        (placed(Entries { first: 30, ..ENTRIES }), "last entry"),
        (placed(Entries { page: u32::MAX, ..ENTRIES }), "full-attention page"),
    ];
    let refusal = |backend: &mut CpuBackend, seq: BatchEntry<'_>| {
        backend.step(&[seq]).unwrap_err().to_string()
    };
    let mut backend = start_with(&spec, Precision::F32, &workspace);
    for (seq, cause) in cases {
        let message = refusal(&mut backend, seq);
        assert!(message.contains(cause), "{message}");
    }
    assert!(refusal(&mut exact(&spec), with(good.clone())).contains("no workspace"));
    let bare = Workspace { adapter: None, ..workspace.clone() };
    let mut backend = start_with(&spec, Precision::F32, &bare);
    assert!(refusal(&mut backend, with(good.clone())).contains("no adapter"));
}

#[test]
fn a_workspace_made_for_other_layers_or_another_model_is_refused() {
    let spec = synth::tiny_llama();
    let elsewhere = Workspace { layers: vec![0, 1], ..adapted(&spec) };
    for (workspace, cause) in [(elsewhere, "hooked layers"), (adapted(&gpt_oss()), "numbers in")] {
        let options = options(&spec, Some(&workspace));
        let refused = CpuBackend::new(weights(&spec), options, CpuOptions::default());
        let message = refused.err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
