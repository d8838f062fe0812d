//! Drafts, forced tokens and overlap change nothing but the number of steps.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ws_core::policy::{Fault, Message, Tick};
use ws_core::{BackendOptions, Op, Point, Site, Token};
use ws_engine::*;

use crate::support::*;

const LENGTH: usize = 150;

type Script = fn(&ControlHandle, Tick) -> Result<(), Fault>;

/// Follows a script, and logs all that it can see without the device.
struct Witness {
    control: ControlHandle,
    script: Script,
    seen: Arc<Mutex<Vec<String>>>,
}

impl Controller for Witness {
    fn name(&self) -> &str {
        "witness"
    }

    fn step(&mut self, now: Tick) -> Result<(), Fault> {
        let control = &self.control;
        let signals = ["virtual-entries", "slot-drift", "withheld"].map(|it| control.signal(it));
        let seen = (now, control.reading(0)?, control.slots(), signals);
        self.seen.lock().unwrap().push(format!("{seen:?}"));
        (self.script)(control, now)
    }

    fn finish(&mut self, _: &str, _: &Message) -> Result<(), Fault> {
        Ok(())
    }

    fn reads_device(&self) -> bool {
        false
    }
}

/// The reply with all that its guest saw, its tokens, and how many steps it took.
fn observe(engine: &Engine, script: Script, prediction: &[Token]) -> (String, Vec<Token>, u64) {
    let mut request = request(engine, prompt(1, 40), LENGTH);
    let (control, seen) = (request.control.join("witness", false), Arc::default());
    control.withhold(3).unwrap();
    control.watch(Point { layer: 1, site: Site::ResidPost }, None, false).unwrap();
    let witness = Witness { control: control.clone(), script, seen: Arc::clone(&seen) };
    request.controllers.push(Link { control, controller: Box::new(witness) });
    (request.prediction, request.sampling.frequency_penalty) = (prediction.to_vec(), 0.3);
    request.top_logprobs = 3;
    let before = engine.stats().steps;
    let Run { reply, outcome, .. } = run(engine, request);
    assert_eq!(engine.stats().pages_used, 0);
    let all = format!("{reply:?} {:?} {:?} {seen:?}", outcome.trace, outcome.snapshot);
    (all, outcome.tokens, engine.stats().steps - before)
}

/// It has no room for a second output in a step.
fn stepwise(backend: BackendOptions, options: EngineOptions) -> Engine {
    let backend = BackendOptions { max_sequences: 1, max_step_tokens: 1, ..backend };
    start(backend, EngineOptions { drafts: false, ..options })
}

const SCRIPTS: [(&str, Script); 10] = [
    ("idle", |_, _| Ok(())),
    ("steers", |control, now| match now.step % 40 {
        10 => control.steer(1, direction(now.step)),
        30 => control.steer(1, None),
        _ => Ok(()),
    }),
    ("edits", |control, now| {
        let (point, vector) = (Point { layer: 0, site: Site::MlpOut }, direction(now.step / 45));
        let op = Op::Add(vector.unwrap().into());
        control.edit(vec![Edit { point, positions: Positions::Reply, op }])
    }),
    ("changes the rules", |control, now| match now.step % 50 {
        7 => control.bias(vec![(now.token, 9.0)]),
        9 => control.bias(Vec::new()),
        20 => control.allow(Some(vec![u32::MAX; 3])),
        25 => control.allow(None),
        40 => control.temperature(now.step as f32 / 100.0),
        _ => Ok(()),
    }),
    ("forces", |control, now| {
        control.force(prompt(now.step, if now.step % 37 == 5 { 20 } else { 0 }))
    }),
    ("rewinds", |control, now| {
        if now.step % 41 == 30 && control.signal("rewound") <= Some((now.step / 41 * 3) as f32) {
            control.rewind(3);
        }
        Ok(())
    }),
    ("broadcasts", |control, now| {
        control.retain(25);
        if now.step % 60 == 12 { control.broadcast(text(now.step, 9)) } else { Ok(()) }
    }),
    ("offers and gains", |control, now| match now.step % 55 {
        13 => control.offer(vec![now.logprob; 8]),
        44 => control.gain(1, now.step as f32 / 200.0),
        _ => Ok(()),
    }),
    ("halts", |control, now| {
        (now.step == 77).then(|| control.halt("enough".into()));
        Ok(())
    }),
    ("misses its step", |_, now| {
        std::thread::sleep(Duration::from_millis(if now.step % 70 == 50 { 60 } else { 0 }));
        Ok(())
    }),
];

