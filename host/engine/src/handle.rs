//! The engine as other threads see it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use serde::Serialize;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use ws_model::{Backend, BackendInfo, Token};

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
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            context_length: None,
            max_queue: 1024,
            max_mixed_tokens: 512,
            max_backlog: 8192,
            prefix_cache: true,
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
    /// KV pages held by running sequences, in both pools.
    pub pages_used: usize,
    /// KV pages in both pools.
    pub pages_total: usize,
    /// The share of the fuller pool that is held.
    pub kv_pressure: f32,
    /// Times that a sequence gave up its pages, to be recomputed later.
    pub preemptions: u64,
    /// Steps run.
    pub steps: u64,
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

/// Requests that arrive together.
pub(crate) type Arrival = Vec<(Request, Client)>;

/// What the scheduler publishes.
#[derive(Default)]
pub(crate) struct Board {
    pub stats: Mutex<Stats>,
    /// Sequences submitted and not yet ended.
    pub live: AtomicUsize,
}

/// A thread that owns a backend and runs continuous batches on it. Dropping it fails the requests
/// that remain, and waits for the thread.
pub struct Engine {
    device: Device,
    options: EngineOptions,
    board: Arc<Board>,
    running: Option<(mpsc::Sender<Arrival>, JoinHandle<()>)>,
}

impl Engine {
    /// Starts the thread.
    pub fn start(backend: Box<dyn Backend>, options: EngineOptions) -> std::io::Result<Self> {
        let device = Device::new(backend);
        let board = Arc::new(Board::default());
        let (arrivals, inbox) = mpsc::channel();
        let scheduler = Scheduler::new(device.clone(), options, board.clone());
        // Guests run on this stack.
        let thread = std::thread::Builder::new().name("engine".into()).stack_size(16 << 20);
        let thread = thread.spawn(move || scheduler.run(&inbox))?;
        Ok(Self { device, options, board, running: Some((arrivals, thread)) })
    }

    /// The model and the device.
    pub fn info(&self) -> &BackendInfo {
        self.device.info()
    }

    /// The most tokens in a prompt and its reply.
    pub fn context_length(&self) -> usize {
        self.options.context_length.unwrap_or(self.info().spec.context_length)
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

    /// Queues all of the requests, in order, or none of them.
    pub fn submit_all(&self, requests: Vec<Request>) -> Result<Vec<Generation>, Error> {
        requests.iter().try_for_each(|request| self.check(request))?;
        let (arrivals, _) = self.running.as_ref().ok_or(Error::Stopped)?;
        let room = self.info().options.max_sequences + self.options.max_queue;
        let admit = |live: usize| Some(live + requests.len()).filter(|&live| live <= room);
        self.board
            .live
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit)
            .map_err(|_| Error::Overloaded(self.stats().queued))?;
        let (arrival, generations) = requests
            .into_iter()
            .map(|request| {
                let (sender, events) = unbounded_channel();
                let backlog = Arc::new(AtomicUsize::new(0));
                let client = Client { events: sender, backlog: backlog.clone() };
                ((request, client), Generation { events, backlog })
            })
            .unzip();
        arrivals.send(arrival).map_err(|_| Error::Stopped)?;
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
        if prompt + usize::from(request.max_tokens != Some(0)) > context {
            return Err(Error::ContextLength { prompt, context });
        }
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some((arrivals, thread)) = self.running.take() {
            drop(arrivals);
            if thread.join().is_err() {
                tracing::error!("the engine thread panicked");
            }
        }
    }
}
