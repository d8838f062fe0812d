//! Plain steps: chunks, batches, steering and outputs.

use std::sync::Arc;

use ws_core::{
    Backend, BatchEntry, Output, PageId, SamplingMetadata, Token, VirtualPage, VirtualPages,
};
use ws_cpu::Precision;
use ws_model::synth;

use crate::support::{
    PAGES, WINDOW, WRITE_RATIO, assert_same, exact, gpt_oss, norm, prompt, seq, start,
};

#[test]
fn a_prompt_in_chunks_scores_as_it_does_whole_across_the_window_edge() {
    let tokens = prompt(61, 0);
    for spec in [gpt_oss(), synth::tiny_llama()] {
        let scoring = |start: usize, end: usize| BatchEntry {
            targets: &tokens[start + 1..=end],
            samples: false,
            ..seq(&tokens[start..end], start)
        };
        let whole = exact(&spec).step(&[scoring(0, 60)]).unwrap();
        let (mut backend, mut chunked) = (exact(&spec), Vec::new());
        for edges in [0, 7, WINDOW, WINDOW + 1, 33, 59, 60].windows(2) {
            chunked.extend(backend.step(&[scoring(edges[0], edges[1])]).unwrap());
        }
        assert_same(&chunked, &whole);
    }
}

#[test]
fn window_pages_behind_the_window_are_never_read() {
    let (spec, tokens) = (gpt_oss(), prompt(100, 1));
    let expected = exact(&spec).step(&[seq(&tokens, 0)]).unwrap();
    let mut backend = exact(&spec);
    assert!(
        backend.step(&[BatchEntry { samples: false, ..seq(&tokens[..99], 0) }]).unwrap().is_empty()
    );
    let window_pages = &[PageId::MAX, PageId::MAX, PAGES[2], PAGES[3]];
    assert_same(
        &backend.step(&[BatchEntry { window_pages, ..seq(&tokens[99..], 99) }]).unwrap(),
        &expected,
    );
}

#[test]
fn entries_in_a_batch_answer_as_they_do_alone() {
    let (spec, long, short) = (gpt_oss(), prompt(40, 2), prompt(3, 3));
    let batch = [
        BatchEntry { targets: &long[1..3], ..seq(&long, 0) },
        BatchEntry { slot: 1, full_pages: &[5], window_pages: &[6], ..seq(&short, 0) },
    ];
    let alone: Vec<Output> =
        batch.chunks(1).flat_map(|seq| exact(&spec).step(seq).unwrap()).collect();
    assert_eq!(alone.len(), 4);
    assert_same(&exact(&spec).step(&batch).unwrap(), &alone);
}

#[test]
fn pages_given_as_virtual_read_as_the_sequences_own() {
    let (mut backend, tokens) = (exact(&synth::tiny_llama()), prompt(45, 4));
    let own = backend.step(&[seq(&tokens, 0)]).unwrap();
    let shown = [(PAGES[0], u32::MAX), (PAGES[1], 0xff)]
        .map(|(page, entries)| VirtualPage { page, entries });
    let rest = BatchEntry {
        position: 40,
        full_pages: &[7],
        recalled: VirtualPages { pages: &shown, layers: u128::MAX },
        ..seq(&tokens[40..], 0)
    };
    assert_same(&backend.step(&[rest]).unwrap(), &own);
}

#[test]
fn fast_stays_near_exact_on_any_number_of_threads() {
    let (spec, tokens) = (synth::tiny_llama(), prompt(41, 5));
    let batch = [BatchEntry { targets: &tokens[1..], samples: false, ..seq(&tokens[..40], 0) }];
    let expected = exact(&spec).step(&batch).unwrap();
    let found = start(&spec, Precision::Fast, 1).step(&batch).unwrap();
    assert_eq!(start(&spec, Precision::Fast, 3).step(&batch).unwrap(), found);
    let errors = found.iter().zip(&expected).map(|(a, b)| (a.logprob - b.logprob).abs());
    let mean_error = errors.sum::<f32>() / 40.0;
    assert!(mean_error < 0.2, "{mean_error}");
}

