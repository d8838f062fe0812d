use std::sync::mpsc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ws_core::BackendOptions;
use ws_core::policy::{Memory, RecallReply};
use ws_engine::*;

use crate::support::*;

const SPILL: u64 = 64 << 20;

fn counts(run: &Run) -> Vec<(usize, usize)> {
    run.outcome
        .trace
        .steps
        .iter()
        .map(|step| (step.recalled_entries, step.synthesised_entries))
        .collect()
}

#[test]
fn without_an_adapter_the_slots_move_and_the_logits_do_not() {
    let engine =
        start(with_workspace(false), EngineOptions { prefix_cache: false, ..Default::default() });
    let (on, off) = (
        run(&engine, request(&engine, prompt(0, 40), 20)),
        run(&engine, hooked(&engine, prompt(0, 40), 20, HookConfig::OFF)),
    );
    assert_eq!(on.reply, off.reply);
    assert!(
        on.outcome.trace.steps.iter().all(|step| step.slot_drift.iter().all(|&drift| drift > 0.0))
    );
    assert_ne!(on.outcome.snapshot, off.outcome.snapshot);
}

#[test]
fn entries_persist_under_the_cap_and_the_ttl_and_recalled_text_comes_first() {
    let engine = start(with_workspace(true), EngineOptions::default());
    let request = hooked(
        &engine,
        prompt(0, 20),
        10,
        HookConfig { max_entries: 14, ttl_steps: 5, ..HookConfig::default() },
    );
    let request = controlled(request, |control, now| {
        if now.step == 3 {
            control.retain(2);
            control.broadcast(text(1, 6))?;
        }
        Ok(())
    });
    assert_eq!(
        counts(&run(&engine, request)),
        [(0, 4), (0, 8), (0, 12), (0, 12), (6, 8), (6, 8), (0, 8), (0, 8), (0, 8), (0, 8)]
    );
    assert_eq!(engine.stats().pages_used, 0);
}

#[test]
fn an_expired_text_comes_back_from_host_memory_without_being_encoded_again() {
    let steps = |spill_bytes| {
        let engine =
            start(BackendOptions::default(), EngineOptions { spill_bytes, ..Default::default() });
        let request = controlled(request(&engine, prompt(0, 20), 20), |control, now| {
            control.retain(3);
            if now.step % 10 == 0 { control.broadcast(text(1, 40)) } else { Ok(()) }
        });
        assert_eq!(counts(&run(&engine, request)).iter().filter(|count| count.0 == 40).count(), 6);
        engine.stats().steps
    };
    assert_eq!((steps(0), steps(SPILL)), (22, 21));
}

struct Slow(mpsc::Sender<RecallReply>);

impl Memory for Slow {
    fn recall(&mut self, _: String, reply: RecallReply) {
        self.0.send(reply).unwrap();
    }

    fn evicted(&mut self, _: Vec<u32>) {}

    fn fork(&self) -> Box<dyn Memory> {
        Box::new(Self(self.0.clone()))
    }
}

#[test]
fn a_recall_parks_its_own_sequence_only() {
    let (engine, (sender, searches)) = (engine(), mpsc::channel());
    let recalling = || {
        let request = Request {
            memory: Some(Box::new(Slow(sender.clone()))),
            ..request(&engine, prompt(0, 20), 6)
        };
        request.control.recall("first".into()).unwrap();
        engine
            .submit(controlled(request, |control, now| {
                if now.step == 2 { control.recall("second".into()) } else { Ok(()) }
            }))
            .unwrap()
    };
    let parked = recalling();
    for length in [5, 9] {
        let reply = searches.recv().unwrap();
        assert_eq!(run(&engine, request(&engine, prompt(1, 20), 30)).reply.len(), 30);
        reply(Ok(text(length, length)));
    }
    assert_eq!(
        counts(&collect(parked).unwrap()).iter().map(|count| count.0).collect::<Vec<_>>(),
        [5, 5, 5, 14, 14, 14]
    );

    let abandoned = recalling();
    drop(searches.recv().unwrap());
    assert!(matches!(collect(abandoned), Err(Error::Memory(_))));
}

#[test]
fn a_rewind_takes_back_slots_entries_and_broadcasts() {
    let engine = start(with_workspace(true), EngineOptions::default());
    let greedy = || Request {
        sampling: SamplingParams { temperature: 0.0, ..Default::default() },
        ..hooked(
            &engine,
            prompt(0, 110),
            60,
            HookConfig { max_entries: 50, ttl_steps: 25, ..HookConfig::default() },
        )
    };
    let mut detoured = false;
    let request = controlled(greedy(), move |control, now| {
        match now.step {
            14 if !detoured => control.offer(vec![3.0; 8]).and(control.force(prompt(5, 40)))?,
            20 if !detoured => control.broadcast(text(3, 45))?,
            44 if !detoured => {
                control.broadcast(text(4, 9))?;
                detoured = control.rewind(30) == 30;
            }
            _ => {}
        }
        Ok(())
    });
    request.control.withhold(29).unwrap();
    let direct =
        controlled(
            greedy(),
            |control, now| if now.step == 14 { control.offer(vec![3.0; 8]) } else { Ok(()) },
        );
    let (found, expected) = (run(&engine, request), run(&engine, direct));
    assert_same(&found.reply, &expected.reply);
    // The entries lie elsewhere in their pages, so sums round differently.
    let slots = found.outcome.snapshot.iter().zip(&expected.outcome.snapshot);
    assert!(slots.map(|(found, expected)| (found - expected).abs()).fold(0.0, f32::max) < 1e-5);
}

