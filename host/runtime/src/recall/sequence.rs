//! The engine's [`Memory`] for one sequence. On the engine thread it only queues work.

use std::collections::VecDeque;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use ws_core::policy::{Memory, RecallFailure, RecallReply, Recalled};
use ws_core::{Token, lock};

use super::Error;
use super::search::Searcher;
use super::workers::WorkerPool;

/// A cue, with the tokens that were evicted since the one before.
struct Query {
    evicted: Vec<Token>,
    cue: String,
    reply: RecallReply,
}

/// What a sequence shares with the workers.
struct SearchQueue {
    /// Never held during a search, so the engine thread does not wait for one.
    queries: Mutex<VecDeque<Query>>,
    /// Branches share one until they search.
    searcher: Mutex<Arc<Searcher>>,
}

pub struct SequenceMemory {
    /// False while there is no namespace and nothing was evicted, when no worker is needed.
    has_source: bool,
    evicted: Vec<Token>,
    queue: Arc<SearchQueue>,
    workers: WorkerPool,
}

impl SequenceMemory {
    pub fn new(searcher: Arc<Searcher>, has_source: bool, workers: WorkerPool) -> Self {
        let queue = SearchQueue { queries: Mutex::default(), searcher: Mutex::new(searcher) };
        Self { has_source, evicted: Vec::new(), queue: Arc::new(queue), workers }
    }
}

impl Memory for SequenceMemory {
    fn recall(&mut self, cue: String, reply: RecallReply) {
        if !self.has_source {
            return reply(Ok(Recalled::default()));
        }
        let query = Query { evicted: mem::take(&mut self.evicted), cue, reply };
        lock(&self.queue.queries).push_back(query);
        // If the sequence has gone by the time that a worker is free, there is nothing to do.
        let queue = Arc::downgrade(&self.queue);
        let job = move || {
            if let Some(queue) = queue.upgrade() {
                queue.answer_next();
            }
        };
        if self.workers.run(job).is_err() {
            // The engine counts a dropped reply as a failure.
            lock(&self.queue.queries).clear();
        }
    }

    fn evicted(&mut self, tokens: Vec<Token>) {
        self.has_source = true;
        self.evicted.extend(tokens);
    }

    fn fork(&self) -> Box<dyn Memory> {
        let searcher = lock(&self.queue.searcher).clone();
        let fork = Self::new(searcher, self.has_source, self.workers.clone());
        Box::new(Self { evicted: self.evicted.clone(), ..fork })
    }
}

impl SearchQueue {
    fn answer_next(&self) {
        // Lock the searcher first, so that queries are answered in order whichever worker runs
        // this.
        let mut searcher = lock(&self.searcher);
        let next = lock(&self.queries).pop_front();
        let Some(Query { evicted, cue, reply }) = next else { return };
        let search = || Arc::make_mut(&mut searcher).recall(&evicted, &cue);
        reply(match catch_unwind(AssertUnwindSafe(search)) {
            Ok(answer) => answer.map_err(|error| match error {
                Error::Store(error) if error.is_unavailable() => {
                    RecallFailure::Unavailable(error.to_string())
                }
                error => RecallFailure::Other(error.to_string()),
            }),
            Err(_) => Err(RecallFailure::Other(
                "the search failed unexpectedly; the server's log has the cause".into(),
            )),
        });
    }
}
