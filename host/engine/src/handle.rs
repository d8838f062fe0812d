//! The engine as other threads see it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::JoinHandle;

use serde::Serialize;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use ws_core::{Backend, BackendError, BackendInfo, Token};

use crate::context::Bounds;
use crate::device::{Device, lock};
use crate::scheduler::Scheduler;
use crate::{Error, Event, Request, Turn, TurnOptions};

/// The scheduler's limits. The backend's options give the sizes of a step.
#[derive(Clone, Copy, Debug)]
pub struct EngineOptions {
    /// The most tokens in a prompt and its reply; none means the model's trained length.
    pub context_length: Option<usize>,
    /// The most requests that may wait for a place in the batch.
    pub max_queue: usize,
    /// The most prompt tokens in a step that other sequences decode in. It bounds the pause that a
    /// long prompt causes in their streams.
    pub max_mixed_tokens: usize,
    /// The most events that a client may leave unread before its request fails.
    pub max_backlog: usize,
    /// Whether requests reuse each other's KV.
    pub prefix_cache: bool,
    /// What happens when a sequence outgrows the context, unless its request says otherwise.
    pub overflow: Overflow,
    /// When sliding, the most real tokens to keep; none keeps as many as the context and the pool hold.
    pub window: Option<usize>,
    /// When sliding, the first tokens that are never evicted: at most a quarter of the window,
    /// rounded up to whole pages.
    pub keep_first: usize,
    /// Host memory for the pages of preempted sequences and of expired texts; 0 spills nothing.
    pub spill_bytes: u64,
}

/// What happens when a sequence outgrows the context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    /// The tokens after the first ones are evicted, and it carries on.
    Slide,
    /// A prompt is refused, and a reply ends.
    #[default]
    Error,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            context_length: None,
            max_queue: 1024,
            max_mixed_tokens: 512,
            max_backlog: 8192,
            prefix_cache: true,
            overflow: Overflow::Error,
            window: None,
            keep_first: 256,
            spill_bytes: 0,
        }
    }
}

/// The engine's load after its last step, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Stats {
    /// Sequences in the batch.
    pub running: usize,
    /// Sequences waiting for a place.
    pub queued: usize,
    /// KV pages held by running sequences, in all pools.
    pub pages_used: usize,
    /// Their size.
    pub cache_bytes: u64,
    /// KV pages in all pools.
    pub pages_total: usize,
    /// The share of the fullest pool that is held.
    pub kv_pressure: f32,
    /// Times that a sequence gave up its pages, to resume later.
    pub preemptions: u64,
    /// Those of them in which the pages went to host memory instead of being recomputed.
    pub spills: u64,
    /// Bytes of pages in host memory now.
    pub spilled_bytes: u64,
    /// Times that a sequence gave up virtual KV in order not to fail.
    pub squeezes: u64,
    /// Real tokens that ended sequences had evicted.
    pub evicted_tokens: u64,
    /// Times that the device clamped a sequence's values to F16's range in a step.
    pub clamps: u64,
    /// Steps run.
    pub steps: u64,
    /// Time that the backend took over them.
    pub device_seconds: f64,
    /// Prompt tokens of admitted requests.
    pub prompt_tokens: u64,
    /// Those of them that came from the prefix cache.
    pub cached_tokens: u64,
    /// Tokens drawn, the rewound ones included.
    pub generated_tokens: u64,
}

/// The events of one request. Dropping it cancels the request, wherever it is.
pub struct Generation {
    events: UnboundedReceiver<Event>,
    backlog: Arc<AtomicUsize>,
}

impl Generation {
    fn taken(&self, event: Option<Event>) -> Event {
        let Some(event) = event else { return Event::Failed(Error::Stopped) };
        self.backlog.fetch_sub(1, Ordering::Relaxed);
        event
    }

    /// Waits for the next event. It is cancel-safe.
    pub async fn next(&mut self) -> Event {
        let event = self.events.recv().await;
        self.taken(event)
    }

    /// The same, for threads outside an async runtime.
    pub fn blocking_next(&mut self) -> Event {
        let event = self.events.blocking_recv();
        self.taken(event)
    }
}

/// The engine's end of a [`Generation`].
pub(crate) struct Client {
    events: UnboundedSender<Event>,
    backlog: Arc<AtomicUsize>,
}

impl Client {
    pub fn send(&self, event: Event) {
        self.backlog.fetch_add(1, Ordering::Relaxed);
        // A client that has left is noticed by `is_gone` before the next step.
        let _ = self.events.send(event);
    }

    pub fn is_gone(&self) -> bool {
        self.events.is_closed()
    }

    pub fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Relaxed)
    }
}

/// What the engine's thread is sent.
pub(crate) enum Mail {
    /// Requests that arrive together.
    Arrival(Vec<(Request, Client)>),
    /// A search has ended.
    Wake,
    Stop,
}

/// What the scheduler publishes.
#[derive(Default)]
pub(crate) struct Board {
    pub stats: Mutex<Stats>,
    /// Sequences that have a place reserved, or were submitted and have not ended.
    pub live: AtomicUsize,
    /// What stopped the engine.
    pub failure: OnceLock<BackendError>,
}

