//! Sets up a new connection, and the schema `ws_host` if it is missing or old.

use postgres::Client;
use postgres::error::SqlState;

use super::{LOCK_CLASS, failure};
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

pub(super) fn prepare(client: &mut Client) -> Result<(), Error> {
    client.batch_execute(SETTINGS).map_err(failure)?;
    if version(client)? < MIGRATIONS.len() {
        migrate(client)?;
    }
    client.batch_execute(SEARCH_PATH).map_err(failure)
}

fn version(client: &mut Client) -> Result<usize, Error> {
    let found: i64 = match client.query_one("SELECT number FROM ws_host.version", &[]) {
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => return Ok(0),
        row => row.and_then(|row| row.try_get(0)).map_err(failure)?,
    };
    let newest = MIGRATIONS.len();
    usize::try_from(found).ok().filter(|&found| found <= newest).ok_or_else(|| {
        Error::Postgres(format!(
            "expected schema version {newest} or older, found {found}; use a newer ws-host"
        ))
    })
}

/// A failure drops the connection, and so undoes the transaction and frees the lock.
fn migrate(client: &mut Client) -> Result<(), Error> {
    let encoding = client.query_one("SHOW server_encoding", &[]).and_then(|row| row.try_get(0));
    let encoding: String = encoding.map_err(failure)?;
    if !["UTF8", "SQL_ASCII"].contains(&&*encoding) {
        return Err(Error::Postgres(format!("expected a database in UTF8, found {encoding}")));
    }
    client.batch_execute(&format!("SELECT pg_advisory_lock({LOCK_CLASS}, 0)")).map_err(failure)?;
    // Read again, since another replica may have come first.
    let found = version(client)?;
    client.batch_execute("CREATE EXTENSION IF NOT EXISTS vector").map_err(|error| match failure(error) {
        Error::Postgres(cause) => Error::Postgres(format!(
            "it needs pgvector; install that, and have a superuser run CREATE EXTENSION vector: {cause}"
        )),
        other => other,
    })?;
    let schema = "DO $$ BEGIN IF to_regnamespace('ws_host') IS NULL THEN CREATE SCHEMA ws_host; END IF; END $$";
    let done = format!("UPDATE version SET number = {}", MIGRATIONS.len());
    let unlock = format!("SELECT pg_advisory_unlock({LOCK_CLASS}, 0)");
    let steps =
        [&["BEGIN", schema, SEARCH_PATH], &MIGRATIONS[found..], &[&done, "COMMIT", &unlock]];
    steps.concat().into_iter().try_for_each(|sql| client.batch_execute(sql)).map_err(failure)
}
