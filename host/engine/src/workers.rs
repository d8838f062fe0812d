//! The threads that guests run on, so that a slow guest holds up only its own request.
//!
//! After a step, each request goes to a worker with its new tokens. The engine waits a moment for
//! those that were quick last time, so that they stay in one batch. The others miss steps until they
//! are back, and run at a low priority, since on a CPU they compete with the model.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use ws_core::lock;

use crate::channel::EngineCommand;
use crate::group::SequenceGroup;

/// Guests that take longer than this, and than their share of a step, are slow.
const QUICK: Duration = Duration::from_micros(250);
/// Quick guests get a thread for about this much work. Waking one for less gains nothing.
const THREAD_WORK: Duration = Duration::from_micros(100);
/// The least that the engine waits for quick guests.
const PATIENCE: Duration = Duration::from_millis(2);
/// The niceness of slow guests' threads, which leaves each a tenth of another thread's share.
const SLOW_NICENESS: libc::c_int = 10;

/// Whether the engine waits for a request's guests, if they may take this part of a step's time.
pub(crate) fn is_quick(group: &SequenceGroup, share: Duration) -> bool {
    group.guest_time <= share.max(QUICK)
}

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    Quick,
    Slow,
}

/// The requests of one pace, and the threads that serve them.
#[derive(Default)]
struct Lane {
    /// Each with the round in which it was sent.
    jobs: VecDeque<(SequenceGroup, u64)>,
    idle: usize,
    /// Idle threads that have been told to wake.
    called: usize,
}

#[derive(Default)]
struct State {
    lanes: [Lane; 2],
    done: Vec<SequenceGroup>,
    /// Counts the times that the engine has stopped waiting.
    round: u64,
    /// This round's quick requests that are not done.
    awaited: usize,
    is_closed: bool,
}

struct Shared {
    state: Mutex<State>,
    work: [Condvar; 2],
    all_done: Condvar,
    engine: Sender<EngineCommand>,
}

pub(crate) struct Workers {
    shared: Arc<Shared>,
    cores: usize,
    /// Requests that were sent and not yet collected.
    pub away: usize,
}

impl Workers {
    pub fn new(engine: Sender<EngineCommand>) -> Self {
        let (state, work, all_done) = Default::default();
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self { shared: Arc::new(Shared { state, work, all_done, engine }), cores, away: 0 }
    }

    /// Runs these requests' guests, and returns when the quick ones are done or overdue. `share` is
    /// the part of a step's time that they may take.
    pub fn run(&mut self, groups: Vec<SequenceGroup>, share: Duration) {
        if groups.is_empty() {
            return;
        }
        self.away += groups.len();
        let shared = &self.shared;
        let (quick, slow): (Vec<_>, Vec<_>) =
            groups.into_iter().partition(|group| is_quick(group, share));
        let expected: Duration = quick.iter().map(|group| group.guest_time).sum();
        let threads = (1 + expected.div_duration_f32(THREAD_WORK) as usize).min(self.cores);
        let counts = [(Pace::Quick, threads.min(quick.len())), (Pace::Slow, slow.len())];

        let mut state = lock(&shared.state);
        let round = state.round;
        state.awaited = quick.len();
        for (lane, groups) in state.lanes.iter_mut().zip([quick, slow]) {
            lane.jobs.extend(groups.into_iter().map(|group| (group, round)));
        }
        drop(state);
        counts.into_iter().for_each(|(pace, count)| shared.call(pace, count));

        let is_waiting = |state: &mut State| state.awaited > 0;
        let waited = shared.all_done.wait_timeout_while(
            lock(&shared.state),
            share.max(PATIENCE),
            is_waiting,
        );
        let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
        state.round += 1;
        // These are queued behind a guest that has just turned slow.
        let stranded = state.lanes[Pace::Quick as usize].jobs.len();
        drop(state);
        shared.call(Pace::Quick, stranded);
    }

    /// Takes back the requests that are done.
    pub fn collect(&mut self) -> Vec<SequenceGroup> {
        if self.away == 0 {
            return Vec::new();
        }
        let done = std::mem::take(&mut lock(&self.shared.state).done);
        self.away -= done.len();
        done
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        lock(&self.shared.state).is_closed = true;
        self.shared.work.iter().for_each(Condvar::notify_all);
    }
}

impl Shared {
    /// Sets `count` more threads to work on a lane, and starts new ones if too few are idle.
    fn call(self: &Arc<Self>, pace: Pace, count: usize) {
        if count == 0 {
            return;
        }
        let mut state = lock(&self.state);
        let lane = &mut state.lanes[pace as usize];
        let woken = lane.idle.min(count);
        (lane.idle, lane.called) = (lane.idle - woken, lane.called + woken);
        drop(state);
        (0..woken).for_each(|_| self.work[pace as usize].notify_one());
        for _ in woken..count {
            let shared = self.clone();
            // Guests run on this stack.
            let thread = std::thread::Builder::new().name("guests".into()).stack_size(16 << 20);
            if let Err(error) = thread.spawn(move || shared.serve(pace)) {
                tracing::warn!(%error, "no thread for guests, so they hold up the batch");
                while self.run_next(pace) {}
            }
        }
    }

    fn serve(&self, pace: Pace) {
        if pace == Pace::Slow && cfg!(target_os = "linux") {
            // SAFETY: it takes no pointer. On Linux it changes the calling thread alone.
            unsafe { libc::nice(SLOW_NICENESS) };
        }
        loop {
            while self.run_next(pace) {}
            let mut state = lock(&self.state);
            state.lanes[pace as usize].idle += 1;
            let is_idle =
                |state: &mut State| state.lanes[pace as usize].called == 0 && !state.is_closed;
            let woken = self.work[pace as usize].wait_while(state, is_idle);
            let mut state = woken.unwrap_or_else(PoisonError::into_inner);
            if state.is_closed {
                return;
            }
            state.lanes[pace as usize].called -= 1;
        }
    }

    /// False if the lane is empty.
    fn run_next(&self, pace: Pace) -> bool {
        let next = lock(&self.state).lanes[pace as usize].jobs.pop_front();
        let Some((mut group, round)) = next else { return false };
        group.run_guests();
        let mut state = lock(&self.state);
        state.done.push(group);
        if pace == Pace::Quick && round == state.round {
            state.awaited -= 1;
            if state.awaited == 0 {
                drop(state);
                self.all_done.notify_one();
            }
        } else {
            // The engine may have stopped.
            let _ = self.engine.send(EngineCommand::Wake);
        }
        true
    }
}
