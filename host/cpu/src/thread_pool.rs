//! Threads that share out short tasks.
//!
//! Decoding a token takes hundreds of products of a few microseconds each, which is less than it
//! costs to wake a thread. So the caller works too, and the others spin between products and sleep
//! only once the steps have stopped coming.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::{hint, io, mem};

/// Polls before a waiting thread starts to offer its core to others.
const SPINS: u32 = 1_000;
/// Polls before an idle worker sleeps.
const IDLE_POLLS: u32 = 3_000;

type Job<'a> = &'a (dyn Fn() + Sync + 'a);

#[derive(Default)]
struct Shared {
    /// Workers hold the read lock for as long as they are inside the job.
    job: RwLock<Option<Job<'static>>>,
    jobs_posted: AtomicUsize,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

/// The calling thread and its workers.
pub(crate) struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl ThreadPool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool = Self { shared: Arc::default(), workers: Vec::new() };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("ws-cpu-{index}"));
            pool.workers.push(builder.spawn(move || shared.serve())?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs `work` on every task, and returns when all are done. `work` must not use this pool.
    pub fn for_each<I>(&self, tasks: I, work: impl Fn(I::Item) + Sync)
    where
        I: ExactSizeIterator + Send,
    {
        if tasks.len() < 2 || self.workers.is_empty() {
            tasks.for_each(work);
            return;
        }
        let queue = Mutex::new(tasks);
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.share(&|| {
            while let Some(task) = next() {
                work(task);
            }
        });
    }

    /// Runs `job` here, and on each worker that turns up before it is finished.
    fn share(&self, job: Job<'_>) {
        // SAFETY: Only the lifetime changes. Workers use the reference only under the read lock,
        // and `Withdraw` takes it away under the write lock before this call returns or unwinds.
        let posted = unsafe { mem::transmute::<Job<'_>, Job<'static>>(job) };
        let withdraw = Withdraw(&self.shared);
        self.shared.post(Some(posted));
        self.shared.jobs_posted.fetch_add(1, Ordering::Release);
        for worker in &self.workers {
            worker.thread().unpark();
        }
        job();
        drop(withdraw);
        assert!(!self.shared.panicked.swap(false, Ordering::Relaxed), "a CPU worker panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker catches its job's panics, so there is no failure to pass on.
            let _ = worker.join();
        }
    }
}

struct Withdraw<'a>(&'a Shared);

impl Drop for Withdraw<'_> {
    fn drop(&mut self) {
        self.0.post(None);
    }
}

impl Shared {
    /// Replaces the job, once no worker is inside it.
    fn post(&self, job: Option<Job<'static>>) {
        let mut polls = 0;
        loop {
            if let Ok(mut slot) = self.job.try_write() {
                *slot = job;
                return;
            }
            pause(&mut polls);
        }
    }

    fn serve(&self) {
        let (mut seen, mut polls) = (0, 0);
        while !self.stopping.load(Ordering::Acquire) {
            let posted = self.jobs_posted.load(Ordering::Acquire);
            if posted != seen {
                (seen, polls) = (posted, 0);
                let slot = self.job.read().unwrap_or_else(PoisonError::into_inner);
                if slot.is_some_and(|job| panic::catch_unwind(AssertUnwindSafe(job)).is_err()) {
                    self.panicked.store(true, Ordering::Relaxed);
                }
            } else if polls < IDLE_POLLS {
                pause(&mut polls);
            } else {
                thread::park();
            }
        }
    }
}

fn pause(polls: &mut u32) {
    *polls = polls.saturating_add(1);
    if *polls < SPINS { hint::spin_loop() } else { thread::yield_now() }
}

/// Cuts `[tokens, width]` into strips of `columns` columns, so that each can go to its own task.
/// A strip holds one slice for each token.
pub(crate) fn strips(values: &mut [f32], width: usize, columns: usize) -> Vec<Vec<&mut [f32]>> {
    let tokens = values.len() / width;
    let mut strips: Vec<Vec<&mut [f32]>> =
        (0..width.div_ceil(columns)).map(|_| Vec::with_capacity(tokens)).collect();
    for token in values.chunks_exact_mut(width) {
        for (strip, part) in strips.iter_mut().zip(token.chunks_mut(columns)) {
            strip.push(part);
        }
    }
    strips
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_while_other_pools_work() {
        thread::scope(|scope| {
            for threads in 1..=3 {
                scope.spawn(move || {
                    let pool = ThreadPool::new(threads).unwrap();
                    let mut counts = [0u32; 37];
                    for _ in 0..200 {
                        pool.for_each(counts.iter_mut(), |count| *count += 1);
                    }
                    assert_eq!(counts, [200; 37]);
                });
            }
        });
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_caller() {
        let pool = ThreadPool::new(2).unwrap();
        let run = || pool.for_each(0..8u32, |task| assert_ne!(task, 5));
        assert!(panic::catch_unwind(AssertUnwindSafe(run)).is_err());
    }
}
