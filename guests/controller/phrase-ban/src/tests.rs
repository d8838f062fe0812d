use ws_guest::json;
use ws_guest::testing::FakeHost;

use super::PhraseBan;

fn reply(host: FakeHost, phrases: &[&str]) -> String {
    host.run::<PhraseBan>(json!({"phrases": phrases})).unwrap().text
}

#[test]
fn a_phrase_that_spans_tokens_is_undone_from_the_token_that_it_starts_in() {
    let host = FakeHost::saying(&["We delve into it", "We delve in", "We look at it"]);
    let host = host.words(&[" del", "ve", " into", " look"]);
    let run = host.run::<PhraseBan>(json!({"phrases": ["delve into"]})).unwrap();
    assert_eq!((run.text.as_str(), run.rewound), ("We look at it", 3));
}

#[test]
fn case_matters_unless_it_is_ignored() {
    let host = FakeHost::saying(&["ÉTÉ", "summer"]);
    assert_eq!(reply(host.clone(), &["été"]), "ÉTÉ");
    let run = host.run::<PhraseBan>(json!({"phrases": ["Été"], "ignore_case": true})).unwrap();
    assert_eq!(run.text, "summer");
}

#[test]
fn bans_at_one_position_add_up() {
    assert_eq!(reply(FakeHost::saying(&["a cat", "a dog", "a fox"]), &["cat", "dog"]), "a fox");
}

#[test]
fn a_banned_token_is_free_at_other_positions() {
    assert_eq!(reply(FakeHost::saying(&["cat", "a cow"]), &["cat"]), "a cow");
}

#[test]
fn a_ban_is_lifted_when_the_text_before_it_changes() {
    // `x` is ruled out after `a`; then `a` is undone, and `x` is wanted after `b`.
    let host = FakeHost::saying(&["axq", "ay", "bzz", "bx"]);
    assert_eq!(reply(host, &["ay", "xq", "zz", "long enough to withhold it all"]), "bx");
}

#[test]
fn a_phrase_whose_start_the_client_has_is_still_broken() {
    // Undoing `cd` leaves `b` released, so only the `e` of `be` can be undone.
    assert_eq!(reply(FakeHost::saying(&["abcd", "abe", "abf"]), &["cd", "be"]), "abf");
}

#[test]
fn the_name_of_the_token_that_ends_the_turn_is_not_text() {
    let run = FakeHost::saying(&["Hi"]).run::<PhraseBan>(json!({"phrases": ["end"]})).unwrap();
    assert_eq!((run.text.as_str(), run.rewound), ("Hi", 0));
}

#[test]
fn a_model_that_insists_is_halted_before_the_phrase() {
    let options = json!({"phrases": ["cat", "dog"], "max_rewinds": 1});
    let run = FakeHost::saying(&["a cat", "a dog"]).run::<PhraseBan>(options).unwrap();
    assert_eq!(run.text, "a ");
    assert!(run.halted.unwrap().starts_with("phrase-ban"));
}

#[test]
fn missing_and_empty_phrases_are_refused() {
    for options in [json!({}), json!({"phrases": ["cat", ""]})] {
        let failure = FakeHost::saying(&[]).run::<PhraseBan>(options).unwrap_err();
        assert!(failure.to_string().starts_with("phrases: expected"), "{failure}");
    }
}
