use ws_guest::testing::FakeHost;
use ws_guest::{Episode, Hit, MemoryPolicy, json};

use super::Curator;

const K7: &str = "The access code for vault K7 is 4411";

fn judge<R>(test: impl FnOnce(&mut Curator) -> R) -> R {
    FakeHost::saying(&[]).with_policy(json!({}), test).unwrap()
}

/// A statement, or a tool call and its result with ` => ` between them.
fn episode(text: &str) -> Episode {
    let (decision, outcome) = text.split_once(" => ").unwrap_or(("", text));
    Episode { decision: decision.into(), outcome: outcome.into(), ..Episode::default() }
}

/// Whether `new` supersedes `old`, however near in meaning they are; none if it is dropped.
fn supersedes(old: &str, new: &str) -> Option<bool> {
    let hit = Hit { episode: episode(old), similarity: 0.99, ..Hit::default() };
    judge(|policy| policy.admit(&episode(new), &[hit])).map(|answer| answer.supersedes == [0])
}

fn weigh(cue: &str, stored: &str, similarity: f32) -> f32 {
    let hit = Hit { episode: episode(stored), cue: cue.into(), similarity, overlap: 0.0 };
    judge(|policy| policy.weigh(&hit))
}

#[test]
fn a_newer_fact_about_the_same_thing_supersedes_the_stale_one() {
    for (old, new) in [
        (K7, "The access code for vault K7 is now 9020"),
        (K7, "The access code for vault K7 is 9020."),
        (K7, "Update: vault K7's access code was changed to 9020."),
        (K7, r#"set_code({"vault": "K7"}) => The access code for vault K7 is now 9020"#),
        ("The timeout is 30 seconds.", "The timeout is 60 seconds."),
        ("My favourite colour is green", "My favourite colour is blue"),
        ("I live in Paris", "I live in Berlin now"),
        ("Vault K7 is on floor 3", "Vault K7 is now on floor 5"),
        (
            r#"order({"n": 1041}) => {"state": "paid"}"#,
            r#"order({"n": 1041}) => {"state": "sent"}"#,
        ),
        (r#"get_code({"vault": "K7"}) => 4411"#, r#"get_code({"vault": "K7"}) => 9020"#),
    ] {
        assert_eq!(supersedes(old, new), Some(true), "{new}");
    }
}

#[test]
fn facts_about_different_things_both_stay() {
    for (old, new) in [
        (K7, "The access code for vault M2 is 4411"),
        (K7, "The access code for vault M2 is now 9020"),
        (K7, "The floor of vault K7 is 3"),
        ("Vault K7 is red", "Vault K7 is locked"),
        ("Order 1041 has shipped", "Order 1042 has shipped"),
        ("I opened ticket 1041", "Now I opened ticket 1042"),
        ("I am allergic to peanuts", "I am allergic to shellfish"),
        ("The fare from Oslo to Rome is 90", "The fare from Rome to Oslo is 80"),
        ("My name is Ada. My room is 12.", "My room is now 14."),
        (
            r#"order({"n": 1041}) => {"state": "paid"}"#,
            r#"order({"n": 1042}) => {"state": "paid"}"#,
        ),
        (r#"order({"n": 1041}) => The total is 30"#, r#"order({"n": 1042}) => The total is 45"#),
        (r#"buy({"item": "tea"}) => {"id": 1041}"#, r#"buy({"item": "tea"}) => {"id": 1042}"#),
        (r#"add_order({"of": "tea"}) => 1041"#, r#"add_order({"of": "tea"}) => 1042"#),
        (r#"{"order": 1041, "state": "paid"}"#, r#"{"order": 1042, "state": "paid"}"#),
    ] {
        assert_eq!(supersedes(old, new), Some(false), "{new}");
    }
}

#[test]
fn repeats_bare_questions_and_empty_episodes_are_dropped() {
    for new in ["the access code for vault k7 is 4411.", "Hi! What is the code? Is it long?", " "] {
        assert_eq!(supersedes(K7, new), None, "{new}");
    }
    for new in ["Is 80 free? I use it.", "Can you remember that I use vim?"] {
        assert_eq!(supersedes(K7, new), Some(false), "{new}");
    }
}

#[test]
fn an_identifier_outweighs_nearness_in_meaning() {
    let cue = "Where is parcel 1041?";
    assert!(weigh(cue, "1041 left the depot", 0.125) > weigh(cue, "Parcels come on Fridays", 0.9));
    assert_eq!(weigh(cue, "The sky is clear", 0.125), 0.0);
}

#[test]
fn a_fact_about_another_thing_of_the_same_sort_is_left_out() {
    assert_eq!(weigh("What is the access code for vault M2?", K7, 0.83), 0.0);
    assert_eq!(weigh("In 20 words, what is the access code?", K7, 0.5), 0.5);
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
