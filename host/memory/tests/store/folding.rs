//! Full namespaces.

use ws_memory::{Error, Kind, Settings};

use crate::support::{Fixture, Plain, draft, found, listed, scope, word, write};

fn holding(capacity: usize) -> Fixture {
    Fixture::with(Settings { capacity, ..Settings::default() })
}

fn fact(number: usize) -> String {
    format!("{} weighs {}", word(number), 1000 + number)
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
    assert_eq!(write(store, &facts).repeated, 12);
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
        let drafts = (round * 20..round * 21 + 1).map(|number| draft(&fact(number))).collect();
        store.write(&scope(), drafts, &mut Plain).unwrap();
        assert!(listed(store).len() <= 4);
    }
    let drafts = (200..300).map(|number| draft(&fact(number))).collect();
    store.write(&scope(), drafts, &mut Plain).unwrap();
    assert!(listed(store).len() <= 4);
}

#[test]
fn a_fold_that_the_policy_fails_loses_nothing() {
    let Fixture { store, .. } = &holding(4);
    write(store, &["priceless vase", "green boat", "salty soup", "violin lessons"]);
    let error = store.write(&scope(), vec![draft("spare key")], &mut Plain).unwrap_err();
    assert!(matches!(error, Error::Fold(_)) && error.to_string().contains("worth"));
    assert_eq!(listed(store).len(), 5);
}
