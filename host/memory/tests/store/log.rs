//! Turns, retries, and what goes with a forgotten or corrected episode.

use std::sync::atomic::Ordering;

use ws_memory::{Correction, Episode, Role, Turn, UNFINISHED};

use crate::support::{Fixture, Plain, converse, found, listed, outcomes, said, scope, turn, write};

#[test]
fn a_retry_adds_and_embeds_nothing_but_words_said_again_later_are_stored() {
    let Fixture { store, embedder, .. } = &Fixture::new();
    assert_eq!(converse(store, turn("green boat", "fine")).len(), 2);
    assert!(converse(store, turn("green boat", "good")).is_empty());
    assert_eq!(embedder.embedded.load(Ordering::Relaxed), 2);
    converse(store, turn("salty soup", ""));
    converse(store, turn("green boat", ""));
    let next_day = Episode { time: 90_000, ..said("green boat") };
    converse(store, Turn { messages: vec![next_day], ..Turn::default() });
    assert_eq!(outcomes(store), ["green boat", "fine", "salty soup", "green boat", "green boat"]);
}

#[test]
fn a_retry_adds_the_reply_that_its_earlier_tries_lacked_or_cut_off() {
    let Fixture { store, .. } = &Fixture::new();
    let first = converse(store, turn("green boat", ""))[0];
    let mut cut_off = turn("green boat", "fi");
    cut_off.reply[0].tags.push(UNFINISHED.into());
    converse(store, cut_off);
    converse(store, turn("green boat", "fine"));
    assert_eq!(outcomes(store), ["green boat", "fine"]);
    assert_eq!(store.forget(&scope(), &[first]).unwrap(), 2);
}

#[test]
fn concurrent_tries_of_one_turn_store_it_once() {
    let fixture = Fixture::new();
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| converse(&fixture.other(), turn("green boat", "fine")));
        }
    });
    assert_eq!(outcomes(&fixture.store), ["green boat", "fine"]);
}

#[test]
fn forgetting_takes_the_replies_that_drew_on_an_episode_and_those_that_drew_on_them() {
    let Fixture { store, .. } = &Fixture::new();
    let told = converse(store, turn("code is 4821", "noted"));
    let asked =
        converse(store, Turn { recalled: vec![told[0]], ..turn("which code", "it is that") });
    converse(store, Turn { recalled: vec![asked[1]], ..turn("say again", "as before") });
    let history = said("code is 4821");
    converse(store, Turn { history: vec![&history], ..turn("once more", "the code is so") });
    converse(store, Turn { history: vec![&history], ..turn("salty soup", "add water") });
    assert_eq!(store.forget(&scope(), &told[..1]).unwrap(), 5);
    assert_eq!(
        outcomes(store),
        ["which code", "say again", "once more", "salty soup", "add water"]
    );
}

#[test]
fn a_reply_is_not_stored_if_what_it_recalled_was_forgotten_meanwhile() {
    let Fixture { store, .. } = &Fixture::new();
    let recalled = write(store, &["code is 4821"]).stored;
    store.forget(&scope(), &recalled).unwrap();
    converse(store, Turn { recalled, ..turn("which code", "4821") });
    assert_eq!(outcomes(store), ["which code"]);
}

#[test]
fn a_brief_answer_goes_only_if_it_quotes_the_forgotten_text() {
    for (question, kept) in [("Is it 4821?", 0), ("Anything else?", 1)] {
        let Fixture { store, .. } = &Fixture::new();
        let told = converse(store, turn("code is 4821", question));
        let messages = vec![Episode { goal: question.into(), ..said("no") }];
        converse(store, Turn { messages, after: question, ..Turn::default() });
        store.forget(&scope(), &told[..1]).unwrap();
        assert_eq!(listed(store).len(), kept, "{question}");
    }
}

#[test]
fn forgetting_a_successor_brings_back_the_one_before() {
    let Fixture { store, .. } = &Fixture::new();
    let ids = write(store, &["port is 1111", "port is 2222", "port is 3333"]).stored;
    store.forget(&scope(), &ids[1..2]).unwrap();
    assert_eq!(found(store, "port"), ["port is 3333"]);
    store.forget(&scope(), &ids[2..]).unwrap();
    assert_eq!(found(store, "whereabouts 1111"), ["port is 1111"]);
    assert_eq!(store.namespace(&scope()).unwrap().unwrap().superseded, 0);
}

#[test]
fn a_long_result_is_superseded_whole() {
    let Fixture { store, .. } = &Fixture::new();
    let part = |text: &str, continues| Episode {
        continues,
        decision: "read(1)".into(),
        ..Episode::said_by(Role::Tool, text)
    };
    store.append(&scope(), &[part("page 1", false), part("green boat", true)], &mut Plain).unwrap();
    let report = store.append(&scope(), &[part("page 2", false)], &mut Plain).unwrap();
    assert_eq!(report.superseded, 2);
}

#[test]
fn a_correction_keeps_the_id_and_the_time_and_takes_the_echoes() {
    let fixture = Fixture::new();
    let store = &fixture.store;
    let id = converse(store, turn("password xylophone", "xylophone it is"))[0];
    let correction =
        Correction { outcome: Some("password marmalade".into()), ..Correction::default() };
    let (episode, echoes) = store.correct(&scope(), id, correction.clone()).unwrap().unwrap();
    assert_eq!((episode.id, episode.time, echoes), (id, 60, 1));
    assert_eq!(found(store, "marmalade"), ["password marmalade"]);
    assert!(found(store, "xylophone").is_empty() && !fixture.is_on_disk("xylophon"));
    assert!(store.correct(&scope(), id + 9, correction).unwrap().is_none());
}
