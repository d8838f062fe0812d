//! The threads that answer one owner's recalls. Owners share none, so that one's slow searches
//! never hold up another's.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;

use ws_core::lock;

/// Few threads are needed, since embedding is itself parallel. Several keep one long recall from
/// holding up the rest.
const THREADS: usize = 4;

/// A queue of jobs. Its threads last only while it has work.
#[derive(Clone, Default)]
pub(super) struct WorkerPool(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

impl WorkerPool {
    /// Fails if no thread can be had for the job, which must not panic.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        let mut queue = lock(&self.0);
        if queue.threads < THREADS {
            let workers = self.clone();
            thread::Builder::new().name("recall".into()).spawn(move || workers.work())?;
            queue.threads += 1;
        }
        queue.jobs.push_back(Box::new(job));
        Ok(())
    }

    fn work(&self) {
        loop {
            let mut queue = lock(&self.0);
            let Some(job) = queue.jobs.pop_front() else {
                queue.threads -= 1;
                return;
            };
            drop(queue);
            job();
        }
    }
}
