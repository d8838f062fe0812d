use std::sync::Arc;

use ws_wasm::{
    Episode, Error, Guest, Hit, Kind, Limits, Recorder, Registry, Verdict, built_in_bytes, check,
};

use crate::support::context;

fn registry() -> Arc<Registry> {
    Registry::open(tempfile::tempdir().unwrap().path(), Limits::default())
}

fn default(kind: Kind) -> Arc<Guest> {
    registry().get(kind, "default").unwrap()
}

fn stated(text: &str) -> Episode {
    Episode { outcome: text.into(), importance: 0.75, ..Episode::default() }
}

fn hit(text: &str, similarity: f32) -> Hit {
    Hit { episode: Arc::new(stated(text)), similarity, ..Hit::default() }
}

#[test]
fn every_built_in_is_a_valid_guest_of_its_kind() {
    for guest in registry().list() {
        let bytes = built_in_bytes(guest.kind.unwrap(), &guest.name).unwrap();
        let checked = check(bytes, Limits::default()).unwrap();
        assert_eq!((Some(checked.kind), Some(checked.sha256)), (guest.kind, guest.sha256));
    }
}

#[test]
fn bad_options_are_a_refusal_and_not_a_fault() {
    let error = default(Kind::Gate).start_gate(context(0, None), r#"{"threshold": "high"}"#).err();
    assert!(matches!(error, Some(Error::Refused { .. })), "{error:?}");
}

#[test]
fn a_memory_policy_judges_the_episodes_that_it_is_lent() {
    let (guest, recorder) = (default(Kind::MemoryPolicy), Recorder::new());
    let mut policy = guest.start_memory_policy(context(0, Some(recorder.clone())), "{}").unwrap();
    let result = |call: &str, outcome| Episode {
        role: Some("tool".into()),
        decision: call.into(),
        ..stated(outcome)
    };
    let found =
        |episode, relevance| Hit { episode: Arc::new(episode), relevance, ..Hit::default() };
    let (episode, other, stale) =
        (result("code(7)", "9020"), result("code(2)", "4411"), result("code(7)", "4411"));

    let admission =
        policy.admit(episode.clone(), vec![found(other, 0.0), found(stale.clone(), 0.0)]).unwrap();
    assert_eq!(admission.unwrap().supersedes, [1]);
    assert!(
        policy.weigh(found(stale.clone(), 0.9)).unwrap() > policy.weigh(found(stale, 0.4)).unwrap()
    );
    assert!(policy.worth(episode).unwrap() > 0.0);

    let replay = registry().replay(&recorder.recordings()[0], None).unwrap();
    assert_eq!((replay.verdict, replay.matched), (Verdict::Same, 5));
}

#[test]
fn the_default_memory_policy_judges_wordy_episodes_within_a_steps_fuel() {
    let guest = default(Kind::MemoryPolicy);
    let mut policy = guest.start_memory_policy(context(0, None), "{}").unwrap();
    for repeats in [50, 1500] {
        let (new, old) = ("x1 is y2. ".repeat(repeats), "x3 is y4. ".repeat(repeats));
        let found = Hit { cue: new.clone(), ..hit(&old, 0.9) };
        assert!(policy.admit(stated(&new), vec![found.clone(); 16]).unwrap().is_some());
        assert!(policy.weigh(found).is_ok());
    }
}
