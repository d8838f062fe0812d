use ws_core::BackendOptions;
use ws_engine::*;

use crate::support::*;

fn choice(engine: &Engine, seed: u64, recalled: u32) -> Request {
    let control = engine.control(ControlOptions { seed, ..Default::default() });
    control.broadcast(text(recalled, 25)).unwrap();
    control.steer(1, direction(seed as u32)).unwrap();
    Request { max_tokens: Some(12), recall_at: 90, ..Request::new(prompt(0, 150), control) }
}

#[test]
fn choices_compute_their_prompt_and_its_recalled_text_once() {
    for spec in [dense_spec(), spec(), student_spec()] {
        let options = EngineOptions { prefix_cache: false, ..Default::default() };
        let engine = start_on(&spec, BackendOptions::default(), options);
        // The last one reads another text, and so can share nothing.
        let plans = [(1, 7), (2, 7), (3, 7), (4, 8)];
        let build = |&(seed, recalled): &(u64, u32)| choice(&engine, seed, recalled);
        let generations = engine.submit_all(plans.iter().map(build).collect()).unwrap();
        let found: Vec<Run> = generations.into_iter().map(|each| collect(each).unwrap()).collect();
        let cached: Vec<usize> = found.iter().map(|run| run.outcome.cached_tokens).collect();
        assert_eq!(cached, [0, 149, 149, 0]);
        for (found, plan) in found.iter().zip(&plans) {
            assert_same(&found.reply, &run(&engine, build(plan)).reply);
        }
        assert_eq!(engine.stats().pages_used, 0);
    }
}

#[test]
fn more_choices_than_slots_all_run() {
    let engine =
        start(BackendOptions { max_sequences: 3, ..Default::default() }, Default::default());
    let generations = engine.submit_all((0..8).map(|seed| choice(&engine, seed, 7)).collect());
    for (seed, generation) in (0..).zip(generations.unwrap()) {
        assert_same(
            &collect(generation).unwrap().reply,
            &run(&engine, choice(&engine, seed, 7)).reply,
        );
    }
}
