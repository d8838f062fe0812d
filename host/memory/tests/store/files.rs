//! The database and the index files: damaged, shared, foreign, old and erased.

use std::fs;
use std::sync::Arc;

use rusqlite::Connection;
use ws_memory::{Embed, Error, Query, Retriever, Settings, Store};

use crate::support::{
    Fixture, HashedWords, Plain, found, listed, said, scope, search, word, write,
};

/// Digits tell terms apart and not vectors, so only the vectors can find these by their words.
const VAGUE: [&str; 2] = ["here1 there1", "this1 that1"];

/// The hits for the words of `VAGUE[index]`.
fn found_by_vector(store: &Store, index: usize) -> Vec<String> {
    found(store, &VAGUE[index].replace('1', ""))
}

#[test]
fn an_index_file_that_is_missing_or_damaged_is_rebuilt() {
    let fixture = Fixture::new();
    write(&fixture.store, &VAGUE);
    let file = fixture.index_files().remove(0);
    let sound = fs::read(&file).unwrap();
    let mut flipped = sound.clone();
    flipped[10] ^= 0x7f;
    for damaged in [Some(flipped), Some(sound[..100].to_vec()), Some(Vec::new()), None] {
        damaged.map_or_else(|| fs::remove_file(&file), |bytes| fs::write(&file, bytes)).unwrap();
        assert_eq!(found_by_vector(&fixture.other(), 0), [VAGUE[0]]);
        assert_eq!(fs::read(&file).unwrap(), sound);
    }
}

#[test]
fn an_index_file_that_is_behind_catches_up() {
    let fixture = Fixture::new();
    write(&fixture.store, &VAGUE[..1]);
    let file = fixture.index_files().remove(0);
    let old = fs::read(&file).unwrap();
    write(&fixture.store, &VAGUE[1..]);
    fs::write(&file, old).unwrap();
    assert_eq!(found_by_vector(&fixture.other(), 1), [VAGUE[1]]);
}

#[test]
fn an_index_file_that_is_ahead_of_a_restored_backup_is_rebuilt() {
    let fixture = Fixture::new();
    write(&fixture.store, &["green boat"]);
    let backup = fixture.folder.path().join("backup.db");
    let connection = Connection::open(fixture.path()).unwrap();
    connection.execute("VACUUM INTO ?1", [backup.to_str().unwrap()]).unwrap();
    write(&fixture.store, &VAGUE[..1]);
    fs::rename(fixture.path().with_added_extension("index"), backup.with_added_extension("index"))
        .unwrap();

    let restored = Store::open(&backup, Settings::default(), fixture.embedder.clone()).unwrap();
    write(&restored, &VAGUE[1..]);
    assert_eq!(found_by_vector(&restored, 1), [VAGUE[1]]);
}

#[test]
fn a_running_store_follows_what_another_process_does() {
    let fixture = Fixture::new();
    let (server, command) = (&fixture.store, &fixture.other());
    let ids = write(server, &VAGUE[..1]).stored;
    write(command, &VAGUE[1..]);
    assert_eq!(found_by_vector(server, 1), [VAGUE[1]]);
    command.forget(&scope(), &ids).unwrap();
    assert!(found_by_vector(server, 0).is_empty());
    command.forget_namespace(&scope()).unwrap();
    write(command, &VAGUE[..1]);
    assert!(found_by_vector(server, 1).is_empty());
    assert_eq!(found_by_vector(server, 0), [VAGUE[0]]);
}

