//! Builds an HNSW graph in the background. That takes half a minute for 100,000 episodes, during
//! which searches scan the namespace instead.

use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use super::{VectorIndex, read_batch};
use crate::Error;
use crate::database::NamespaceRow;
use crate::sqlite::file::SqliteFile;

/// A build in progress. Dropping it stops the work.
pub(super) struct GraphBuild {
    thread: JoinHandle<Result<VectorIndex, Error>>,
    _wanted: Arc<()>,
}

impl GraphBuild {
    pub(super) fn start(database: Arc<SqliteFile>, ns: &NamespaceRow) -> Result<Self, Error> {
        tracing::info!(
            namespace = ns.scope.namespace(),
            episodes = ns.live,
            "building a memory index"
        );
        let (wanted, id, width) = (Arc::new(()), ns.id, ns.width);
        let watched = Arc::downgrade(&wanted);
        let work = move || build(&database, id, width, &watched);
        let thread = thread::Builder::new().name("index".into()).spawn(work)?;
        Ok(Self { thread, _wanted: wanted })
    }

    pub(super) fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    pub(super) fn wait(self) -> Result<VectorIndex, Error> {
        self.thread.join().unwrap_or_else(|_| Err(Error::Index("its thread panicked".into())))
    }
}

fn build(
    database: &SqliteFile,
    ns: i64,
    width: usize,
    wanted: &Weak<()>,
) -> Result<VectorIndex, Error> {
    // On Linux this lowers one thread's priority, which FAISS's own threads then inherit.
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, 19);
    }
    let mut graph = VectorIndex::graph(width)?;
    while wanted.strong_count() > 0 && read_batch(&*database.connect()?, ns, &mut graph)? {}
    Ok(graph)
}