/// Places in the queue, held while their requests are made. Dropping it gives them back.
pub struct Reservation {
    board: Arc<Board>,
    places: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.board.live.fetch_sub(self.places, Ordering::Relaxed);
    }
}

/// A thread that owns a backend and runs continuous batches on it. Dropping it fails the requests
/// that remain, and waits for the thread.
pub struct Engine {
    device: Device,
    options: EngineOptions,
    board: Arc<Board>,
    mail: mpsc::Sender<Mail>,
    thread: Option<JoinHandle<()>>,
}

impl Engine {
    /// Starts the thread.
    pub fn start(backend: Box<dyn Backend>, options: EngineOptions) -> std::io::Result<Self> {
        let device = Device::new(backend);
        let board = Arc::new(Board::default());
        let (mail, inbox) = mpsc::channel();
        let scheduler = Scheduler::new(device.clone(), options, board.clone(), mail.clone());
        // Guests run on this stack.
        let thread = std::thread::Builder::new().name("engine".into()).stack_size(16 << 20);
        let thread = thread.spawn(move || scheduler.run(&inbox))?;
        Ok(Self { device, options, board, mail, thread: Some(thread) })
    }

    /// The model and the device.
    pub fn info(&self) -> &BackendInfo {
        self.device.info()
    }

    /// The most tokens in a prompt and its reply: what both the model and the KV pool can hold.
    pub fn context_length(&self) -> usize {
        Bounds::context(self.info(), &self.options)
    }

    /// The most tokens that a sliding sequence keeps, if its first `pinned` are never evicted.
    pub fn window(&self, pinned: usize) -> usize {
        Bounds::new(self.info(), &self.options, Overflow::Slide, pinned).limit()
    }

    /// Why the engine takes no more requests, if it has stopped.
    pub fn failure(&self) -> Option<String> {
        match self.board.failure.get() {
            Some(cause) => Some(format!("{}: {cause}", Error::Stopped)),
            None => self.thread.as_ref()?.is_finished().then(|| Error::Stopped.to_string()),
        }
    }

    /// The current load.
    pub fn stats(&self) -> Stats {
        let stats = *lock(&self.board.stats);
        Stats {
            queued: self.board.live.load(Ordering::Relaxed).saturating_sub(stats.running),
            ..stats
        }
    }

    /// Makes the state that a request's guests start on, before the request is submitted.
    pub fn turn(&self, options: TurnOptions) -> Turn {
        Turn::new(self.device.clone(), options)
    }

    /// Queues one request.
    pub fn submit(&self, request: Request) -> Result<Generation, Error> {
        self.submit_all(vec![request])?.pop().ok_or(Error::Stopped)
    }

    /// Takes places in the queue, so that no work is done for a request that cannot get in.
    pub fn reserve(&self, places: usize) -> Result<Reservation, Error> {
        let room = self.info().options.max_sequences + self.options.max_queue;
        let admit = |live: usize| Some(live + places).filter(|&live| live <= room);
        self.board
            .live
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit)
            .map_err(|_| Error::Overloaded(self.stats().queued))?;
        Ok(Reservation { board: self.board.clone(), places })
    }

    /// Queues all of the requests, in order, or none of them.
    pub fn submit_all(&self, requests: Vec<Request>) -> Result<Vec<Generation>, Error> {
        self.submit_reserved(self.reserve(requests.len())?, requests)
    }

    /// The same, with a place reserved for each.
    pub fn submit_reserved(
        &self,
        mut reservation: Reservation,
        requests: Vec<Request>,
    ) -> Result<Vec<Generation>, Error> {
        assert_eq!(reservation.places, requests.len(), "each request needs one place");
        requests.iter().try_for_each(|request| self.check(request))?;
        // The scheduler gives the places back.
        reservation.places = 0;
        let (arrival, generations) = requests
            .into_iter()
            .map(|request| {
                let (sender, events) = unbounded_channel();
                let backlog = Arc::new(AtomicUsize::new(0));
                let client = Client { events: sender, backlog: backlog.clone() };
                ((request, client), Generation { events, backlog })
            })
            .unzip();
        self.mail.send(Mail::Arrival(arrival)).map_err(|_| Error::Stopped)?;
        Ok(generations)
    }

    fn check(&self, request: &Request) -> Result<(), Error> {
        let vocab = self.info().spec.vocab_size;
        let known = |field, token: Token| match (token as usize) < vocab {
            true => Ok(()),
            false => Err(Error::Invalid {
                field,
                message: format!("{field}: expected token ids below {vocab}, found {token}"),
            }),
        };
        if request.prompt.is_empty() {
            return Err(Error::Invalid { field: "prompt", message: "the prompt is empty".into() });
        }
        request.prompt.iter().try_for_each(|&token| known("prompt", token))?;
        request
            .sampling
            .logit_bias
            .iter()
            .try_for_each(|&(token, _)| known("logit_bias", token))?;
        let (prompt, context) = (request.prompt.len(), self.context_length());
        let needed = prompt + usize::from(request.max_tokens != Some(0));
        let overflow = request.overflow.unwrap_or(self.options.overflow);
        if !Bounds::new(self.info(), &self.options, overflow, request.pinned).slides()
            && needed > context
        {
            return Err(Error::ContextLength { prompt, context });
        }
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.mail.send(Mail::Stop);
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the engine thread panicked");
        }
    }
}
