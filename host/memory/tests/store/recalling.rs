//! What is written, and what is found.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ws_memory::{Episode, Error, InMemoryStore, Query, Rerank, Retriever, Scope, Settings};

use crate::support::{
    Fixture, HashedWords, Plain, found, listed, said, scope, search, word, write,
};

#[test]
fn an_episode_is_found_by_meaning_with_its_snapshot_and_an_unrelated_cue_finds_nothing() {
    let Fixture { store, .. } = &Fixture::new();
    let boat = Episode { snapshot: vec![0.25, -1.0], ..said("green boat leaks") };
    store.append(&scope(), &[boat, said("soup needs salt")], &mut Plain).unwrap();
    let hits = search(store, &scope(), &Query::new("green boat", 5)).unwrap();
    assert_eq!(hits.len(), 1);
    assert_eq!(
        (hits[0].episode.snapshot.clone(), hits[0].signals.overlap),
        (vec![0.25, -1.0], 1.0)
    );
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
    for number in 100..400 {
        write(store, &[&format!("it is {number}")]);
    }
    assert_eq!(found(store, "it is"), ["it is 399"]);
}

#[test]
fn a_failing_policy_undoes_its_whole_write_which_can_then_be_sent_again() {
    let Fixture { store, .. } = &Fixture::new();
    write(store, &["port is 1111"]);
    for (text, cause) in [("fail", "told to fail"), ("overreach", "found 99")] {
        let outcome = store.append(&scope(), &[said("port is 2222"), said(text)], &mut Plain);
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
        store.append(&other, &[said("locker code 9999")], &mut Plain).unwrap();
        let hits = search(store, &other, &Query::new("locker code 4821", 5)).unwrap();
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
    let mut index = InMemoryStore::new(embedder.clone());
    index.push(said("green boat leaks"));
    index.push(said("soup needs salt"));
    assert_eq!(embedder.embedded.load(Ordering::Relaxed), 0);
    let retriever = Retriever::new(Settings::default(), embedder, None);
    let hits =
        retriever.search(&Query::new("boat", 2), None, Some(&mut index), &mut Plain).unwrap().hits;
    assert_eq!(Vec::from_iter(hits.iter().map(|hit| &hit.episode.outcome)), ["green boat leaks"]);
}

#[test]
fn a_search_within_times_finds_what_many_nearer_episodes_outside_them_would_hide() {
    let Fixture { store, .. } = &Fixture::new();
    let line = |time: usize, text: String| format!(r#"{{"time": {time}, "outcome": "{text}"}}"#);
    let mut lines: Vec<String> =
        (0..2000).map(|number| line(9000, format!("green boat {number}"))).collect();
    lines.insert(0, line(50, "the old green boat sank".into()));
    store.import("", Some("notes"), &mut lines.join("\n").as_bytes(), &mut |_, _| {}).unwrap();
    let hits =
        search(store, &scope(), &Query { times: 0..=100, ..Query::new("green boat", 5) }).unwrap();
    assert_eq!(Vec::from_iter(hits.iter().map(|hit| hit.episode.time)), [50]);
}

struct Broken;

impl Rerank for Broken {
    fn score(&self, _: &str, _: &[String]) -> Result<Vec<f32>, Error> {
        Err(Error::Reranker("broken".into()))
    }
}

#[test]
fn the_reranker_is_asked_only_where_the_first_stage_is_unclear_and_may_fail() {
    let Fixture { store, embedder, .. } = &Fixture::new();
    write(store, &["the green boat is in Oban"]);
    let retriever = Retriever::new(Settings::default(), embedder.clone(), Some(Arc::new(Broken)));
    for (cue, hits, is_asked) in
        [("where is the green boat", 1, false), ("boat", 1, true), ("violin", 0, false)]
    {
        let found = retriever
            .search(&Query::new(cue, 1), Some((store, &scope())), None, &mut Plain)
            .unwrap();
        assert_eq!((found.hits.len(), found.degraded.is_some()), (hits, is_asked), "{cue}");
    }
}
