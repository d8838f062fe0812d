//! Sets up a new connection, and the schema `ws_host` if it is missing or old.

use tokio_postgres::error::SqlState;

use super::LOCK_CLASS;
use super::client::Client;
use crate::Error;

/// Entry `n` takes the schema from version `n` to `n + 1`. A released entry is never edited.
const MIGRATIONS: [&str; 1] = [include_str!("v1.sql")];

/// A commit waits for the disk, a frozen replica loses its locks, and no writer waits for ever.
const SETTINGS: &str = "
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    SET idle_in_transaction_session_timeout = '2min';
    SET lock_timeout = '1min';
    SET default_transaction_isolation = 'read committed';
    SET client_min_messages = error;
    SET jit = off";
/// pgvector may have been installed in any schema.
const SEARCH_PATH: &str =
    "SELECT set_config('search_path', 'ws_host, ' || extnamespace::regnamespace, false)
                           FROM pg_extension WHERE extname = 'vector'";

pub(super) fn prepare(client: &Client) -> Result<(), Error> {
    client.run(SETTINGS)?;
    if version(client)? < MIGRATIONS.len() {
        migrate(client)?;
    }
    client.run(SEARCH_PATH)
}

fn version(client: &Client) -> Result<usize, Error> {
    let found: i64 = client.call(async |client| {
        match client.query_one("SELECT number FROM ws_host.version", &[]).await {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(0),
            row => row?.try_get(0),
        }
    })?;
    let newest = MIGRATIONS.len();
    usize::try_from(found).ok().filter(|&found| found <= newest).ok_or_else(|| {
        Error::Postgres(format!(
            "expected schema version {newest} or older, found {found}; use a newer ws-host"
        ))
    })
}

/// A failure drops the connection, and so undoes the transaction and frees the lock.
fn migrate(client: &Client) -> Result<(), Error> {
    let encoding: String = client
        .call(async |client| client.query_one("SHOW server_encoding", &[]).await?.try_get(0))?;
    if !["UTF8", "SQL_ASCII"].contains(&&*encoding) {
        return Err(Error::Postgres(format!("expected a database in UTF8, found {encoding}")));
    }
    client.run(&format!("SELECT pg_advisory_lock({LOCK_CLASS}, 0)"))?;
    // Read again, since another replica may have come first.
    let found = version(client)?;
    let advising = |sql: &str, advice: &str| {
        client.run(sql).map_err(|error| match error {
            Error::Postgres(cause) => Error::Postgres(format!("{advice}: {cause}")),
            other => other,
        })
    };
    advising(
        "CREATE EXTENSION IF NOT EXISTS vector",
        "it needs pgvector; install that, and have a superuser run CREATE EXTENSION vector",
    )?;
    advising(
        "DO $$ BEGIN IF to_regnamespace('ws_host') IS NULL THEN CREATE SCHEMA ws_host; END IF; END $$",
        "have its owner run CREATE SCHEMA ws_host AUTHORIZATION ROLE, with the role in memory.url",
    )?;
    let done = format!("UPDATE version SET number = {}", MIGRATIONS.len());
    let unlock = format!("SELECT pg_advisory_unlock({LOCK_CLASS}, 0)");
    let steps = [&["BEGIN", SEARCH_PATH], &MIGRATIONS[found..], &[&done, "COMMIT", &unlock]];
    steps.concat().into_iter().try_for_each(|sql| client.run(sql))
}
