//! What is written, and what is found.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ws_memory::{Cue, Draft, Error, InMemoryStore, Key, Scope, Settings};

use crate::support::{Fixture, HashedWords, Plain, draft, found, listed, scope, word, write};

#[test]
fn an_episode_is_found_by_meaning_with_its_snapshot_and_an_unrelated_cue_finds_nothing() {
    let Fixture { store, .. } = &Fixture::new();
    let boat = Draft { snapshot: vec![0.25, -1.0], ..draft("green boat leaks") };
    store.write(&scope(), vec![boat, draft("soup needs salt")], &mut Plain).unwrap();
    let hits = store.search(&scope(), &store.cue("green boat").unwrap(), 5, &mut Plain).unwrap();
    assert_eq!(hits.len(), 1);
    assert_eq!((hits[0].episode.snapshot.clone(), hits[0].overlap), (vec![0.25, -1.0], 1.0));
    assert!(found(store, "violin lessons").is_empty());

    store.count_recalls(&scope(), &[hits[0].episode.id]);
    assert_eq!(listed(store).iter().map(|episode| episode.recalls).collect::<Vec<_>>(), [1, 0]);
}

#[test]
fn an_identifier_finds_its_episode_among_many_that_mean_the_same() {
    let Fixture { store, .. } = &Fixture::new();
    let lines: Vec<String> =
        (1000..1200).map(|number| format!(r#"{{"outcome": "parcel {number} is late"}}"#)).collect();
    store.import("", Some("notes"), &mut lines.join("\n").as_bytes(), &mut |_, _| {}).unwrap();
    assert_eq!(found(store, "is parcel 1100 late")[0], "parcel 1100 is late");
    assert_eq!(found(store, "whereabouts 1100"), ["parcel 1100 is late"]);
}

#[test]
fn the_syntax_of_full_text_queries_is_only_text() {
    let Fixture { store, .. } = &Fixture::new();
    write(store, &["café src/main.rs"]);
    assert_eq!(found(store, "\"src/main.rs* NEAR( words:^ \0 café").len(), 1);
    assert!(found(store, "").is_empty());
}

#[test]
fn a_newer_fact_supersedes_a_stale_one_within_a_write_and_across_writes() {
    let Fixture { store, .. } = &Fixture::new();
    assert_eq!(write(store, &["port is 1111", "port is 2222"]).superseded, 1);
    assert_eq!(write(store, &["port is 3333"]).superseded, 1);
    assert_eq!(found(store, "port is 1111"), ["port is 3333"]);
    assert_eq!(listed(store)[0].superseded_by, Some(listed(store)[1].id));
}

#[test]
fn superseded_episodes_do_not_crowd_out_a_live_one() {
    let Fixture { store, .. } = &Fixture::new();
    for number in 100..150 {
        write(store, &[&format!("it is {number}")]);
    }
    // Stop words alone, so that only the vectors can find it.
    assert_eq!(found(store, "it is"), ["it is 149"]);
}

#[test]
fn a_resent_statement_is_judged_and_embedded_once_whatever_became_of_it() {
    let Fixture { store, embedder, .. } = &Fixture::new();
    let history = ["drop", "port is 1111", "port is 2222", "soup needs salt"];
    let first = write(store, &history);
    assert_eq!((first.stored.len(), first.dropped), (3, 1));
    store.forget(&scope(), &first.stored[2..]).unwrap();

    let again = write(store, &history);
    assert_eq!((again.stored.len(), again.repeated), (0, 4));
    assert_eq!(embedder.embedded.load(Ordering::Relaxed), 4);
    let keys = [Key::new(&["drop"], 0), Key::new(&["drop"], 1)];
    assert_eq!(store.seen(&scope(), &keys).unwrap(), [true, false]);
}

#[test]
fn words_said_again_later_are_a_new_statement() {
    let Fixture { store, .. } = &Fixture::new();
    write(store, &["port is 1111", "port is 2222"]);
    let again = Draft { key: Some(Key::new(&["port is 1111"], 1)), ..draft("port is 1111") };
    store.write(&scope(), vec![again], &mut Plain).unwrap();
    assert_eq!(found(store, "port"), ["port is 1111"]);
}

#[test]
fn concurrent_writes_of_one_history_store_it_once() {
    let fixture = Fixture::new();
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| write(&fixture.other(), &["green boat", "salty soup"]));
        }
    });
    assert_eq!(listed(&fixture.store).len(), 2);
}