#[test]
fn a_namespace_too_large_to_scan_is_searched_before_and_after_a_restart() {
    let fixture = Fixture::new();
    write(&fixture.store, &VAGUE);
    let line = |n: usize| format!(r#"{{"outcome": "{} {}"}}"#, word(n / 100), word(200 + n % 100));
    let lines: Vec<String> = (0..10_001).map(line).collect();
    let store = &fixture.store;
    store.import("", Some("notes"), &mut lines.join("\n").as_bytes(), &mut |_, _| {}).unwrap();
    let text = format!("{} {}", word(12), word(234));
    assert_eq!(found(store, &text)[0], text);
    assert_eq!(found(&fixture.other(), &text)[0], text);
}

#[test]
fn what_is_forgotten_is_in_no_file() {
    let fixture = Fixture::new();
    let is_on_disk = |text: &str| fixture.is_on_disk(text);
    let ids = write(&fixture.store, &["password xylophone", "marmalade recipe"]).stored;
    assert!(is_on_disk("xylophone") && fixture.index_files().len() == 1);

    assert_eq!(fixture.store.forget(&scope(), &ids[..1]).unwrap(), 1);
    assert!(!is_on_disk("xylophone") && fixture.index_files().is_empty());
    assert_eq!(found(&fixture.store, "marmalade"), ["marmalade recipe"]);

    assert_eq!(fixture.store.forget_namespace(&scope()).unwrap(), 1);
    assert!(!is_on_disk("marmalade") && fixture.index_files().is_empty());
    assert!(fixture.store.namespaces("").unwrap().is_empty());
}

#[test]
fn a_write_that_the_database_refuses_midway_changes_nothing() {
    let fixture = Fixture::new();
    write(&fixture.store, &["port is 1111"]);
    let refusal = "CREATE TRIGGER no_room BEFORE INSERT ON episodes WHEN new.outcome = 'too much'
                   BEGIN SELECT RAISE(ROLLBACK, 'disk is full'); END";
    Connection::open(fixture.path()).unwrap().execute_batch(refusal).unwrap();
    let passages = [said("port is 2222"), said("too much")];
    let error = fixture.store.append(&scope(), &passages, &mut Plain).unwrap_err();
    assert!(error.to_string().contains("disk is full"));
    assert_eq!(found(&fixture.store, "port"), ["port is 1111"]);
    assert_eq!(write(&fixture.store, &["port is 2222"]).superseded, 1);
}

#[test]
fn another_embedder_may_list_a_namespace_but_not_search_or_write_it() {
    let fixture = Fixture::new();
    write(&fixture.store, &["green boat"]);
    let embedder = Arc::new(HashedWords { identity: "other", ..HashedWords::default() });
    let store = Store::open(&fixture.path(), Settings::default(), embedder).unwrap();
    let searched = search(&store, &scope(), &Query::new("boat", 1));
    assert!(matches!(searched, Err(Error::OtherEmbedder { .. })));
    let written = store.append(&scope(), &[said("soup")], &mut Plain);
    assert!(matches!(written, Err(Error::OtherEmbedder { .. })));
    assert_eq!(listed(&store).len(), 1);
}

#[test]
fn a_newer_or_foreign_file_is_refused_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let cases = [
        (Some("PRAGMA application_id = 2004043853; PRAGMA user_version = 99"), "found 99"),
        (Some("CREATE TABLE invoices (total)"), "another program"),
        (None, "not a database"),
    ];
    for (at, (sql, cause)) in cases.into_iter().enumerate() {
        let path = folder.path().join(at.to_string());
        match sql {
            Some(sql) => Connection::open(&path).unwrap().execute_batch(sql).unwrap(),
            None => fs::write(&path, "A letter, and no database. ".repeat(40)).unwrap(),
        }
        let before = fs::read(&path).unwrap();
        let opened = Store::open(&path, Settings::default(), Arc::new(HashedWords::default()));
        let message = opened.err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
        assert_eq!(fs::read(&path).unwrap(), before);
    }
}

/// The embedder of version-1.sql.
struct CatOrNot;

impl Embed for CatOrNot {
    fn identity(&self) -> Result<String, Error> {
        Ok("cat-or-not".into())
    }

    fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>, Error> {
        let embed =
            |text: &&str| if text.contains("cat") { vec![1.0, 0.0] } else { vec![0.0, 1.0] };
        Ok(texts.iter().map(embed).collect())
    }
}

#[test]
fn a_database_of_version_1_opens_with_all_that_it_held() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("old.db");
    Connection::open(&path).unwrap().execute_batch(include_str!("version-1.sql")).unwrap();
    let store = Store::open(&path, Settings::default(), Arc::new(CatOrNot)).unwrap();

    let retriever = Retriever::new(Settings::default(), Arc::new(CatOrNot), None);
    let find = |cue| {
        retriever
            .search(&Query::new(cue, 3), Some((&store, &scope())), None, &mut Plain)
            .unwrap()
            .hits
    };

    let hits = find("cat upstairs");
    let texts = Vec::from_iter(hits.iter().map(|hit| hit.episode.text()));
    assert_eq!(texts, ["cat sleeps upstairs", "cat sleeps outside"], "what was superseded is back");
    assert_eq!((hits[0].episode.recalls, hits[0].episode.snapshot.clone()), (3, vec![1.0]));
    assert_eq!(
        (&hits[0].episode.tags[..], hits[0].episode.role),
        (&["user".to_owned()][..], Some(ws_memory::Role::User))
    );
    assert_eq!(find("cat sleeping")[0].signals.overlap, 1.0, "its terms are stemmed now");
    assert!(find("cat 4821").iter().any(|hit| hit.episode.outcome == "locker 4821"));
    assert_eq!(store.namespace(&scope()).unwrap().unwrap().superseded, 0);
    assert_eq!(write(&store, &["cat sleeps nowhere"]).stored, [4]);
}
