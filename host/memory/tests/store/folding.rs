//! Full namespaces.

use ws_memory::{Episode, Error, Kind, Query, Settings, Turn};

use crate::support::{
    Fixture, Plain, converse, found, listed, outcomes, said, scope, search, turn, word, write,
};

fn holding(capacity: usize) -> Fixture {
    Fixture::with(Settings { capacity, ..Settings::default() })
}

fn fact(number: usize) -> String {
    format!("{} {}", word(number), 1000 + number)
}

#[test]
fn the_least_worth_are_folded_into_summaries_that_can_be_found() {
    let Fixture { store, .. } = &holding(10);
    write(store, &["vital medicine"]);
    let facts: Vec<String> = (0..12).map(fact).collect();
    let facts: Vec<&str> = facts.iter().map(String::as_str).collect();
    assert!(write(store, &facts).folded > 0);

    let episodes = listed(store);
    assert!(episodes.len() <= 10);
    assert_eq!(episodes[0].outcome, "vital medicine");
    assert!(episodes.iter().any(|episode| episode.kind == Kind::Summary));
    for fact in &facts {
        assert!(found(store, fact)[0].contains(fact), "{fact}");
    }
}

#[test]
fn a_stale_fact_goes_first_and_leaves_no_summary() {
    let Fixture { store, .. } = &holding(4);
    write(store, &["green boat", "port is 1111", "salty soup", "port is 2222", "violin lessons"]);
    let kept: Vec<String> = listed(store).into_iter().map(|episode| episode.outcome).collect();
    assert_eq!(kept, ["green boat", "salty soup", "port is 2222", "violin lessons"]);
}

#[test]
fn a_namespace_stays_within_its_capacity_however_much_is_written() {
    let Fixture { store, .. } = &holding(4);
    for round in 0..6 {
        let facts: Vec<Episode> =
            (round * 20..round * 21 + 1).map(|number| said(&fact(number))).collect();
        store.append(&scope(), &facts, &mut Plain).unwrap();
        assert!(listed(store).len() <= 4);
    }
    let facts: Vec<Episode> = (200..300).map(|number| said(&fact(number))).collect();
    store.append(&scope(), &facts, &mut Plain).unwrap();
    assert!(listed(store).len() <= 4);
}

#[test]
fn a_fold_that_the_policy_fails_loses_nothing() {
    let Fixture { store, .. } = &holding(4);
    write(store, &["priceless vase", "green boat", "salty soup", "violin lessons"]);
    let error = store.append(&scope(), &[said("spare key")], &mut Plain).unwrap_err();
    assert!(matches!(error, Error::Fold(_)) && error.to_string().contains("worth"));
    assert_eq!(listed(store).len(), 5);
}

#[test]
fn a_folded_fact_keeps_its_date_and_never_outlasts_its_correction() {
    let Fixture { store, .. } = &holding(8);
    let dated = |time, text: &str| [Episode { time, ..said(text) }];
    store.append(&scope(), &dated(100, "cherished home is Leeds"), &mut Plain).unwrap();
    store.append(&scope(), &dated(200, "home is Bergen"), &mut Plain).unwrap();
    let mut seen = Vec::new();
    for number in 0..60 {
        store.append(&scope(), &dated(300 + number as i64, &fact(number)), &mut Plain).unwrap();
        let mut hits = search(store, &scope(), &Query::new("home", 4)).unwrap();
        hits.sort_by_key(|hit| hit.order);
        seen.push(Vec::from_iter(hits.iter().map(|hit| (hit.episode.time, hit.episode.kind))));
    }
    assert!(seen.iter().all(|hits| hits.last().is_none_or(|last| last.0 == 200)), "{seen:?}");
    assert!(
        seen.contains(&vec![(100, Kind::Episode), (200, Kind::Summary)]) && seen[59].is_empty()
    );
}

#[test]
fn a_reply_is_never_folded_and_still_goes_with_the_summary_of_its_source() {
    let Fixture { store, .. } = &holding(6);
    let told = converse(store, turn("code is 4821", "echo 4821"));
    converse(store, Turn { recalled: vec![told[1]], ..turn("say again", "vital 4821") });
    write(store, &[&fact(1), &fact(2), &fact(3), &fact(4)]);
    let summary = listed(store)
        .into_iter()
        .find(|episode| episode.outcome.contains("user: code is 4821"))
        .unwrap();
    assert!(
        !outcomes(store).concat().contains("echo") && outcomes(store).concat().contains("vital")
    );
    store.forget(&scope(), &[summary.id]).unwrap();
    assert!(!outcomes(store).concat().contains("4821"));
}

#[test]
fn an_episode_of_more_importance_outlasts_the_oldest_lines() {
    let Fixture { store, .. } = &holding(8);
    write(store, &["vital medicine"]);
    (0..60).for_each(|number| drop(write(store, &[&fact(number)])));
    assert!(found(store, &fact(0)).is_empty() && outcomes(store)[0] == "vital medicine");
}
