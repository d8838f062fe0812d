//! What the sessions of a process share: the store, the models and some threads.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use ws_core::lock;
use ws_memory::{CrossEncoder, Embedder, InMemoryStore, Rerank, Retriever, Settings, Store};

use super::Error;
use super::workers::WorkerPool;
use crate::config::ApiKey;

/// A handle on the process's memory. Nothing is opened, loaded or started until it is needed.
#[derive(Clone)]
pub struct Memories(Arc<Shared>);

struct Shared {
    path: PathBuf,
    settings: Settings,
    embedder: Arc<Embedder>,
    reranker: Option<Arc<CrossEncoder>>,
    retriever: Retriever,
    store: Mutex<Option<Arc<Store>>>,
    /// By owner.
    workers: Mutex<HashMap<String, WorkerPool>>,
    /// Maps a key's own owner name to its tenant's.
    tenants: Mutex<HashMap<String, String>>,
    /// The same, for the keys whose memory has still to move.
    moves: Mutex<Vec<(String, String)>>,
}

impl Memories {
    /// Memory whose database is at `memory.url`, or else the file `path`.
    pub fn new(path: PathBuf, settings: Settings) -> Self {
        let embedder = Arc::new(Embedder::new(&settings.embedder));
        let reranker = (settings.reranker != Settings::NO_RERANKER)
            .then(|| Arc::new(CrossEncoder::new(&settings.reranker)));
        let reranks = reranker.clone().map(|reranker| reranker as Arc<dyn Rerank>);
        let retriever = Retriever::new(settings.clone(), embedder.clone(), reranks);
        let (store, workers, tenants, moves) = Default::default();
        Self(Arc::new(Shared {
            path,
            settings,
            embedder,
            reranker,
            retriever,
            store,
            workers,
            tenants,
            moves,
        }))
    }

    /// The model that `memory.embedder` names.
    pub fn embedder(&self) -> &Embedder {
        &self.0.embedder
    }

    /// The model that `memory.reranker` names, if it names one.
    pub fn reranker(&self) -> Option<&CrossEncoder> {
        self.0.reranker.as_deref()
    }

    /// Whether the store is one that other machines can use too.
    pub fn is_shared(&self) -> bool {
        self.0.settings.url.is_some()
    }

    /// Fails if the store is shared and cannot be reached. It blocks.
    pub fn check_available(&self) -> Result<(), Error> {
        if self.is_shared() {
            self.store()?.ping()?;
        }
        Ok(())
    }

    /// The store, opened or created by the first call that succeeds, with every key's memory at its
    /// tenant. It blocks.
    pub fn store(&self) -> Result<Arc<Store>, Error> {
        let Shared { path, settings, embedder, store, moves, .. } = &*self.0;
        let store = match &mut *lock(store) {
            Some(store) => store.clone(),
            unopened => unopened
                .insert(Store::open(path, settings.clone(), embedder.clone())?.into())
                .clone(),
        };
        // Nobody waits behind a lock for a database that is down. Moving twice does no harm.
        let due = lock(moves).clone();
        for pair @ (key, tenant) in &due {
            match store.transfer(key, tenant) {
                Ok(0) => {}
                Ok(namespaces) => {
                    tracing::info!(tenant, namespaces, "a key's memory has passed to its tenant")
                }
                Err(error) if error.is_unavailable() => return Err(error.into()),
                Err(error) => {
                    tracing::error!(tenant, %error, "a key's memory could not pass to its tenant")
                }
            }
            lock(moves).retain(|other| other != pair);
        }
        Ok(store)
    }

    /// Moves what each key stored before it had a tenant to that tenant, now or as soon as the store
    /// can be reached. It blocks.
    pub fn migrate_to_tenants(&self, keys: &[ApiKey]) {
        let of_tenants = keys.iter().filter(|key| key.tenant().is_some());
        let moves: Vec<_> = of_tenants.map(|key| (key.digest(), key.owner())).collect();
        lock(&self.0.tenants).extend(moves.iter().cloned());
        if moves.is_empty() || !(self.is_shared() || self.0.path.exists()) {
            return;
        }
        lock(&self.0.moves).extend(moves);
        if let Err(error) = self.store() {
            tracing::error!(%error, "the keys' memory cannot pass to their tenants yet");
        }
    }

    /// Moves what a request has just stored to its tenant, if its key was given a tenant while it
    /// ran.
    pub(super) fn migrate_owner(&self, owner: &str) -> Result<(), Error> {
        let Some(tenant) = lock(&self.0.tenants).get(owner).cloned() else { return Ok(()) };
        Ok(self.store()?.transfer(owner, &tenant).map(drop)?)
    }

    pub(super) fn retriever(&self) -> &Retriever {
        &self.0.retriever
    }

    pub(super) fn transient(&self) -> InMemoryStore {
        InMemoryStore::new(self.0.embedder.clone())
    }

    pub(super) fn workers(&self, owner: &str) -> WorkerPool {
        lock(&self.0.workers).entry(owner.into()).or_default().clone()
    }
}
