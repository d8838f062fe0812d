use ws_core::{BackendOptions, CacheKind, PoolSizes};
use ws_engine::*;

use crate::support::*;

fn serve(backend: BackendOptions, options: EngineOptions) -> Engine {
    start_on(&student_spec(), backend, options)
}

fn cold() -> Engine {
    serve(BackendOptions::default(), EngineOptions { prefix_cache: false, ..Default::default() })
}

/// Room for about this many states, beside the window pages of four sequences.
fn with_states(states: u64) -> BackendOptions {
    let bytes = |kind| PoolSizes::page_bytes(&student_spec(), kind, 4);
    let kv_bytes = Some((2 * states * bytes(CacheKind::State)).max(16 * bytes(CacheKind::Window)));
    BackendOptions { max_sequences: 4, max_step_tokens: 32, kv_bytes, ..Default::default() }
}

#[test]
fn chunked_prefill_and_cached_decoding_agree_across_the_windows_edge() {
    let generated = run(&cold(), request(&cold(), prompt(0, 100), 100));
    let text = [prompt(0, 100), generated.tokens()].concat();
    for max_step_tokens in [4, 23, 512] {
        let backend = BackendOptions { max_sequences: 4, max_step_tokens, ..Default::default() };
        let engine = serve(backend, EngineOptions::default());
        let scoring = Request { score_prompt: true, ..request(&engine, text.clone(), 0) };
        assert_same(&run(&engine, scoring).prompt[99..], &generated.reply);
    }
}

#[test]
fn after_a_rewind_the_state_is_as_if_it_had_never_gone_there() {
    let engine = cold();
    let greedy = || {
        let sampling = SamplingParams { temperature: 0.0, ..Default::default() };
        Request { sampling, ..request(&engine, prompt(0, 110), 60) }
    };
    // The first detour goes back to the prompt's last token.
    for start in [0, 10] {
        let (mut detoured, detour) = (false, prompt(5, 40));
        let request = controlled(greedy(), move |control, now| {
            if !detoured && now.step + 1 == start {
                control.force(prompt(5, 40))?;
            } else if !detoured && now.step + 1 == start + 40 {
                detoured = control.rewind(40) == 40;
            }
            Ok(())
        });
        request.control.withhold(39).unwrap();
        if start == 0 {
            request.control.force(detour).unwrap();
        }
        let found = run(&engine, request);
        assert_eq!(found.outcome.trace.steps.iter().filter(|step| step.rewound).count(), 40);
        assert_same(&found.reply, &run(&engine, greedy()).reply);
    }
    assert_eq!(engine.stats().pages_used, 0);
}

#[test]
fn sequences_short_of_states_are_spilled_or_recomputed_and_lose_nothing() {
    let alone = cold();
    for spill_bytes in [0, 1 << 30] {
        let engine = serve(with_states(12), EngineOptions { spill_bytes, ..Default::default() });
        let holding = |engine: &Engine, seed| {
            let request = controlled(request(engine, prompt(seed, 20), 40), |_, _| Ok(()));
            request.control.withhold(6).unwrap();
            request
        };
        let all = engine.submit_all((0..4).map(|seed| holding(&engine, seed)).collect()).unwrap();
        for (seed, generation) in (0..).zip(all) {
            let expected = run(&alone, holding(&alone, seed));
            assert_same(&collect(generation).unwrap().reply, &expected.reply);
        }
        let stats = engine.stats();
        assert!(stats.preemptions > 0 && (stats.spills > 0) == (spill_bytes > 0), "{stats:?}");
        assert_eq!(stats.pages_used, 0);
    }
}

#[test]
fn a_hold_that_outgrows_the_states_fails_and_the_next_request_works() {
    let engine = serve(with_states(12), EngineOptions::default());
    let greedy = controlled(request(&engine, prompt(0, 5), 100), |_, _| Ok(()));
    greedy.control.withhold(90).unwrap();
    let failed = collect(engine.submit(greedy).unwrap());
    assert!(matches!(failed, Err(Error::KvExhausted { .. })), "{failed:?}");
    assert_eq!(run(&engine, request(&engine, prompt(1, 5), 100)).reply.len(), 100);
}

#[test]
fn a_prefix_is_reused_where_its_state_was_kept() {
    let (warm, cold) = (serve(BackendOptions::default(), EngineOptions::default()), cold());
    let first = [prompt(0, 300), run(&warm, request(&warm, prompt(0, 300), 60)).tokens()].concat();
    for (shared, cached) in [(360, 352), (300, 288), (200, 0)] {
        let text = [&first[..shared], &prompt(9, 9)].concat();
        let found = run(&warm, request(&warm, text.clone(), 20));
        assert_eq!(found.outcome.cached_tokens, cached);
        assert_same(&found.reply, &run(&cold, request(&cold, text, 20)).reply);
    }
}

#[test]
fn sliding_changes_nothing_since_no_layer_sees_what_is_evicted() {
    let options = EngineOptions { context_length: Some(256), keep_first: 32, ..slides() };
    let (sliding, whole) = (serve(BackendOptions::default(), options), cold());
    let found = run(&sliding, request(&sliding, prompt(0, 200), 300));
    assert!(found.outcome.evicted_tokens > 200);
    assert_same(&found.reply, &run(&whole, request(&whole, prompt(0, 200), 300)).reply);
}

#[test]
fn the_cache_does_not_grow_with_the_context() {
    let engine = std::sync::Arc::new(cold());
    let held = |length| {
        let (seen, sizes) = std::sync::mpsc::channel();
        let watched = std::sync::Arc::downgrade(&engine);
        let request = controlled(request(&engine, prompt(0, length), 5), move |_, _| {
            let _ = seen.send(watched.upgrade().unwrap().stats().cache_bytes);
            Ok(())
        });
        run(&engine, request);
        sizes.try_iter().last().unwrap()
    };
    assert!(held(260) > 0);
    assert_eq!(held(260), held(3460));
}
