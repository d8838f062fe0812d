//! Moving, rotating, spilling and restoring pages.

use ws_core::{Backend, BatchEntry, CacheKind, PageId, Pairing};
use ws_cpu::{CpuBackend, CpuOptions, Precision};
use ws_model::DType;
use ws_model::synth::{self, SynthOptions};

use crate::support::{
    ENTRIES, PAGES, adapted, exact, gap, gpt_oss, logprobs, options, prompt, seq, shown, start,
    start_with, synthesis, to_hooked, yarn_llama,
};

const POOLS: [CacheKind; 2] = [CacheKind::Full, CacheKind::Window];

#[test]
fn moved_and_rotated_pages_give_the_logits_of_a_run_at_the_shifted_positions() {
    let tokens = prompt(51, 1);
    let cases = [
        (synth::tiny_llama(), Precision::F32, 2e-3),
        (gpt_oss(), Precision::F32, 2e-3),
        (yarn_llama(Pairing::Adjacent), Precision::Fast, 5e-2),
    ];
    for (spec, precision, limit) in cases {
        let weights = synth::weights(&spec, &SynthOptions::uniform(DType::F32));
        let cpu = CpuOptions { precision, threads: Some(2) };
        let mut backend = CpuBackend::new(weights, options(&spec, None), cpu).unwrap();
        for (from, to) in [(100, 30), (5, 42)] {
            let expected = logprobs(&mut backend, BatchEntry { position: to, ..seq(&tokens, 0) });
            backend.step(&[BatchEntry { position: from, ..seq(&tokens[..50], 0) }]).unwrap();
            let last = BatchEntry { position: to + 50, ..seq(&tokens[50..], 50) };
            assert!(gap(&logprobs(&mut backend, last.clone()), &expected) > 2.0 * limit);

            // One page is copied, and the other is rotated in place.
            let moves = [(PAGES[0], 9), (PAGES[1], PAGES[1])];
            for pool in POOLS.into_iter().filter(|&pool| spec.count_layers(pool) > 0) {
                backend.move_pages(pool, &moves, to as i32 - from as i32).unwrap();
            }
            let pages = [9, PAGES[1]];
            let moved = BatchEntry { full_pages: &pages, window_pages: &pages, ..last };
            let error = gap(&logprobs(&mut backend, moved), &expected);
            assert!(error < limit, "{error} in {:?} at {precision:?}", spec.family);
        }
    }
}

#[test]
fn a_move_leaves_its_source_as_it_was() {
    let (mut backend, tokens) = (exact(&synth::tiny_llama()), prompt(20, 2));
    backend.step(&[seq(&tokens[..19], 0)]).unwrap();
    let expected = logprobs(&mut backend, seq(&tokens[19..], 19));
    backend.move_pages(CacheKind::Full, &[(PAGES[0], 9)], 11).unwrap();
    assert_eq!(logprobs(&mut backend, seq(&tokens[19..], 19)), expected);
}

#[test]
fn a_spilled_page_is_restored_exactly_to_another_after_its_own_was_reused() {
    let (spec, tokens) = (gpt_oss(), prompt(21, 3));
    for precision in [Precision::Fast, Precision::F32] {
        let mut backend = start(&spec, precision, 2);
        backend.step(&[seq(&tokens[..20], 0)]).unwrap();
        let spilled = POOLS.map(|pool| backend.spill(pool, PAGES[0]).unwrap());
        let expected = logprobs(&mut backend, seq(&tokens[20..], 20));

        backend.step(&[seq(&prompt(32, 4), 0)]).unwrap();
        for page in &spilled {
            backend.restore(page, 8).unwrap();
        }
        let restored =
            BatchEntry { full_pages: &[8], window_pages: &[8], ..seq(&tokens[20..], 20) };
        assert_eq!(logprobs(&mut backend, restored), expected);
    }
}

#[test]
fn synthesised_entries_keep_their_biases_when_moved_or_spilled() {
    let spec = yarn_llama(Pairing::Adjacent);
    let workspace = adapted(&spec);
    let mut backend = start_with(&spec, Precision::F32, &workspace);
    let inputs = Some(synthesis(&workspace, &[0.0, 0.5]));
    backend.step(&[BatchEntry { position: 40, workspace: inputs, ..seq(&[1], 0) }]).unwrap();

    backend.move_pages(CacheKind::Full, &[(ENTRIES.page, 10)], 0).unwrap();
    backend.move_pages(CacheKind::Full, &[(ENTRIES.page, 11)], -30).unwrap();
    let spilled = backend.spill(CacheKind::Full, ENTRIES.page).unwrap();
    backend.restore(&spilled, 12).unwrap();

    let mut read = |page: PageId, position: usize, synthesised: bool| {
        let (pages, mut entry) = (shown(page), BatchEntry { position, ..seq(&[2], 0) });
        *(if synthesised { &mut entry.synthesised } else { &mut entry.recalled }) =
            to_hooked(&pages);
        logprobs(&mut backend, entry)
    };
    let expected = read(ENTRIES.page, 45, true);
    assert!(gap(&read(ENTRIES.page, 45, false), &expected) > 1e-2);
    assert_eq!(read(10, 45, true), expected);
    assert!(gap(&read(11, 15, true), &expected) < 1e-3);
    assert_eq!(read(12, 45, true), expected);
}

#[test]
fn a_move_spill_or_restore_that_breaks_the_contract_gets_an_error_that_names_the_cause() {
    let (spec, full) = (synth::tiny_llama(), CacheKind::Full);
    let mut backend = exact(&spec);
    let own = backend.spill(full, 0).unwrap();
    let narrower = start(&spec, Precision::Fast, 1).spill(full, 0).unwrap();
    let smaller = exact(&gpt_oss()).spill(full, 0).unwrap();
    let cases = [
        (backend.move_pages(full, &[(0, PageId::MAX)], 1), "full-attention page"),
        (backend.move_pages(full, &[(0, 2), (1, 2)], 1), "two moves"),
        (backend.move_pages(full, &[(0, 1), (1, 2)], 1), "both a source"),
        (backend.spill(CacheKind::Window, 0).map(drop), "window page"),
        (backend.restore(&own, PageId::MAX), "full-attention page"),
        (backend.restore(&narrower, 0), "this backend spilled"),
        (backend.restore(&smaller, 0), "this backend spilled"),
    ];
    for (outcome, cause) in cases {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
