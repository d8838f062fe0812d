use ws_guest::testing::FakeHost;
use ws_guest::{Episode, Hit, MemoryPolicy, json};

use super::Curator;

const K7: &str = "The access code for vault K7 is 4411";

fn judge<R>(test: impl FnOnce(&mut Curator) -> R) -> R {
    FakeHost::saying(&[]).with_policy(json!({}), test).unwrap()
}

/// A user's statement, or a tool call and its result with ` => ` between them.
fn episode(text: &str) -> Episode {
    let (decision, outcome) = text.split_once(" => ").unwrap_or(("", text));
    let role = Some(if decision.is_empty() { "user" } else { "tool" }.into());
    Episode { role, decision: decision.into(), outcome: outcome.into(), ..Episode::default() }
}

/// Whether `new` supersedes `old`, however near in meaning they are.
fn supersedes(old: Episode, new: Episode) -> bool {
    let hit = Hit { episode: old, similarity: 0.99, ..Hit::default() };
    judge(|policy| policy.admit(&new, &[hit])).unwrap().supersedes == [0]
}

fn weigh(cue: &str, stored: &str, relevance: f32) -> f32 {
    let hit = Hit { episode: episode(stored), cue: cue.into(), relevance, ..Hit::default() };
    judge(|policy| policy.weigh(&hit))
}

#[test]
fn a_later_result_of_the_same_call_replaces_the_earlier() {
    for (old, new) in [
        (r#"order({"n": 1041}) => {"state": "paid"}"#, r#"order({"n":1041}) => {"state": "sent"}"#),
        (r#"code({"a": 1, "b": 2}) => 4411"#, r#"code({"b": 2, "a": 1}) => 9020"#),
        ("status(db-01) => db-01 is up", "status(db-01) => db-01 is down"),
    ] {
        assert!(supersedes(episode(old), episode(new)), "{new}");
        assert!(!supersedes(Episode { time: 1, ..episode(old) }, episode(new)), "back-dated {new}");
        assert!(
            !supersedes(episode(old), Episode { continues: true, ..episode(new) }),
            "rest of {new}"
        );
    }
}

#[test]
fn nothing_else_is_replaced() {
    for (old, new) in [
        (K7, K7),
        (K7, "The access code for vault K7 is now 9020"),
        ("My son is allergic to peanuts.", "My son is now allergic to shellfish."),
        (r#"order({"n": 1041}) => paid"#, r#"order({"n": 1042}) => paid"#),
        (r#"read({"path": "A"}) => one"#, r#"read({"path": "a"}) => two"#),
        (r#"buy({"item": "tea"}) => {"id": 1041}"#, r#"buy({"item": "tea"}) => {"id": 1042}"#),
        (r#"order({"n": 1}) => {"state": "paid"}"#, r#"order({"n": 1}) => {"error": "timeout"}"#),
        (r#"order({"n": 1}) => {"state": "paid"}"#, r#"order({"n": 1}) => Timed out"#),
        ("order(1) => It left the depot at noon, by van", "order(1) => Timed out"),
        ("order => paid", "order => sent"),
        ("status(1) => up", "status(1) => Error: timed out"),
        ("balance(1) => Balance is 1,204.50 EUR", "balance(1) => Error 503: service unavailable"),
        (
            r#"b(1) => {"status":"ok","sum":12}"#,
            r#"b(1) => {"status":"error","message":"timeout"}"#,
        ),
        ("open() => Created ticket 7", "open() => Created ticket 8"),
        (r#"open() => {"n":7,"url":"x/7"}"#, r#"open() => {"n":8,"url":"x/8"}"#),
        (
            r#"inbox() => {"text":"Dinner is at eight"}"#,
            r#"inbox() => {"text":"Your parcel came"}"#,
        ),
        (r#"inbox() => ["Dinner"]"#, r#"inbox() => ["Parcel"]"#),
    ] {
        assert!(!supersedes(episode(old), episode(new)), "{new}");
    }
}

#[test]
fn a_note_that_is_made_again_replaces_its_twin() {
    let note = |text| Episode { role: None, ..episode(text) };
    assert!(supersedes(note(K7), note(K7)) && !supersedes(note(K7), note("Something else")));
}

#[test]
fn an_echo_is_worth_less_than_a_reply_and_a_reply_less_than_a_statement() {
    let importance = |role: &str, similarity| {
        let new = Episode { role: Some(role.into()), ..episode(K7) };
        let hit = Hit { episode: episode(K7), similarity, ..Hit::default() };
        judge(|policy| policy.admit(&new, &[hit])).unwrap().importance
    };
    assert!(importance("assistant", 0.9) < importance("assistant", 0.2));
    assert!(importance("assistant", 0.2) < importance("user", 0.9));
}

#[test]
fn an_identifier_lifts_a_hit_and_the_floor_drops_one() {
    let cue = "Where is parcel 1041?";
    assert!(weigh(cue, "1041 left the depot", 0.6) > weigh(cue, "Parcels come on Fridays", 1.0));
    assert_eq!(weigh(cue, "The sky is clear", 0.25), 0.0);
}

#[test]
fn a_fact_about_another_thing_of_the_same_sort_is_left_out() {
    assert_eq!(weigh("What is the access code for vault M2?", K7, 1.0), 0.0);
    for (cue, correction) in [
        ("Is my flight still on June 12?", "My flight was moved to June 15, at 1430"),
        ("Is it still seat 12A?", "I have moved to seat 14C"),
    ] {
        assert_eq!(weigh(cue, correction, 0.5), 0.5);
    }
}

#[test]
fn worth_falls_with_age_and_rises_with_use() {
    let worth = |days: u64, recalls| {
        let age_seconds = days * 86_400;
        let stored = Episode { age_seconds, recalls, importance: 1.0, ..Episode::default() };
        judge(|policy| policy.worth(&stored))
    };
    assert_eq!((worth(0, 0), worth(30, 0)), (1.0, 0.5));
    assert!(worth(30, 3) > worth(30, 0));
}
