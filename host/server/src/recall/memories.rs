//! What the sessions of a process share: the store, the embedder and some threads.

use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use ws_memory::{Cue, Embed, Embedder, Settings, Store, Transient};

use super::{Error, lock};

/// Embedding is itself parallel; more than one, so that a long recall does not hold up the rest.
const WORKERS: usize = 4;

pub(super) type Job = Box<dyn FnOnce() + Send>;

/// A handle on the process's memory. Nothing is opened, loaded or started until it is needed.
#[derive(Clone)]
pub struct Memories(Arc<Shared>);

struct Shared {
    path: PathBuf,
    settings: Settings,
    embedder: Arc<dyn Embed>,
    store: Mutex<Option<Arc<Store>>>,
    workers: Mutex<Option<Sender<Job>>>,
}

impl Memories {
    /// Memory whose database is the file `path`.
    pub fn new(path: PathBuf, settings: Settings) -> Self {
        let embedder: Arc<dyn Embed> = Arc::new(Embedder::new(&settings.embedder));
        let (store, workers) = (Mutex::default(), Mutex::default());
        Self(Arc::new(Shared { path, settings, embedder, store, workers }))
    }

    /// The store, opened or created by the first call that succeeds. It blocks.
    pub fn store(&self) -> Result<Arc<Store>, Error> {
        let Shared { path, settings, embedder, store, .. } = &*self.0;
        let mut store = lock(store);
        if let Some(store) = &*store {
            return Ok(store.clone());
        }
        let opened = Store::open(path, settings.clone(), embedder.clone())?;
        Ok(store.insert(Arc::new(opened)).clone())
    }

    pub(super) fn cue(&self, text: &str) -> Result<Cue, Error> {
        Ok(Cue::new(&*self.0.embedder, text)?)
    }

    pub(super) fn transient(&self) -> Transient {
        Transient::new(&self.0.settings, self.0.embedder.clone())
    }

    /// The queue of the worker threads, which end when its last sender is dropped.
    pub(super) fn workers(&self) -> Result<Sender<Job>, Error> {
        let mut workers = lock(&self.0.workers);
        if let Some(workers) = &*workers {
            return Ok(workers.clone());
        }
        let (sender, receiver) = mpsc::channel::<Job>();
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..WORKERS {
            let receiver = receiver.clone();
            let work = move || {
                let next = || lock(&receiver).recv();
                while let Ok(job) = next() {
                    job();
                }
            };
            thread::Builder::new().name("recall".into()).spawn(work).map_err(|error| {
                Error::Host(format!("cannot start a thread to recall: {error}"))
            })?;
        }
        Ok(workers.insert(sender).clone())
    }
}
