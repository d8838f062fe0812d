//! FAISS indexes, kept in step with the database whichever process changes it.
//!
//! An index belongs to one epoch of a namespace. Within an epoch it only has to read the episodes
//! above its last id, because whoever uses it checks each result against the database.

mod build;
mod file;
mod vectors;

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ws_core::lock;

use self::build::GraphBuild;
use self::vectors::VectorIndex;
use super::file::SqliteFile;
use crate::database::{Connection, NamespaceRow, Row, episodes, namespaces};
use crate::{Error, Scope};

/// Vectors read from the database at a time.
const BATCH: usize = 4096;
/// The most vectors that a file may lag behind its index. A small index lags by an eighth at most.
const MAX_UNSAVED: usize = 2048;

type SharedSlot = Arc<Mutex<IndexSlot>>;

/// The indexes in RAM, and the folder of their files.
pub(crate) struct Indexes {
    database: Arc<SqliteFile>,
    folder: PathBuf,
    limit: usize,
    /// The most recently used is last.
    slots: Mutex<Vec<(Scope, SharedSlot)>>,
}

impl Indexes {
    pub(crate) fn new(database: Arc<SqliteFile>, folder: PathBuf, limit: usize) -> Self {
        Self { database, folder, limit, slots: Mutex::default() }
    }

    /// Runs `work` with the slot of `scope` locked. Searches wait for that lock, so `work` must not
    /// wait for the database's write lock.
    pub(crate) fn with<T>(&self, scope: &Scope, work: impl FnOnce(&mut IndexSlot) -> T) -> T {
        let slot = self.slot(scope);
        let mut guard = lock(&*slot);
        work(&mut guard)
    }

    fn slot(&self, scope: &Scope) -> SharedSlot {
        let mut slots = lock(&self.slots);
        let slot = match slots.iter().position(|(open, _)| open == scope) {
            Some(at) => slots.remove(at).1,
            None => {
                let (database, folder) = (self.database.clone(), self.folder.clone());
                Arc::new(Mutex::new(IndexSlot {
                    database,
                    folder,
                    scope: scope.clone(),
                    open: None,
                }))
            }
        };
        slots.push((scope.clone(), slot.clone()));
        while slots.len() > self.limit
            && let Some(idle) = slots.iter().position(|(_, slot)| Arc::strong_count(slot) == 1)
        {
            slots.remove(idle);
        }
        slot
    }

    /// Deletes the files, finished or not, of every epoch that has passed.
    pub(crate) fn sweep(&self, connection: &dyn Connection) -> Result<(), Error> {
        if !self.folder.is_dir() {
            return Ok(());
        }
        let mut rows = connection.query("SELECT epoch FROM namespaces", &[])?;
        let current: HashSet<String> = rows.iter_mut().map(Row::take).collect::<Result<_, _>>()?;
        for entry in std::fs::read_dir(&self.folder)? {
            let entry = entry?;
            let name = entry.file_name();
            if let Some((epoch, _)) = name.to_string_lossy().split_once(".faiss")
                && !current.contains(epoch)
                && let Err(error) = std::fs::remove_file(entry.path())
                && error.kind() != ErrorKind::NotFound
            {
                return Err(error.into());
            }
        }
        Ok(())
    }
}

/// Holds one namespace's index, which is loaded on first use.
pub(crate) struct IndexSlot {
    database: Arc<SqliteFile>,
    folder: PathBuf,
    scope: Scope,
    open: Option<LoadedIndex>,
}

struct LoadedIndex {
    epoch: String,
    vectors: VectorIndex,
    /// How many of the vectors the index's file holds.
    saved: usize,
    /// The graph that will replace a scan which has grown too long.
    build: Option<GraphBuild>,
    /// Whether that build has been started. One that fails is not tried again.
    build_started: bool,
}

impl LoadedIndex {
    fn new(ns: &NamespaceRow, vectors: VectorIndex) -> Self {
        let saved = vectors.ids.len();
        Self { epoch: ns.epoch.clone(), vectors, saved, build: None, build_started: false }
    }

    fn take_graph(&mut self, build: GraphBuild) {
        match build.wait() {
            Ok(graph) => (self.vectors, self.saved) = (graph, 0),
            Err(error) => tracing::warn!(%error, "cannot build a memory index"),
        }
    }
}

/// Adds the next live episodes to an index; false if there are none.
fn read_batch(
    connection: &dyn Connection,
    ns: i64,
    vectors: &mut VectorIndex,
) -> Result<bool, Error> {
    let rows = episodes::vectors(connection, ns, vectors.last_id(), BATCH)?;
    if !rows.is_empty() {
        vectors.add(&rows)?;
    }
    Ok(!rows.is_empty())
}

