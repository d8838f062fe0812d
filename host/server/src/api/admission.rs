//! Limits on the memory and CPU time that requests use before they reach the engine.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use ws_chat::Schemas;

use super::error::ApiError;
use crate::schema_trial;

/// A body up to this size neither waits nor counts, so large ones cannot shut ordinary requests
/// out.
const SMALL_BODY_BYTES: usize = 256 << 10;
/// The larger bodies of all requests together may take this many times `server.max_body_bytes`.
const LARGE_BODIES: usize = 32;
/// What compiled grammars and prompts' scores may take, over all requests. Neither follows the size
/// of a body.
const WORKING_BYTES: usize = 1 << 30;
/// A request's first bytes of those do not count.
const SMALL_WORKING_BYTES: usize = 2 << 20;
/// Schemas whose trial took less are compiled without waiting for a permit.
const QUICK_TRIAL: Duration = Duration::from_millis(100);
const MAX_TRIALS: usize = 4096;

/// Shared by all requests.
pub struct Admission {
    body_bytes: Arc<AtomicUsize>,
    working_bytes: Arc<AtomicUsize>,
    /// Permits to parse and tokenise a large body, which takes many times its size.
    large_bodies: Arc<Semaphore>,
    /// Permits to compile schemas that are new or slow.
    compilers: Arc<Semaphore>,
    /// Permits to embed or rerank a request's texts.
    encoders: Arc<Semaphore>,
    /// By the schemas' digest: what their trial took, or why they failed it.
    trials: Mutex<HashMap<[u8; 32], Result<Cost, String>>>,
}

#[derive(Clone, Copy)]
struct Cost {
    time: Duration,
    bytes: usize,
}

/// One request's share of a bound on memory. Dropping it gives that back. The default share counts
/// against no shared bound.
#[derive(Default)]
pub struct BudgetShare {
    all: Arc<AtomicUsize>,
    own: usize,
}

impl BudgetShare {
    /// Counts a body that has reached `length` bytes, where one may have `limit`.
    pub fn grow(&mut self, length: usize, limit: usize) -> Result<(), ApiError> {
        self.add(length.saturating_sub(SMALL_BODY_BYTES + self.own), LARGE_BODIES * limit)
    }

    /// Counts the bytes of a grammar or of a prompt's scores.
    pub fn charge(&mut self, bytes: usize) -> Result<(), ApiError> {
        self.add(bytes.saturating_sub(SMALL_WORKING_BYTES), WORKING_BYTES)
    }

    fn add(&mut self, more: usize, budget: usize) -> Result<(), ApiError> {
        self.own += more;
        if more > 0 && self.all.fetch_add(more, Ordering::Relaxed) + more > budget {
            return Err(ApiError::overloaded("too many large requests are in progress"));
        }
        Ok(())
    }
}

impl Drop for BudgetShare {
    fn drop(&mut self) {
        self.all.fetch_sub(self.own, Ordering::Relaxed);
    }
}

/// Tells blocking work that its request was cancelled.
pub struct Cancellation(oneshot::Sender<()>);

impl Cancellation {
    /// Dropping the second value cancels the request.
    pub fn new() -> (Self, oneshot::Receiver<()>) {
        let (sender, receiver) = oneshot::channel();
        (Self(sender), receiver)
    }

    /// Whether the client has left or the request has timed out.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_closed()
    }

    /// Fails, with an error that nobody will read, if the request was cancelled.
    pub fn check(&self) -> Result<(), ApiError> {
        if self.is_cancelled() { Err(abandoned()) } else { Ok(()) }
    }
}

fn abandoned() -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "cancelled", "nobody waits for this request")
}

impl Admission {
    /// Gives each kind of heavy work half of the cores.
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let permits = || Arc::new(Semaphore::new((cores / 2).clamp(2, 8)));
        Self {
            body_bytes: Arc::default(),
            working_bytes: Arc::default(),
            large_bodies: permits(),
            compilers: permits(),
            encoders: permits(),
            trials: Mutex::default(),
        }
    }

    /// The share of a body that has not begun.
    pub fn body_share(&self) -> BudgetShare {
        BudgetShare { all: self.body_bytes.clone(), own: 0 }
    }

    /// The share of a request that has no grammar or scores yet.
    pub fn working_share(&self) -> BudgetShare {
        BudgetShare { all: self.working_bytes.clone(), own: 0 }
    }

    /// Waits for a permit if a body of this length needs one.
    pub async fn parse_permit(&self, length: usize) -> Option<OwnedSemaphorePermit> {
        if length <= SMALL_BODY_BYTES {
            return None;
        }
        self.large_bodies.clone().acquire_owned().await.ok()
    }

    /// Waits for a turn at the embedder or the reranker.
    pub async fn encoder_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.encoders.clone().acquire_owned().await.ok()
    }

    /// Makes sure that this process survives compiling the schemas, and takes a permit to do so if
    /// they need one. `param` is the field to blame. It blocks.
    pub fn compile_permit(
        &self,
        schemas: &Schemas,
        param: String,
        cancel: &mut Cancellation,
        share: &mut BudgetShare,
    ) -> Result<Option<OwnedSemaphorePermit>, ApiError> {
        let json = serde_json::to_vec(schemas).map_err(ApiError::internal)?;
        let digest: [u8; 32] = Sha256::digest(&json).into();
        let trials = || ws_core::lock(&self.trials);
        let refuse =
            |cause| ApiError::invalid(param, format!("the schema cannot be enforced: {cause}"));
        match trials().get(&digest) {
            Some(Ok(cost)) if cost.time < QUICK_TRIAL => {
                return share.charge(cost.bytes).map(|()| None);
            }
            Some(Err(cause)) => return Err(refuse(cause.clone())),
            _ => {}
        }
        let permit = Handle::current().block_on(async {
            tokio::select! {
                biased;
                () = cancel.0.closed() => Err(abandoned()),
                permit = self.compilers.clone().acquire_owned() => Ok(permit.ok()),
            }
        })?;
        let known = trials().get(&digest).cloned();
        let trial = match known {
            Some(trial) => trial,
            None => {
                let started = Instant::now();
                let failed = |error| {
                    ApiError::internal(format!("the process that tries schemas failed: {error}"))
                };
                let trial = schema_trial::attempt(&json)
                    .map_err(failed)?
                    .map(|bytes| Cost { time: started.elapsed(), bytes });
                let mut trials = trials();
                if trials.len() == MAX_TRIALS {
                    trials.clear();
                }
                trials.entry(digest).or_insert(trial).clone()
            }
        };
        share.charge(trial.map_err(refuse)?.bytes)?;
        cancel.check().map(|()| permit)
    }
}
