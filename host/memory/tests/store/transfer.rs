//! Export and import.

use ws_memory::{Episode, Error, Imported, Scope, Store, Turn};

use crate::support::{Fixture, Plain, converse, found, listed, said, scope, turn, write};

fn import(store: &Store, namespace: Option<&str>, mut lines: &[u8]) -> Result<Imported, Error> {
    store.import("", namespace, &mut lines, &mut |_, _| {})
}

fn export(store: &Store) -> Vec<u8> {
    let mut lines = Vec::new();
    store.export(&scope(), &mut lines).unwrap();
    lines
}

#[test]
fn an_export_imports_as_it_was_and_only_once() {
    let (Fixture { store: from, .. }, Fixture { store: to, .. }) =
        &(Fixture::new(), Fixture::new());
    let ids = write(from, &["port is 1111", "port is 2222"]).stored;
    from.count_recalls(&scope(), &ids[1..]);
    let tags = vec!["sea".into()];
    let full =
        Episode { tags, snapshot: vec![0.1, 2.0], name: Some("Ada".into()), ..said("two\nlines") };
    converse(from, Turn { messages: vec![full], recalled: vec![ids[1]], ..turn("", "a reply") });

    let lines = export(from);
    assert_eq!(import(to, None, &lines).unwrap(), Imported { added: 4, repeated: 0 });
    assert_eq!(export(to), lines);
    assert_eq!(found(to, "port"), ["port is 2222"]);
    for store in [from, to] {
        assert_eq!(import(store, None, &lines).unwrap(), Imported { added: 0, repeated: 4 });
    }
}

#[test]
fn an_imported_reply_still_goes_with_what_it_drew_on() {
    let (Fixture { store: from, .. }, Fixture { store: to, .. }) =
        &(Fixture::new(), Fixture::new());
    let recalled = write(from, &["code is 4821"]).stored;
    converse(from, Turn { recalled, ..turn("which code", "it is 4821") });
    converse(to, turn("green boat", "fine"));
    import(to, None, &export(from)).unwrap();
    assert_eq!(to.forget(&scope(), &[listed(to)[2].id]).unwrap(), 2);
    assert_eq!(listed(to).len(), 3);
}

#[test]
fn an_import_restores_what_was_forgotten() {
    let Fixture { store, .. } = &Fixture::new();
    let ids = write(store, &["green boat", "salty soup"]).stored;
    let lines = export(store);
    store.forget(&scope(), &ids[..1]).unwrap();
    assert_eq!(import(store, None, &lines).unwrap(), Imported { added: 1, repeated: 1 });
    assert_eq!(found(store, "boat"), ["green boat"]);
}

#[test]
fn text_alone_is_enough_with_a_byte_order_mark_and_blank_lines() {
    let Fixture { store, .. } = &Fixture::new();
    let lines = "\u{feff}{\"outcome\": \"green boat\"}\r\n\r\n  \n{\"goal\": \"salty soup\"}";
    assert_eq!(import(store, Some("notes"), lines.as_bytes()).unwrap().added, 2);
    assert_eq!(import(store, Some("notes"), lines.as_bytes()).unwrap().added, 0);
    assert_eq!(found(store, "boat"), ["green boat"]);
}

#[test]
fn a_bad_line_is_named_and_nothing_is_imported() {
    let Fixture { store, .. } = &Fixture::new();
    let cases: [(&[u8], &str); 11] = [
        (b"{\"outcome\": ", "EOF"),
        (b"[]", "object"),
        (b"{\"outcome\": \"x\"}\r{\"outcome\": \"y\"}\r", "not CR alone"),
        (b"\xff", "utf-8"),
        (br#"{"text": "x"}"#, "unknown field `text`"),
        (br#"{"version": 3, "text": "x"}"#, "expected version 1 or 2, found 3"),
        (br#"{"outcome": "x"}"#, "`namespace`"),
        (br#"{"namespace": "a/b", "outcome": "x"}"#, "'/'"),
        (br#"{"namespace": "notes", "outcome": " "}"#, "expected text"),
        (br#"{"namespace": "notes", "outcome": "x", "time": 1700000000000}"#, "milliseconds"),
        (br#"{"namespace": "notes", "outcome": "x", "time": "20240305"}"#, "with its zone"),
    ];
    let good: &[u8] = b"{\"namespace\": \"notes\", \"outcome\": \"fine\"}\n\n";
    for (bad, cause) in cases {
        let message = import(store, None, &[good, bad].concat()).unwrap_err().to_string();
        assert!(message.starts_with("line 3: ") && message.contains(cause), "{message}");
    }
    assert!(listed(store).is_empty());
}

#[test]
fn what_two_owners_both_stored_is_one_episode_after_a_move() {
    let Fixture { store, .. } = &Fixture::new();
    let id = write(store, &["green boat"]).stored[0];
    let other = Scope::new("other", scope().namespace()).unwrap();
    store.import("other", None, &mut &export(store)[..], &mut |_, _| {}).unwrap();
    store.append(&other, &[said("salty soup")], &mut Plain).unwrap();
    store.transfer("other", scope().owner()).unwrap();
    assert_eq!(store.namespace(&scope()).unwrap().unwrap().episodes, 2);
    store.forget(&scope(), &[id]).unwrap();
    assert!(found(store, "boat").is_empty());
}
