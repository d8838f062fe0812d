use std::sync::{Arc, Mutex};

use ws_core::policy::{Fault, Message};
use ws_core::{BackendOptions, SplitMix64, Token};
use ws_engine::*;

use crate::support::*;

struct Scripted<F>(SearchHandle, F);

impl<F: FnMut(&SearchHandle, &[Branch]) -> Result<(), Fault> + Send> Searcher for Scripted<F> {
    fn name(&self) -> &str {
        "scripted"
    }

    fn explore(&mut self, branches: &[Branch]) -> Result<(), Fault> {
        (self.1)(&self.0, branches)
    }

    fn finish(&mut self, _: &str, _: &Message) -> Result<(), Fault> {
        Ok(())
    }
}

fn searching(
    request: Request,
    width: u32,
    explore: impl FnMut(&SearchHandle, &[Branch]) -> Result<(), Fault> + Send + 'static,
) -> Request {
    let handle = SearchHandle::new(request.control.join("scripted", false));
    handle.width(width).unwrap();
    let searcher = Box::new(Scripted(handle.clone(), explore));
    Request { search: Some(Search { handle, searcher }), ..request }
}

/// Forks into `width` samples at the first step, and then leaves them alone.
fn sampling(request: Request, width: u32) -> Request {
    let mut has_forked = false;
    searching(request, width, move |search, _| {
        let forks = if std::mem::replace(&mut has_forked, true) { 1 } else { width };
        (1..forks).try_for_each(|_| search.fork(0, None).map(drop))
    })
}

/// The tokens and summed logprob of each branch, as it was when it was pruned or ended.
type Leaves = Arc<Mutex<Vec<(Vec<Token>, f32)>>>;

/// Forks and prunes at random, in every way that there is.
fn wandering(request: Request, seed: u64) -> (Request, Leaves) {
    let (mut random, leaves) = (SplitMix64(seed), Leaves::default());
    let log = leaves.clone();
    let request = searching(request, 4, move |search, branches| {
        let note = |branch: &Branch| {
            search.focus(branch.id)?;
            log.lock().unwrap().push((search.focused().tokens(0), branch.logprob));
            Ok(())
        };
        let running: Vec<_> = branches.iter().filter(|branch| branch.next.is_ok()).collect();
        if running.is_empty() {
            return branches.iter().try_for_each(note);
        }
        let picked = running[random.bits() as usize % running.len()];
        let other = search.candidates(picked.id, 3)?[2].token;
        match random.bits() % 8 {
            0 | 1 if running.len() < 4 => search.fork(picked.id, Some(other)).map(drop),
            2 if running.len() < 4 => search.fork(picked.id, None).map(drop),
            3 => search.fork(picked.id, Some(other)).and_then(|_| search.prune(picked.id)),
            4 if running.len() == 4 => note(picked).and_then(|()| search.prune(picked.id)),
            _ => Ok(()),
        }
    });
    (request, leaves)
}

fn assert_branches_are_independent(engine: &Engine, alone: &Engine, build: fn(&Engine) -> Request) {
    let (request, leaves) = wandering(build(engine), 3);
    let found = run(engine, request);
    let replay = |tokens: Vec<Token>| {
        let request = Request { max_tokens: Some(tokens.len()), ..build(alone) };
        request.control.force(tokens).unwrap();
        run(alone, request).reply
    };
    assert_same(&found.reply, &replay(found.tokens()));
    let leaves = leaves.lock().unwrap();
    assert!(leaves.len() > 6, "only {} branches", leaves.len());
    for (tokens, logprob) in leaves.iter() {
        let expected: f32 = replay(tokens.clone()).iter().map(|scored| scored.logprob).sum();
        assert!((logprob - expected).abs() < 2e-3, "{logprob} against {expected}");
    }
    assert_eq!(engine.stats().pages_used, 0);
}

#[test]
fn every_branch_is_as_if_it_had_run_alone_past_the_window_and_on_a_student() {
    for spec in [dense_spec(), spec(), student_spec()] {
        let start = |prefix_cache| {
            let options = EngineOptions { prefix_cache, ..Default::default() };
            start_on(&spec, BackendOptions::default(), options)
        };
        let build = |engine: &Engine| request(engine, prompt(0, 100), 100);
        assert_branches_are_independent(&start(true), &start(false), build);
    }
}

#[test]
fn and_so_with_an_adapter_recalled_text_and_a_sliding_context() {
    let options = EngineOptions { window: Some(224), keep_first: 32, ..slides() };
    let start = || start_on(&dense_spec(), with_workspace(true), options);
    assert_branches_are_independent(&start(), &start(), |engine| {
        let request = Request { recall_at: 150, ..request(engine, prompt(0, 180), 120) };
        request.control.broadcast(text(1, 20)).unwrap();
        request
    });
}