#[test]
fn a_long_direction_is_clipped_to_its_share_of_the_residual() {
    let (spec, tokens) = (gpt_oss(), prompt(5, 6));
    let mut backend = exact(&spec);
    let mut steered = |length: f32| {
        let mut direction = vec![0.0f32; spec.hidden_size];
        direction[3] = length;
        let steering: [Option<Arc<[f32]>>; 1] = [Some(direction.into())];
        backend
            .step(&[BatchEntry { steering: &steering, steered_from: 4, ..seq(&tokens, 0) }])
            .unwrap();
        (backend.residual(0, 0).unwrap(), backend.residual(0, 1).unwrap())
    };
    let (before, plain) = steered(0.0);
    let limit = WRITE_RATIO * norm(&before);
    let (captured, clipped) = steered(1000.0 * limit);
    assert_eq!(captured, before, "the residual is read before it is steered");

    let distance = |other: &[f32]| {
        let gaps: Vec<f32> = clipped.iter().zip(other).map(|(a, b)| a - b).collect();
        norm(&gaps) / norm(&clipped)
    };
    assert!(distance(&steered(limit).1) < 1e-4);
    assert!(distance(&steered(limit / 2.0).1) > 1e-3);
    assert!(distance(&plain) > 1e-3);
}

#[test]
fn steering_starts_at_the_token_that_it_names() {
    // With routing, later tokens change the sizes of the experts' products, and so their rounding.
    let (spec, tokens) = (synth::tiny_llama(), prompt(6, 7));
    let steering: [Option<Arc<[f32]>>; 2] = [None, Some(vec![1.0f32; spec.hidden_size].into())];
    let scoring = BatchEntry { targets: &tokens[1..], ..seq(&tokens, 0) };
    let steered = BatchEntry { steering: &steering, steered_from: 4, ..scoring.clone() };
    let plain = exact(&spec).step(&[scoring]).unwrap();
    let steered = exact(&spec).step(&[steered]).unwrap();
    assert_eq!(steered[..4], plain[..4]);
    assert_ne!(steered[4], plain[4]);
}

#[test]
fn outputs_and_top_give_the_models_own_logprobs() {
    let (spec, tokens) = (synth::tiny_llama(), prompt(4, 8));
    let mut backend = exact(&spec);
    let greedy = backend.step(&[seq(&tokens, 0)]).unwrap()[0];
    let all = backend.top(0, usize::MAX).unwrap();
    assert_eq!(all[0], (greedy.token, greedy.logprob));
    assert!((all.iter().map(|entry| entry.1.exp()).sum::<f32>() - 1.0).abs() < 1e-4);

    let (token, logprob) = all[9];
    let logit_bias: Arc<[(Token, f32)]> = vec![(token, 1000.0)].into();
    let pushed = SamplingMetadata {
        logit_bias: Some(logit_bias),
        temperature: 0.5,
        ..SamplingMetadata::default()
    };
    for sampling in
        [pushed, SamplingMetadata { forced: Some(token), ..SamplingMetadata::default() }]
    {
        backend.forward(&[seq(&tokens, 0)]).unwrap();
        let found = backend.sample(&[sampling]).unwrap();
        assert_same(&found, &[Output { token, logprob, entropy: greedy.entropy }]);
    }
}

#[test]
fn an_entry_that_breaks_the_contract_gets_an_error_that_names_the_cause() {
    let (mut backend, tokens) = (exact(&gpt_oss()), prompt(40, 9));
    let short_mask =
        SamplingMetadata { mask: Some(vec![1u32].into()), ..SamplingMetadata::default() };
    let cases = [
        (seq(&[], 0), "no tokens"),
        (seq(&[Token::MAX], 0), "token id"),
        (BatchEntry { slot: 16, ..seq(&tokens, 0) }, "slot"),
        (BatchEntry { full_pages: &[0], ..seq(&tokens, 0) }, "page table"),
        (BatchEntry { window_pages: &[0, PageId::MAX], ..seq(&tokens, 0) }, "window page"),
        (BatchEntry { targets: &tokens, ..seq(&tokens, 0) }, "outputs"),
    ];
    for (seq, cause) in cases {
        let message = backend.step(&[seq]).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!(backend.top(0, 1).is_err());
    assert!(backend.residual(0, 0).is_err());
    backend.forward(&[seq(&tokens, 0)]).unwrap();
    assert!(backend.sample(&[short_mask]).unwrap_err().to_string().contains("mask"));
    assert!(backend.sample(&[]).unwrap_err().to_string().contains("rules for 1 samples"));
}
