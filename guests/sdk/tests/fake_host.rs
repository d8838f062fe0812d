//! The fake host keeps the real host's rules.

use std::cell::Cell;

use ws_guest::testing::{Failure, FakeHost, Run};
use ws_guest::{
    Controller, Gate, NoOptions, Result, Strength, Tick, decode, json, memory, observe, request,
    workspace,
};

type Hooks = (fn(), fn(Tick));

thread_local! {
    static HOOKS: Cell<Option<Hooks>> = const { Cell::new(None) };
}

/// Runs the functions in `HOOKS`.
struct Scripted;

impl Controller for Scripted {
    type Options = NoOptions;

    fn start(_: NoOptions) -> Result<Self> {
        (HOOKS.get().unwrap().0)();
        Ok(Self)
    }

    fn step(&mut self, now: Tick) {
        (HOOKS.get().unwrap().1)(now);
    }

    fn finish(&mut self, reason: &str) {
        request::note(reason, request::messages().pop().map(|reply| reply.text));
    }
}

fn run(start: fn(), step: fn(Tick)) -> Result<Run, Failure> {
    HOOKS.set(Some((start, step)));
    let host = FakeHost::saying(&["abcdef", "xyz"]).residual(1, &[0.0; 4]).probe(1, &[1.0, 2.0]);
    host.max_tokens(5).run::<Scripted>(json!({}))
}

#[test]
fn finish_gets_the_reason_and_the_reply() {
    assert_eq!(run(|| {}, |_| {}).unwrap().notes, [("length".to_owned(), json!("abcde"))]);
}

#[test]
fn a_mask_set_in_start_holds_from_the_first_step() {
    let run = run(|| decode::allow_only(&request::encode("x")), |_| decode::allow(None));
    assert_eq!(run.unwrap().text, "xyz");
}

#[test]
fn forced_tokens_pass_the_mask() {
    let start = || {
        decode::allow_only(&request::encode("!"));
        decode::force(&request::encode("ok"));
    };
    assert_eq!(run(start, |_| {}).unwrap().text, "ok!!!");
}

#[test]
fn only_withheld_tokens_and_the_one_being_handled_can_be_rewound() {
    let step = |now: Tick| {
        if now.step == 4 {
            request::note("undone", decode::rewind(9));
            decode::halt("done");
        }
    };
    let run = run(|| decode::withhold(2), step).unwrap();
    assert_eq!((run.text.as_str(), &run.notes[0].1), ("ab", &json!(3)));
}

#[test]
fn a_guest_that_always_rewinds_meets_the_hosts_bound() {
    let step = |_: Tick| {
        decode::rewind(1);
    };
    let run = run(|| {}, step).unwrap();
    assert_eq!((run.text.as_str(), run.rewound), ("abcde", 4096));
}

#[test]
fn bad_arguments_are_faults_that_name_the_import() {
    let fault = |step: fn(Tick)| match run(|| {}, step) {
        Err(Failure::Fault(message)) => message,
        other => panic!("expected a fault, found {other:?}"),
    };
    assert!(fault(|_| decode::bias(&[(0, f32::NAN)])).starts_with("bias: expected finite"));
    assert_eq!(fault(|_| decode::force(&[257])), "force: expected a token below 257, found 257");
    assert_eq!(fault(|_| decode::allow_only(&[])), "allow: the mask forbids every token");
    assert_eq!(fault(|_| decode::withhold(1)), "withhold: it can only be called in `start`");
    assert!(fault(|_| drop(observe::residual(3))).starts_with("residual: expected one of"));
    assert!(fault(|_| drop(observe::probe(3))).starts_with("probe: expected one of"));
    assert_eq!(fault(|_| workspace::offer(&[1.0])), "offer: expected 2 values, found 1");
    assert!(fault(|_| workspace::gain(1, -1.0)).starts_with("gain: expected 0 to"));
}

#[test]
fn a_run_holds_what_was_done_to_the_workspace_and_the_memory() {
    let start = || {
        assert!(observe::probe(1).is_empty());
        workspace::retain(3);
        workspace::gain(1, 0.5);
        workspace::broadcast("The door is red.");
        memory::recall("the door");
        memory::remember("paint it", "", "It is red.", &["door"]);
    };
    let run = run(start, |_| workspace::offer(&observe::probe(1))).unwrap();
    assert_eq!((run.retention, run.gains[&1]), (Some(3), 0.5));
    assert_eq!(run.broadcasts, ["The door is red."]);
    assert_eq!(run.recalls, ["the door"]);
    assert_eq!(run.remembered[0].tags, ["door"]);
    assert_eq!(run.offers, [[1.0, 2.0]; 5]);
}

struct Meddler;

impl Gate for Meddler {
    type Options = NoOptions;

    fn start(_: NoOptions) -> Result<Self> {
        Ok(Self)
    }

    fn open(&mut self, _: Tick) -> Strength {
        decode::halt("no");
        Strength::SHUT
    }
}

#[test]
fn a_gate_has_no_power_over_the_text() {
    let failure = FakeHost::saying(&["a"]).run_gate::<Meddler>(json!({})).unwrap_err();
    assert_eq!(failure, Failure::Fault("halt: a Gate cannot import it".into()));
}
