use ws_engine::*;

use crate::support::*;

#[test]
fn a_cached_prefix_gives_the_cold_result_on_both_sides_of_the_window() {
    let (warm, cold) = (engine(), cold_engine());
    run(&warm, request(&warm, prompt(0, 400), 200));
    for (shared, cached) in [(127, 96), (128, 128), (129, 128), (300, 288), (400, 384)] {
        let text = [prompt(0, shared), prompt(shared, 9)].concat();
        let found = run(&warm, request(&warm, text.clone(), 20));
        assert_eq!(found.outcome.cached_tokens, cached);
        assert_same(&found.reply, &run(&cold, request(&cold, text, 20)).reply);
    }
}

#[test]
fn a_prefix_whose_window_is_gone_is_not_reused() {
    // The full pool keeps all 2500 tokens, while the window pool has long since reused its first
    // pages.
    let backend =
        ws_core::BackendOptions { max_sequences: 1, max_step_tokens: 64, ..Default::default() };
    let (warm, cold) = (start(backend, EngineOptions::default()), cold_engine());
    run(&warm, request(&warm, prompt(0, 2500), 1));
    assert_eq!(run(&warm, request(&warm, prompt(0, 2500), 1)).outcome.cached_tokens, 2496);
    let found = run(&warm, request(&warm, prompt(0, 300), 20));
    assert_eq!(found.outcome.cached_tokens, 0);
    assert_same(&found.reply, &run(&cold, request(&cold, prompt(0, 300), 20)).reply);
}

#[test]
fn scopes_share_nothing() {
    let engine = engine();
    let cached = |scope: &str| {
        let request = Request { cache_scope: scope.into(), ..request(&engine, prompt(0, 100), 1) };
        run(&engine, request).outcome.cached_tokens
    };
    assert_eq!([cached("a"), cached("b"), cached("a")], [0, 0, 96]);
}

#[test]
fn steered_tokens_stay_out_of_the_cache() {
    let (warm, cold) = (engine(), cold_engine());
    let steered = request(&warm, prompt(0, 64), 100);
    steered.control.steer(1, direction(1)).unwrap();
    let text = [prompt(0, 64), run(&warm, steered).tokens()].concat();
    let found = run(&warm, request(&warm, text.clone(), 10));
    // The prompt's last token was steered too, which rules out its page.
    assert_eq!(found.outcome.cached_tokens, 32);
    assert_same(&found.reply, &run(&cold, request(&cold, text, 10)).reply);
}