#[test]
fn branches_run_in_one_step_and_hold_their_past_once() {
    // Eight copies of the prompt would take 80 pages of full attention.
    let engine = cramped_engine(30);
    let found = run(&engine, sampling(request(&engine, prompt(0, 300), 20), 8));
    assert_eq!((found.reply.len(), found.outcome.discarded_tokens), (20, 7 * 20));
    assert_eq!((engine.stats().steps, engine.stats().preemptions), (21, 0));
}

#[test]
fn a_token_is_sent_once_every_branch_has_it() {
    let (engine, (go, wait)) = (engine(), std::sync::mpsc::channel::<()>());
    let request = searching(request(&engine, prompt(0, 5), 12), 2, move |search, branches| {
        match branches[0].length {
            3 => search.fork(0, Some(search.candidates(0, 9)?[8].token)).map(drop),
            8 => wait
                .recv()
                .map_err(|error| Fault(error.to_string()))
                .and_then(|()| search.choose(1)),
            _ => Ok(()),
        }
    });
    let mut generation = engine.submit(request).unwrap();
    (0..3).for_each(|_| assert!(matches!(generation.blocking_next(), Event::Token(..))));
    go.send(()).unwrap();
    let rest = collect(generation).unwrap();
    assert_eq!(rest.tokens(), rest.outcome.tokens[3..]);
}

#[test]
fn searches_that_do_not_fit_together_take_turns() {
    let engine =
        start(BackendOptions { max_sequences: 6, ..Default::default() }, Default::default());
    let build = |seed| sampling(request(&engine, prompt(seed, 40), 15), 4);
    let generations = engine.submit_all((0..3).map(build).collect()).unwrap();
    for (seed, generation) in (0..).zip(generations) {
        assert_same(&collect(generation).unwrap().reply, &run(&engine, build(seed)).reply);
    }
}

#[test]
fn searches_that_outgrow_the_pool_lose_branches_and_say_so() {
    let backend = || BackendOptions { kv_bytes: pools(12), ..Default::default() };
    // A context shift makes each branch copy its window.
    for (options, prompt_length) in [(EngineOptions::default(), 60), (slides(), 270)] {
        let engine = start_on(&spec(), backend(), options);
        let build = |seed| sampling(request(&engine, prompt(seed, prompt_length), 90), 8);
        for generation in engine.submit_all((0..2).map(build).collect()).unwrap() {
            let found = collect(generation).unwrap();
            assert_eq!(
                (found.reply.len(), found.outcome.warnings[0].code),
                (90, "search_narrowed")
            );
        }
        assert_eq!(engine.stats().pages_used, 0);
    }
}

#[test]
fn a_client_is_not_blamed_for_tokens_that_were_held_back() {
    let engine = start(Default::default(), EngineOptions { max_backlog: 10, ..Default::default() });
    let request =
        searching(request(&engine, prompt(0, 5), 45), 2, |search, branches| {
            match branches[0].length {
                0 => search.fork(0, Some(search.candidates(0, 9)?[8].token)).map(drop),
                40 => search.choose(0),
                _ => Ok(()),
            }
        });
    let unread = engine.submit(request).unwrap();
    while engine.stats().queued + engine.stats().running > 0 {
        std::thread::yield_now();
    }
    assert_eq!(collect(unread).unwrap().reply.len(), 45);
}

#[test]
fn a_search_ends_at_its_limit_on_tokens_even_if_it_never_takes_one() {
    let engine = engine();
    let control = engine.control(ControlOptions { max_branch_tokens: 30, ..Default::default() });
    let request = searching(Request::new(prompt(0, 5), control), 1, |search, branches| {
        let Branch { id, next: Ok(_), .. } = branches[0] else { return Ok(()) };
        search.fork(id, None).and_then(|_| search.prune(id))
    });
    let Outcome { finish, tokens, discarded_tokens, .. } = run(&engine, request).outcome;
    assert_eq!((finish, tokens.len(), discarded_tokens), (Finish::Length, 0, 30));
}

#[test]
fn a_searcher_that_breaks_a_rule_is_told_which() {
    type Script = fn(&SearchHandle) -> Result<(), Fault>;
    let cases: [(Script, &str); 7] = [
        (|search| search.prune(0), "pruned every branch"),
        (|search| search.prune(9), "there is no branch 9"),
        (|search| search.fork(0, Some(2)).map(drop), "not among branch 0's `candidates`"),
        (|search| search.fork(search.fork(0, None)?, None).map(drop), "has drawn no token"),
        (|search| (0..2).try_for_each(|_| search.fork(0, None).map(drop)), "left 3 branches"),
        (|search| (0..8).try_for_each(|_| search.fork(0, None).map(drop)), "at most 8 branches"),
        (|search| search.width(1), "only be called in `start`"),
    ];
    let engine = engine();
    for (script, cause) in cases {
        let request =
            searching(request(&engine, prompt(0, 40), 5), 2, move |search, _| script(search));
        request.control.allow(Some(vec![0b11])).unwrap();
        let error = collect(engine.submit(request).unwrap()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(engine.stats().pages_used, 0);
}