#[test]
fn under_pressure_virtual_kv_shrinks_before_a_request_fails() {
    let engine = start(
        BackendOptions { kv_bytes: pools(10), ..with_workspace(true) },
        EngineOptions::default(),
    );
    let found = run(&engine, request(&engine, prompt(0, 100), 200));
    assert_eq!(found.reply.len(), 200);
    assert!(engine.stats().squeezes > 0);
    assert!(counts(&found)[199].1 < counts(&found)[30].1);
}

#[test]
fn without_spill_an_older_plain_sequence_waits_for_one_that_cannot_be_recomputed() {
    let engine = start_on(
        &dense_spec(),
        BackendOptions { kv_bytes: pools(6), ..Default::default() },
        EngineOptions::default(),
    );
    let (plain, touched) =
        (request(&engine, prompt(0, 40), 250), request(&engine, prompt(1, 40), 200));
    touched.control.broadcast(text(2, 20)).unwrap();
    let generations = engine.submit_all(vec![plain, touched]).unwrap();
    let runs: Vec<_> =
        generations.into_iter().map(|generation| collect(generation).unwrap()).collect();
    assert_eq!((runs[0].reply.len(), counts(&runs[1])[199]), (250, (20, 0)));
    assert!(engine.stats().preemptions > 0);
}

#[test]
fn a_guest_that_broadcasts_without_end_holds_a_bounded_number_of_pages() {
    let engine = start_on(
        &dense_spec(),
        BackendOptions { kv_bytes: pools(20), ..Default::default() },
        EngineOptions::default(),
    );
    let request = hooked(
        &engine,
        prompt(0, 10),
        100,
        HookConfig { max_entries: 64, ..HookConfig::default() },
    );
    request.control.withhold(99).unwrap();
    run(&engine, controlled(request, |control, now| control.broadcast(text(now.step, 40))));
    assert_eq!(engine.stats().squeezes, 0);
}

#[test]
fn without_sliding_recalled_text_and_reply_stay_within_the_context() {
    let engine = start(
        BackendOptions::default(),
        EngineOptions { context_length: Some(100), ..Default::default() },
    );
    let request = request(&engine, prompt(0, 60), 100);
    request.control.broadcast(text(1, 30)).unwrap();
    assert_eq!(run(&engine, request).reply.len(), 10);
}

fn busy(engine: &Engine, (seed, length, recall_at, later): (u32, u32, usize, u32)) -> Request {
    let request = Request {
        recall_at,
        ..hooked(
            engine,
            prompt(seed, length),
            70,
            HookConfig { max_entries: 64, ..HookConfig::default() },
        )
    };
    request.control.broadcast(text(seed + 1, later)).unwrap();
    controlled(request, move |control, now| {
        if now.step == later { control.broadcast(text(seed + 2, 20)) } else { Ok(()) }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_sequence_sees_another_though_they_are_batched_slid_and_spilled(plans in prop::collection::vec((0..3u32, 180..250u32, 0..250usize, 1..40u32), 4)) {
        let options = EngineOptions { spill_bytes: SPILL, window: Some(256), keep_first: 32, ..slides() };
        let crowded = start(BackendOptions { kv_bytes: pools(30), max_step_tokens: 50, ..with_workspace(true) }, options);
        let alone = start(with_workspace(true), EngineOptions { prefix_cache: false, ..options });
        let generations = crowded.submit_all(plans.iter().map(|&plan| busy(&crowded, plan)).collect()).unwrap();
        for (generation, &plan) in generations.into_iter().zip(&plans) {
            assert_same(&collect(generation).unwrap().reply, &run(&alone, busy(&alone, plan)).reply);
        }
        prop_assert!(crowded.stats().spills > 0);
        prop_assert_eq!(crowded.stats().pages_used, 0);
    }

    #[test]
    fn no_token_sees_its_future(length in 1..200u32, recall_at in 0..200usize, later in 1..40u32, fork in 1..60usize) {
        let engine = start(with_workspace(true), EngineOptions::default());
        let forced = |tail| {
            let request = busy(&engine, (0, length, recall_at, later));
            request.control.force([prompt(4, fork as u32), prompt(tail, 70)].concat()).unwrap();
            run(&engine, request).reply
        };
        let (first, second) = (forced(5), forced(6));
        assert_same(&first[..fork], &second[..fork]);
        prop_assert!(first[fork + 1].entropy != second[fork + 1].entropy);
    }
}
