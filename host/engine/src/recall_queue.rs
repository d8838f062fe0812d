//! Text on its way into one sequence's virtual KV, and the searches that the sequence waits for.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};

use ws_core::Token;
use ws_core::policy::{Memory, RecallFailure, Recalled};

use crate::channel::EngineCommand;
use crate::{ControlHandle, Error};

type Answer = Result<Recalled, RecallFailure>;

/// Wakes the engine when a search is answered or abandoned. Fields drop in order, so the engine
/// never wakes to a channel that is about to close.
struct ReplyTo {
    answer: Sender<Answer>,
    _wake: WakeOnDrop,
}

struct WakeOnDrop(Sender<EngineCommand>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        let _ = self.0.send(EngineCommand::Wake);
    }
}

impl ReplyTo {
    fn send(self, answer: Answer) {
        // The sequence may have ended meanwhile.
        let _ = self.answer.send(answer);
    }
}

pub(crate) struct QueuedText {
    pub tokens: Vec<Token>,
    pub ttl_steps: u32,
}

pub(crate) struct RecallQueue {
    memory: Option<Box<dyn Memory>>,
    engine: Sender<EngineCommand>,
    awaited: Option<Receiver<Answer>>,
    /// Ready to be encoded, in order.
    pub texts: VecDeque<QueuedText>,
}

impl RecallQueue {
    pub fn new(memory: Option<Box<dyn Memory>>, engine: Sender<EngineCommand>) -> Self {
        Self { memory, engine, awaited: None, texts: VecDeque::new() }
    }

    /// For a branch of a sequence that has just drawn a token, and so has nothing queued.
    pub fn fork(&self) -> Self {
        Self::new(self.memory.as_ref().map(|memory| memory.fork()), self.engine.clone())
    }

    pub fn is_awaiting_recall(&self) -> bool {
        self.awaited.is_some()
    }

    pub fn has_memory(&self) -> bool {
        self.memory.is_some()
    }

    pub fn queued_tokens(&self) -> usize {
        self.texts.iter().map(|text| text.tokens.len()).sum()
    }

    pub fn report_evicted(&mut self, control: &ControlHandle, tokens: Vec<Token>) {
        control.state().workspace.evicted += tokens.len();
        if let Some(memory) = self.memory.as_mut().filter(|_| !tokens.is_empty()) {
            memory.evicted(tokens);
        }
    }

    /// Takes an answer if one has come, and starts the next search. Once none is left, takes the
    /// newest `room` tokens' worth of the turn's texts.
    pub fn poll(&mut self, control: &ControlHandle, room: usize) -> Result<(), Error> {
        if let Some(awaited) = &self.awaited {
            let picks = match awaited.try_recv() {
                Ok(answer) => answer.map_err(|failure| match failure {
                    RecallFailure::Unavailable(cause) => Error::MemoryUnavailable(cause),
                    RecallFailure::Other(cause) => Error::Memory(cause),
                })?,
                Err(TryRecvError::Empty) => return Ok(()),
                Err(TryRecvError::Disconnected) => {
                    return Err(Error::Memory("the search was abandoned".into()));
                }
            };
            self.awaited = None;
            control.state().workspace.memory_hits = picks.features.len();
            control.broadcast(picks).map_err(|fault| Error::Memory(fault.0))?;
        }

        let state = &mut *control.state();
        let (workspace, unread) = (&mut state.workspace, &mut state.warnings.unread_tokens);
        if let (Some(memory), Some(cue)) = (&mut self.memory, workspace.cues.pop_front()) {
            let (answer, awaited) = channel();
            let reply = ReplyTo { answer, _wake: WakeOnDrop(self.engine.clone()) };
            memory.recall(cue, Box::new(move |answer| reply.send(answer)));
            self.awaited = Some(awaited);
            return Ok(());
        }
        workspace.cues.clear();
        while let Some((Recalled { mut tokens, features }, ttl_steps)) = workspace.texts.pop_front()
        {
            if let Some(weights) = control.workspace() {
                features
                    .iter()
                    .for_each(|each| workspace.offer_folded(each, weights.shape.probe_dim));
            }
            *unread += tokens.len().saturating_sub(room);
            tokens.truncate(room);
            self.texts.extend(
                (!tokens.is_empty() && ttl_steps > 0).then_some(QueuedText { tokens, ttl_steps }),
            );
            while self.queued_tokens() > room {
                *unread += self.texts.pop_front().map_or(0, |oldest| oldest.tokens.len());
            }
        }
        Ok(())
    }
}
