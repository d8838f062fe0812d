//! What must not wait for another process's long write, such as a rewrite after a `forget`.

use std::thread;

use rusqlite::Connection;

use crate::support::{Fixture, found, listed, scope, write};

#[test]
fn searches_and_recall_counts_go_on_while_a_write_waits() {
    let fixture = Fixture::new();
    let store = &fixture.store;
    let ids = write(store, &["green boat"]).stored;
    let other = Connection::open(fixture.path()).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    store.count_recalls(&scope(), &ids);
    thread::scope(|threads| {
        let writer = threads.spawn(|| write(store, &["salty soup"]));
        // A search that waited would outlast the writer's patience, and so fail the write.
        for _ in 0..20 {
            thread::sleep(std::time::Duration::from_millis(10));
            assert_eq!(found(store, "boat"), ["green boat"]);
        }
        other.execute_batch("COMMIT").unwrap();
        assert_eq!(writer.join().unwrap().stored.len(), 1);
    });
    store.count_recalls(&scope(), &[]);
    assert_eq!(listed(store).iter().map(|episode| episode.recalls).sum::<u32>(), 1);
}