impl IndexSlot {
    /// The index, with every live episode in it. `connection` must have no insert uncommitted.
    pub(crate) fn current(
        &mut self,
        connection: &dyn Connection,
        ns: &NamespaceRow,
    ) -> Result<&mut VectorIndex, Error> {
        // Taken out, so that a failure leaves no half-changed index behind.
        let known = self.open.take().filter(|open| open.epoch == ns.epoch);
        let known = known.or_else(|| self.load(connection, ns));
        let mut open = match known.filter(|open| !is_mostly_stale(&open.vectors, ns)) {
            Some(open) => open,
            None => LoadedIndex::new(ns, VectorIndex::flat(ns.width)?),
        };
        if let Some(build) = open.build.take_if(|build| build.is_finished()) {
            open.take_graph(build);
        }
        while read_batch(connection, ns.id, &mut open.vectors)? {}
        let count = open.vectors.ids.len();
        if !open.vectors.is_graph && ns.live > vectors::MAX_SCANNED {
            if !std::mem::replace(&mut open.build_started, true) {
                open.build = Some(GraphBuild::start(self.database.clone(), ns)?);
            }
        } else if count - open.saved > MAX_UNSAVED.min(count / 8) {
            // The index can be rebuilt from the database, so a failed save costs only time.
            if let Err(error) = self.save(connection, ns, &open.vectors) {
                tracing::warn!(namespace = ns.scope.namespace(), %error, "cannot save a memory index");
            }
            open.saved = count;
        }
        Ok(&mut self.open.insert(open).vectors)
    }

    /// Brings the index up to date now, so that the next search need not.
    pub(crate) fn refresh(&mut self, connection: &dyn Connection) -> Result<(), Error> {
        match namespaces::find(connection, &self.scope)? {
            Some(ns) => self.current(connection, &ns).map(|_| ()),
            None => Ok(()),
        }
    }

    /// Refreshes the index and waits for any graph build, so that a process about to exit saves it.
    pub(crate) fn complete(&mut self, connection: &dyn Connection) -> Result<(), Error> {
        self.refresh(connection)?;
        if let Some(open) = &mut self.open
            && let Some(build) = open.build.take()
        {
            open.take_graph(build);
        }
        self.refresh(connection)
    }

    /// Drops the index from RAM.
    pub(crate) fn clear(&mut self) {
        self.open = None;
    }

    fn path(&self, ns: &NamespaceRow) -> PathBuf {
        self.folder.join(format!("{}.faiss", ns.epoch))
    }

    fn load(&self, connection: &dyn Connection, ns: &NamespaceRow) -> Option<LoadedIndex> {
        let path = self.path(ns);
        if !path.exists() {
            return None;
        }
        match file::load(&path).and_then(|vectors| check_history(connection, ns, vectors)) {
            Ok(vectors) => Some(LoadedIndex::new(ns, vectors)),
            Err(error) => {
                tracing::warn!(namespace = ns.scope.namespace(), %error, "rebuilding a memory index");
                None
            }
        }
    }

    fn save(
        &self,
        connection: &dyn Connection,
        ns: &NamespaceRow,
        vectors: &VectorIndex,
    ) -> Result<(), Error> {
        let path = self.path(ns);
        file::save(vectors, &path)?;
        // Another process may have forgotten episodes, and swept the folder, meanwhile.
        if namespaces::find(connection, &self.scope)?.is_none_or(|now| now.epoch != ns.epoch) {
            std::fs::remove_file(path)?;
        }
        Ok(())
    }
}

/// Whether most of an index is superseded or folded.
fn is_mostly_stale(vectors: &VectorIndex, ns: &NamespaceRow) -> bool {
    vectors.ids.len() > 2 * ns.live + 64
}

/// Rejects an index file that has the right epoch but other contents, as after a backup is
/// restored. Its last id is then unused, or names another episode.
fn check_history(
    connection: &dyn Connection,
    ns: &NamespaceRow,
    vectors: VectorIndex,
) -> Result<VectorIndex, Error> {
    let stored = episodes::vector(connection, ns.id, vectors.last_id())?;
    let last = vectors.ids.len().saturating_sub(1);
    if stored.is_some_and(|vector| vectors.holds(last, &vector)) {
        return Ok(vectors);
    }
    Err(Error::Index("its file does not match the database".into()))
}
