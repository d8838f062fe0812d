//! The engine as other threads see it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use ws_core::{Backend, BackendInfo, Token, lock};

use crate::channel::{EngineCommand, EventSender};
use crate::device::Device;
use crate::scheduler::Scheduler;
use crate::sequence_kv::ContextLimits;
use crate::stats::SharedStats;
use crate::{
    ControlHandle, ControlOptions, EngineOptions, Error, Generation, Overflow, Request, Stats,
};

/// Queue slots, held while their requests are built. Dropping it gives them back.
pub struct Reservation {
    shared: Arc<SharedStats>,
    slots: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shared.live.fetch_sub(self.slots, Ordering::Relaxed);
    }
}

/// A thread that owns a backend and runs continuous batches on it. Dropping it fails the requests
/// that remain, and waits for the thread.
pub struct Engine {
    device: Device,
    options: EngineOptions,
    shared: Arc<SharedStats>,
    commands: mpsc::Sender<EngineCommand>,
    thread: Option<JoinHandle<()>>,
}

impl Engine {
    /// Starts the thread.
    pub fn start(backend: Box<dyn Backend>, options: EngineOptions) -> std::io::Result<Self> {
        let device = Device::new(backend);
        let shared = Arc::new(SharedStats::default());
        let (commands, inbox) = mpsc::channel();
        let scheduler = Scheduler::new(device.clone(), options, shared.clone(), commands.clone());
        // Trivial guests run on this stack.
        let thread = std::thread::Builder::new().name("engine".into()).stack_size(16 << 20);
        let thread = thread.spawn(move || scheduler.run(&inbox))?;
        Ok(Self { device, options, shared, commands, thread: Some(thread) })
    }

    /// The model and the device.
    pub fn info(&self) -> &BackendInfo {
        self.device.info()
    }

    /// The most tokens in a prompt and its reply: what both the model and the KV pool can hold.
    pub fn context_length(&self) -> usize {
        ContextLimits::context(self.info(), &self.options)
    }

    /// The most tokens that a sequence keeps under [`Overflow::Slide`], if its first `pinned` are
    /// never evicted and `recalled` are recalled text.
    pub fn window(&self, pinned: usize, recalled: usize) -> usize {
        let limits = ContextLimits::new(self.info(), &self.options, Some(Overflow::Slide), pinned);
        limits.widened(recalled).limit()
    }

    /// Why the engine takes no more requests, if it has stopped.
    pub fn failure(&self) -> Option<String> {
        match self.shared.failure.get() {
            Some(cause) => Some(format!("{}: {cause}", Error::Stopped)),
            None => self.thread.as_ref()?.is_finished().then(|| Error::Stopped.to_string()),
        }
    }

    /// The current load.
    pub fn stats(&self) -> Stats {
        let stats = *lock(&self.shared.stats);
        let live = self.shared.live.load(Ordering::Relaxed);
        Stats { queued: live.saturating_sub(stats.running), ..stats }
    }

    /// How often each required guest has rewound, forced, halted, asked or failed.
    pub fn interventions(&self) -> BTreeMap<(String, &'static str), u64> {
        lock(&self.shared.interventions).clone()
    }

    /// Makes the state that a request's guests start on, before the request is submitted.
    pub fn control(&self, options: ControlOptions) -> ControlHandle {
        ControlHandle::new(self.device.clone(), options, self.shared.clone())
    }

    /// Queues one request.
    pub fn submit(&self, request: Request) -> Result<Generation, Error> {
        self.submit_all(vec![request])?.pop().ok_or(Error::Stopped)
    }

    /// Takes queue slots, so that no work is done for a request that cannot get in.
    pub fn reserve(&self, slots: usize) -> Result<Reservation, Error> {
        let room = self.info().options.max_sequences + self.options.max_queue;
        let admit = |live: usize| Some(live + slots).filter(|&live| live <= room);
        self.shared
            .live
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit)
            .map_err(|_| Error::Overloaded(self.stats().queued))?;
        Ok(Reservation { shared: self.shared.clone(), slots })
    }

    /// Queues all of the requests, in order, or none of them.
    pub fn submit_all(&self, requests: Vec<Request>) -> Result<Vec<Generation>, Error> {
        self.submit_reserved(self.reserve(requests.len())?, requests)
    }

    /// Queues all of the requests or none, given a reserved queue slot for each.
    pub fn submit_reserved(
        &self,
        mut reservation: Reservation,
        requests: Vec<Request>,
    ) -> Result<Vec<Generation>, Error> {
        assert_eq!(reservation.slots, requests.len(), "each request needs one place");
        requests.iter().try_for_each(|request| self.check(request))?;
        // The scheduler frees the slots when the requests end.
        reservation.slots = 0;
        let (requests, generations) = requests
            .into_iter()
            .map(|request| {
                let (client, generation) = EventSender::new();
                ((request, client), generation)
            })
            .unzip();
        self.commands.send(EngineCommand::Submit(requests)).map_err(|_| Error::Stopped)?;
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
        request.prediction.iter().try_for_each(|&token| known("prediction", token))?;
        let bias = &request.sampling.logit_bias;
        bias.iter().try_for_each(|&(token, _)| known("logit_bias", token))?;
        request.control.check_taps(request.prompt.len(), request.max_tokens)?;
        let (prompt, context) = (request.prompt.len(), self.context_length());
        let needed = prompt + usize::from(request.max_tokens != Some(0));
        let limits =
            ContextLimits::new(self.info(), &self.options, request.overflow, request.pinned);
        if !limits.can_shift() && needed > context {
            return Err(Error::ContextLength { prompt, context });
        }
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.commands.send(EngineCommand::Stop);
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the engine thread panicked");
        }
    }
}