#[test]
fn a_failing_policy_undoes_its_whole_write_which_can_then_be_sent_again() {
    let Fixture { store, .. } = &Fixture::new();
    write(store, &["port is 1111"]);
    for (text, cause) in [("fail", "told to fail"), ("overreach", "found 99")] {
        let outcome = store.write(&scope(), vec![draft("port is 2222"), draft(text)], &mut Plain);
        assert!(matches!(outcome, Err(Error::Policy(message)) if message.contains(cause)));
        assert_eq!(found(store, "port"), ["port is 1111"]);
    }
    write(store, &["port is 2222"]);
    assert_eq!(found(store, "port"), ["port is 2222"]);
}

#[test]
fn a_hit_that_weighs_nothing_is_left_out() {
    let Fixture { store, .. } = &Fixture::new();
    write(store, &["shunned green boat", "green boat leaks"]);
    assert_eq!(found(store, "shunned green boat"), ["green boat leaks"]);
}

#[test]
fn scopes_never_meet_even_with_room_for_one_index() {
    let Fixture { store, .. } = &Fixture::with(Settings { open_indexes: 1, ..Settings::default() });
    let ids = write(store, &["locker code 4821"]).stored;
    let stranger = Scope::new("tenant:other", "notes").unwrap();
    for other in [stranger, Scope::new("", "Notes").unwrap()] {
        assert_eq!(store.seen(&other, &[Key::new(&["locker code 4821"], 0)]).unwrap(), [false]);
        store.write(&other, vec![draft("locker code 9999")], &mut Plain).unwrap();
        let cue = store.cue("locker code 4821").unwrap();
        let hits = store.search(&other, &cue, 5, &mut Plain).unwrap();
        assert_eq!((hits.len(), hits[0].episode.outcome.as_str()), (1, "locker code 9999"));
        assert_eq!(store.forget(&other, &ids).unwrap(), 0);
        assert_eq!(store.forget_namespace(&other).unwrap(), 1);
        assert_eq!(found(store, "locker code"), ["locker code 4821"]);
    }
}

#[test]
fn a_bad_namespace_is_refused() {
    for name in ["", "..", "a/b", "a b", "é", &"x".repeat(129)] {
        assert!(matches!(Scope::new("", name), Err(Error::Invalid(_))), "{name}");
    }
}

#[test]
fn episodes_are_listed_from_either_end() {
    let Fixture { store, .. } = &Fixture::new();
    let ids = write(store, &[&word(1), &word(2), &word(3)]).stored;
    assert_eq!(store.list(&scope(), ids[0], 1).unwrap()[0].id, ids[1]);
    assert_eq!(store.newest(&scope(), ids[2], 1).unwrap()[0].id, ids[1]);
}

#[test]
fn a_transient_index_embeds_nothing_until_it_is_searched() {
    let embedder = Arc::new(HashedWords::default());
    let mut index = InMemoryStore::new(&Settings::default(), embedder.clone());
    let id = index.add(draft("green boat leaks"));
    index.add(draft("soup needs salt"));
    assert_eq!(embedder.embedded.load(Ordering::Relaxed), 0);
    let hits = index.search(&Cue::new(&*embedder, "boat").unwrap(), 2, &mut Plain).unwrap();
    assert_eq!(hits.iter().map(|hit| hit.episode.id).collect::<Vec<_>>(), [id]);
}
