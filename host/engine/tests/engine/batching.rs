use ws_core::BackendOptions;
use ws_engine::*;

use crate::support::*;

/// Odd requests change their steering as they go, and every third scores its prompt.
fn varied(engine: &Engine, index: u32) -> Request {
    let request = Request {
        score_prompt: index.is_multiple_of(3),
        ..request(engine, prompt(index, 20 + 17 * index), 150)
    };
    controlled(request, move |control, now| match index % 2 == 1 && now.step % 20 == 3 {
        true => control.steer(1, direction(now.step).filter(|_| now.step != 43)),
        false => Ok(()),
    })
}

fn assert_each_runs_as_if_alone(engine: &Engine) {
    let generations =
        engine.submit_all((0..7).map(|index| varied(engine, index)).collect()).unwrap();
    let alone = cold_engine();
    for (index, generation) in (0..).zip(generations) {
        let (found, expected) = (collect(generation).unwrap(), run(&alone, varied(&alone, index)));
        assert_same(&found.prompt, &expected.prompt);
        assert_same(&found.reply, &expected.reply);
    }
    assert_eq!(engine.stats().pages_used, 0);
}

#[test]
fn chunks_and_neighbours_do_not_change_a_reply() {
    let backend = BackendOptions { max_sequences: 4, max_step_tokens: 13, ..Default::default() };
    assert_each_runs_as_if_alone(&start(
        backend,
        EngineOptions { max_mixed_tokens: 5, ..Default::default() },
    ));
}

#[test]
fn preempted_sequences_resume_with_their_steering_and_lose_nothing() {
    let engine = cramped_engine(16);
    assert_each_runs_as_if_alone(&engine);
    assert!(engine.stats().preemptions > 0);
}

#[test]
fn the_pool_bounds_the_context_and_the_next_sequence_works() {
    let engine = cramped_engine(6);
    let refused = engine.submit(request(&engine, prompt(0, 400), 1)).err();
    assert!(matches!(refused, Some(Error::ContextLength { context: 192, .. })), "{refused:?}");
    let full = run(&engine, request(&engine, prompt(0, 100), 400));
    assert_eq!((full.reply.len(), full.outcome.finish), (92, Finish::Length));
    assert_eq!(run(&engine, request(&engine, prompt(1, 100), 50)).reply.len(), 50);
}

#[test]
fn a_scored_prompt_agrees_with_the_generation_that_made_it() {
    let engine = engine();
    let generated = run(&engine, request(&engine, prompt(0, 100), 100));
    let text = [prompt(0, 100), generated.tokens()].concat();
    let scored = run(&engine, Request { score_prompt: true, ..request(&engine, text, 0) });
    assert_same(&scored.prompt[99..], &generated.reply);
    assert!(scored.reply.is_empty());
}

#[test]
fn a_full_queue_refuses_and_a_client_that_leaves_makes_room() {
    let backend = BackendOptions { max_sequences: 1, ..Default::default() };
    let engine = start(backend, EngineOptions { max_queue: 1, ..Default::default() });
    let (release, held) = std::sync::mpsc::channel::<()>();
    let blocked = controlled(request(&engine, prompt(0, 5), 4000), move |_, _| {
        let _ = held.recv();
        Ok(())
    });
    let first = engine.submit(blocked).unwrap();
    let second = engine.submit(request(&engine, prompt(1, 5), 3)).unwrap();
    assert!(matches!(engine.submit(request(&engine, prompt(2, 5), 3)), Err(Error::Overloaded(_))));
    drop((first, release));
    assert_eq!(collect(second).unwrap().reply.len(), 3);
    assert!(engine.stats().generated_tokens <= 4);
}

#[test]
fn a_client_that_stops_reading_is_cut_off() {
    let backend = BackendOptions { max_sequences: 1, ..Default::default() };
    let engine = start(backend, EngineOptions { max_backlog: 10, ..Default::default() });
    let unread = engine.submit(request(&engine, prompt(0, 5), 4000)).unwrap();
    run(&engine, request(&engine, prompt(1, 5), 2));
    assert!(matches!(collect(unread), Err(Error::Stalled(10))));
}

#[test]
fn the_context_bounds_prompt_and_reply() {
    let engine = start(
        BackendOptions::default(),
        EngineOptions { context_length: Some(40), ..Default::default() },
    );
    let refused = engine.submit(request(&engine, prompt(0, 40), 1));
    assert!(matches!(refused, Err(Error::ContextLength { prompt: 40, context: 40 })));
    let cut = run(&engine, request(&engine, prompt(0, 37), 100));
    assert_eq!((cut.reply.len(), cut.outcome.finish), (3, Finish::Length));
}