#[test]
fn guests_and_clients_get_the_same_whatever_runs_ahead() {
    let sliding = EngineOptions { window: Some(176), keep_first: 32, ..slides() };
    for (adapted, options) in [(false, EngineOptions::default()), (true, sliding), (false, sliding)]
    {
        let reference = stepwise(with_workspace(adapted), options);
        let engine = start(with_workspace(adapted), EngineOptions { overlap: true, ..options });
        for (name, script) in SCRIPTS {
            let (expected, tokens, steps) = observe(&reference, script, &[]);
            let (found, _, overlapped_steps) = observe(&engine, script, &[]);
            assert!(found == expected && overlapped_steps < steps, "{name}, with no prediction");
            let mut flawed = tokens.clone();
            flawed.iter_mut().skip(11).step_by(23).for_each(|token| *token ^= 1);
            assert!(observe(&engine, script, &flawed).0 == expected, "{name}, partly predicted");
            let (found, _, predicted_steps) = observe(&engine, script, &tokens);
            assert!(found == expected, "{name}, predicted");
            assert!(adapted || predicted_steps < overlapped_steps / 2, "{name}: {predicted_steps}");
        }
    }
}

#[test]
fn forced_tokens_share_steps_even_with_drafts_off() {
    let engine =
        start(BackendOptions::default(), EngineOptions { drafts: false, ..Default::default() });
    let request = request(&engine, prompt(1, 10), 200);
    request.control.force(prompt(2, 200)).unwrap();
    assert_eq!(run(&engine, request).tokens(), prompt(2, 200));
    assert_eq!(engine.stats().steps, 3);
}

#[test]
fn a_guests_draft_is_verified_while_it_is_right_and_ignored_once_it_is_not() {
    let engine = engine();
    let expected = run(&engine, request(&engine, prompt(1, 10), LENGTH)).tokens();
    let drafted = |flip: Token| {
        let (reply, before) = (expected.clone(), engine.stats());
        let request = controlled(request(&engine, prompt(1, 10), LENGTH), move |control, now| {
            let coming = reply.iter().skip(now.step as usize + 1).take(9);
            control.draft(coming.map(|token| token ^ flip).collect())
        });
        assert_eq!(run(&engine, request).tokens(), expected);
        let after = engine.stats();
        (after.steps - before.steps, after.guessed_tokens - before.guessed_tokens)
    };
    let ((right_steps, _), (wrong_steps, wrong_guesses)) = (drafted(0), drafted(1));
    assert!(right_steps < 25, "{right_steps}");
    assert!(wrong_steps == LENGTH as u64 && wrong_guesses < 12, "{wrong_guesses}");
}

#[test]
fn a_crowded_pool_gives_predicted_replies_unchanged() {
    let requests = |engine: &Engine, predictions: &[Vec<Token>]| -> Vec<Vec<Token>> {
        let requests = (0..6).map(|seed| Request {
            prediction: predictions.get(seed as usize).cloned().unwrap_or_default(),
            ..request(engine, prompt(seed, 30 + 7 * seed), LENGTH)
        });
        let generations = engine.submit_all(requests.collect()).unwrap();
        generations.into_iter().map(|it| collect(it).unwrap().tokens()).collect()
    };
    let expected = requests(&engine(), &[]);
    for pages in [12, 24] {
        let backend = BackendOptions { kv_bytes: pools(pages), ..Default::default() };
        let cramped = start(backend, EngineOptions { overlap: true, ..Default::default() });
        assert_eq!(requests(&cramped, &expected[..3]), expected);
        assert!(cramped.stats().verified_tokens > 0 && cramped.stats().pages_used == 0);
    }
}
