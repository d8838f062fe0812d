//! The shared database: PostgreSQL with pgvector. A replica keeps nothing of it but connections.

mod address;
mod client;
mod connection;
mod pool;
mod schema;

use std::error::Error as _;

pub(crate) use self::address::Address;
use self::pool::Pool;
use crate::Error;
use crate::database::{
    Connection, Database, Lock, NamespaceRow, Pooled, Purpose, Work, to_blob, values,
};
use crate::episode::Key;

/// The first half of every advisory lock's key: "wsHM". The second is 0 for the schema, 1 for all
/// namespaces, or above that a namespace's hash.
const LOCK_CLASS: i32 = 0x7773_484D;

const COMMIT: &str = "
    WITH taken AS (DELETE FROM tallies WHERE writer = pg_current_xact_id() RETURNING *),
         sums AS (SELECT namespace, sum(stored) AS added, sum(live) AS enlivened FROM taken GROUP BY namespace)
    UPDATE namespaces SET stored = stored + added, live = live + enlivened FROM sums WHERE id = namespace;
    COMMIT";

pub(crate) struct Postgres(Pool);

impl Postgres {
    /// It connects at first use.
    pub fn new(url: &str, connections: usize) -> Result<Self, Error> {
        Ok(Self(Pool::new(Address::parse(url)?, connections)))
    }
}

fn failure(error: tokio_postgres::Error) -> Error {
    let Some(refusal) = error.as_db_error() else {
        let cause = error.source().map_or(error.to_string(), |cause| format!("{error}: {cause}"));
        return Error::Unavailable(cause);
    };
    let (code, message) = (refusal.code().code(), refusal.message().to_owned());
    match (code, code.get(..2)) {
        ("53100", _) => Error::NoRoom(message),
        // A lost connection, a deadlock, scarce resources, a shutdown, a standby or a lock's timeout.
        (_, Some("08" | "40" | "53" | "57")) | ("25006" | "25P03" | "55P03", _) => {
            Error::Unavailable(message)
        }
        _ => Error::Postgres(message),
    }
}

/// The advisory locks that a transaction takes, each with whether it is shared.
fn locks(lock: Lock<'_>) -> Vec<(i32, bool)> {
    match lock {
        Lock::Nobody => Vec::new(),
        Lock::Everybody => vec![(1, false)],
        Lock::Namespace(scope) => {
            let [a, b, c, d, ..] = Key::new(&[scope.owner(), scope.namespace()]).0;
            vec![(1, true), ((i32::from_le_bytes([a, b, c, d]) & i32::MAX).max(2), false)]
        }
    }
}

impl Database for Postgres {
    fn connect(&self) -> Result<Box<dyn Pooled + '_>, Error> {
        Ok(Box::new(self.0.lease()?))
    }

    fn transact(&self, purpose: Purpose, lock: Lock<'_>, work: Work<'_>) -> Result<(), Error> {
        let lease = self.0.lease()?;
        let (session, is_optional) = (lease.session(), purpose == Purpose::Counting);
        let mut begin = String::from("BEGIN");
        if is_optional {
            begin += "; SET LOCAL synchronous_commit = off";
        }
        session.control(&begin, true)?;
        for (key, is_shared) in locks(lock) {
            let call = format!(
                "advisory_xact_lock{}({LOCK_CLASS}, ?1)",
                if is_shared { "_shared" } else { "" }
            );
            let sql = match is_optional {
                true => format!("SELECT 1::bigint WHERE pg_try_{call}"),
                false => format!("SELECT 1::bigint FROM pg_{call}"),
            };
            if session.ids(&sql, values![i64::from(key)])?.is_empty() {
                return session.control("ROLLBACK", false);
            }
        }
        work(session).inspect_err(|_| drop(session.control("ROLLBACK", false)))?;
        session.control(COMMIT, false)
    }

    /// An exact scan of the namespace. One graph over all of them would miss a small one's episodes.
    fn nearest(
        &self,
        connection: &dyn Connection,
        ns: &NamespaceRow,
        vector: &[f32],
        count: usize,
    ) -> Result<Vec<i64>, Error> {
        let sql = "SELECT id FROM episodes WHERE namespace = ?1 AND superseded_by IS NULL
                   ORDER BY vector <#> ?2, id LIMIT ?3";
        connection.ids(sql, values![ns.id, to_blob(vector), count])
    }
}
