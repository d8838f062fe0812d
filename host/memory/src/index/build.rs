//! Building a graph in the background. It takes half a minute for 100,000 episodes, during which the
//! namespace is scanned instead.

use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use super::{Vectors, read_batch};
use crate::Error;
use crate::database::{Database, Shelf};

/// A graph on its way. Dropping it stops the work.
pub(super) struct Build {
    thread: JoinHandle<Result<Vectors, Error>>,
    _wanted: Arc<()>,
}

impl Build {
    pub(super) fn start(database: Arc<Database>, shelf: &Shelf) -> Result<Self, Error> {
        tracing::info!(namespace = %shelf.name, episodes = shelf.live, "building a memory index");
        let (wanted, id, width) = (Arc::new(()), shelf.id, shelf.width);
        let watched = Arc::downgrade(&wanted);
        let work = move || build(&database, id, width, &watched);
        Ok(Self {
            thread: thread::Builder::new().name("index".into()).spawn(work)?,
            _wanted: wanted,
        })
    }

    pub(super) fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    pub(super) fn wait(self) -> Result<Vectors, Error> {
        self.thread.join().unwrap_or_else(|_| Err(Error::Index("its thread panicked".into())))
    }
}

fn build(
    database: &Database,
    shelf: i64,
    width: usize,
    wanted: &Weak<()>,
) -> Result<Vectors, Error> {
    // On Linux this lowers one thread's priority, which FAISS's own threads then inherit.
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, 19);
    }
    let mut graph = Vectors::graph(width)?;
    while wanted.strong_count() > 0 && read_batch(&*database.connect()?, shelf, &mut graph)? {}
    Ok(graph)
}
