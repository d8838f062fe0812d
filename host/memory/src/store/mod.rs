//! The store's facade.

mod batch;
mod export;
mod fold;
mod forget;
mod leaks;
mod responses;
mod search;
mod write;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use ws_core::lock;

pub use self::forget::Correction;
pub use self::responses::StoredResponse;
pub use self::write::{Turn, UNFINISHED};
use crate::database::episodes::Cursor;
use crate::database::namespaces::EmbedderInfo;
use crate::database::{self, Database, Lock, NamespaceRow, Purpose, episodes, namespaces};
use crate::postgres::Postgres;
use crate::sqlite::Sqlite;
use crate::{Embed, Episode, Error, Scope, Settings};

/// The warning for a user who forgot episodes, while [`Store::has_pending_erasure`] is true.
pub const ERASURE_PENDING: &str = "the episodes are deleted, but the disk had no room to rewrite \
    the database, so its files may hold traces of them; forget again once there is room";

/// Every owner's episodes. Threads may share one, and processes may open the same database.
pub struct Store {
    database: Box<dyn Database>,
    settings: Settings,
    embedder: Arc<dyn Embed>,
    /// Recalls that are not yet counted on disk.
    recalls: Mutex<HashMap<Scope, Vec<i64>>>,
}

/// What a namespace holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Namespace {
    /// Its name.
    pub name: String,
    /// The number of episodes, including summaries and superseded ones.
    pub episodes: usize,
    /// The number of episodes that are no longer recalled.
    pub superseded: usize,
}

/// What a write did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WriteReport {
    /// The ids of the episodes that were admitted, in order.
    pub stored: Vec<i64>,
    /// Episodes that the policy turned down.
    pub dropped: usize,
    /// Episodes that the new ones replaced.
    pub superseded: usize,
    /// Episodes that were removed to make room.
    pub folded: usize,
}

/// What an import did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Imported {
    /// Lines that became episodes.
    pub added: usize,
    /// Lines that their namespace had seen.
    pub repeated: usize,
}

impl Store {
    /// Opens or creates the database: the one at [`Settings::url`], or else the file `path`. Only
    /// writing, searching and importing use the embedder.
    pub fn open(path: &Path, settings: Settings, embedder: Arc<dyn Embed>) -> Result<Self, Error> {
        settings.validate()?;
        let database: Box<dyn Database> = match &settings.url {
            Some(url) => Box::new(Postgres::new(url, settings.connections)?),
            None => Box::new(Sqlite::open(path, settings.open_indexes)?),
        };
        Ok(Self { database, settings, embedder, recalls: Mutex::default() })
    }

    /// Counts a recall of each episode, without waiting for a writer or failing. While another thread
    /// or process writes, the counts are kept for the next call. On a full disk they are lost.
    pub fn count_recalls(&self, scope: &Scope, ids: &[i64]) {
        let mut recalls = lock(&self.recalls);
        if !ids.is_empty() {
            recalls.entry(scope.clone()).or_default().extend(ids);
        }
        let scopes: Vec<Scope> = recalls.keys().cloned().collect();
        drop(recalls);
        let counted = scopes.iter().try_for_each(|scope| {
            self.database.transact(Purpose::Counting, Lock::Namespace(scope), &mut |transaction| {
                let ids = lock(&self.recalls).remove(scope).unwrap_or_default();
                let ns = namespaces::find(transaction, scope)?;
                ns.map_or(Ok(()), |ns| episodes::count_recalls(transaction, ns.id, &ids))
            })
        });
        if let Err(error) = counted {
            tracing::warn!(%error, "cannot count recalls");
        }
    }

    /// Fails unless the database answers.
    pub fn ping(&self) -> Result<(), Error> {
        self.database.connect()?.ids("SELECT id FROM namespaces LIMIT 1", &[]).map(drop)
    }

    /// Every owner that has a namespace.
    pub fn owners(&self) -> Result<Vec<String>, Error> {
        namespaces::owners(&**self.database.connect()?)
    }

    /// Gives all that one owner has to another, and returns how many namespaces. Two of one name become
    /// one, which fails if their embedders differ.
    pub fn transfer(&self, from: &str, to: &str) -> Result<usize, Error> {
        let has_any = !self.namespaces(from)?.is_empty()
            || database::responses::any_of(&**self.database.connect()?, from)?;
        if from == to || !has_any {
            return Ok(0);
        }
        let count = self.database.write(Lock::Everybody, |transaction| {
            database::responses::set_owner(transaction, from, to)?;
            let rows = namespaces::of_owner(transaction, from)?;
            let count = rows.len();
            for ns in rows {
                match namespaces::find(transaction, &Scope::new(to, ns.scope.namespace())?)? {
                    Some(existing) => namespaces::merge(transaction, ns, &existing)?,
                    None => namespaces::set_owner(transaction, ns.id, to)?,
                }
            }
            Ok(count)
        })?;
        self.erase().map(|()| count)
    }

    /// What `scope` holds; none if nothing was written to it.
    pub fn namespace(&self, scope: &Scope) -> Result<Option<Namespace>, Error> {
        let connection = self.database.connect()?;
        Ok(namespaces::find(&**connection, scope)?.map(Namespace::from))
    }

    /// An owner's namespaces, by name.
    pub fn namespaces(&self, owner: &str) -> Result<Vec<Namespace>, Error> {
        let connection = self.database.connect()?;
        Ok(namespaces::of_owner(&**connection, owner)?.into_iter().map(Namespace::from).collect())
    }

    /// Up to `limit` episodes with ids above `after`, oldest first, superseded ones too.
    pub fn list(&self, scope: &Scope, after: i64, limit: usize) -> Result<Vec<Episode>, Error> {
        self.page(scope, Cursor::After(after), limit)
    }

    /// Up to `limit` episodes with ids under `before`, newest first, superseded ones too.
    pub fn newest(&self, scope: &Scope, before: i64, limit: usize) -> Result<Vec<Episode>, Error> {
        self.page(scope, Cursor::Before(before), limit)
    }

    fn page(&self, scope: &Scope, cursor: Cursor, limit: usize) -> Result<Vec<Episode>, Error> {
        let connection = self.database.connect()?;
        let ns = namespaces::find(&**connection, scope)?;
        ns.map_or(Ok(Vec::new()), |ns| episodes::page(&**connection, ns.id, cursor, limit))
    }

    fn embedder_info(&self, width: usize) -> Result<EmbedderInfo<'_>, Error> {
        let identity = self.embedder.identity()?;
        Ok(EmbedderInfo { identity, name: &self.settings.embedder, width })
    }

    /// Indexes what was just committed. If that fails the commit stands, and a search tries again.
    fn refresh_index(&self, scope: &Scope, to_the_end: bool) {
        if let Err(error) = self.database.refresh_index(scope, to_the_end) {
            tracing::warn!(namespace = scope.namespace(), %error, "cannot update a memory index");
        }
    }
}

impl From<NamespaceRow> for Namespace {
    fn from(ns: NamespaceRow) -> Self {
        let superseded = ns.stored.saturating_sub(ns.live);
        Self { name: ns.scope.namespace().into(), episodes: ns.stored, superseded }
    }
}
