//! The state of the fake host's one sequence, and its step.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};

use super::activations::Readout;
use super::model::END;
use super::{Failure, FakeHost, Run};
use crate::{Message, Tick, Token};

thread_local! {
    static TURN: RefCell<Option<Turn>> = const { RefCell::new(None) };
}

/// Which kind of guest is running. Each has the imports of those before it, and more.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum World {
    MemoryPolicy,
    Gate,
    Controller,
    Searcher,
}

#[derive(Clone)]
pub struct Turn {
    pub host: FakeHost,
    pub world: World,
    pub run: Run,
    pub started: bool,
    /// During a tick, the logprob of every token.
    pub logprobs: Option<Vec<f32>>,
    /// How many tokens the client has been sent.
    pub released: usize,
    pub withheld: usize,
    pub bias: Vec<(Token, f32)>,
    pub mask: Option<Vec<u32>>,
    pub forced: VecDeque<Token>,
    /// Calls of `offer` and of `recall` since the last step.
    pub offered: usize,
    pub cued: usize,
    /// The index of the reply that it follows first. A branch that was resampled has its own.
    pub favourite: usize,
    pub readouts: Vec<Readout>,
    pub reviews_calls: bool,
    /// Whether the call that the last token finished was refused.
    pub has_refused: bool,
}

pub fn with_turn<R>(call: impl FnOnce(&mut Turn) -> R) -> R {
    TURN.with_borrow_mut(|turn| {
        call(turn.as_mut().expect("outside WebAssembly, the host exists only in a `FakeHost` run"))
    })
}

/// Unwinds out of the guest, as a trap would.
pub fn fault(message: String) -> ! {
    panic::resume_unwind(Box::new(Failure::Fault(message)))
}

impl Turn {
    /// Runs `body` with a new turn as this thread's host.
    pub fn enter<R>(
        host: &FakeHost,
        world: World,
        body: impl FnOnce() -> Result<R, String>,
    ) -> Result<R, Failure> {
        let outer = TURN.replace(Some(Self {
            host: host.clone(),
            world,
            run: Run::default(),
            started: false,
            logprobs: None,
            released: 0,
            withheld: 0,
            bias: Vec::new(),
            mask: None,
            forced: VecDeque::new(),
            offered: 0,
            cued: 0,
            favourite: 0,
            readouts: Vec::new(),
            reviews_calls: false,
            has_refused: false,
        }));
        let outcome = panic::catch_unwind(AssertUnwindSafe(body));
        TURN.set(outer);
        match outcome {
            Ok(result) => result.map_err(Failure::Refused),
            Err(payload) => match payload.downcast::<Failure>() {
                Ok(failure) => Err(*failure),
                Err(payload) => panic::resume_unwind(payload),
            },
        }
    }

    /// Closes the last tick, and takes the next step unless the turn is over.
    pub fn advance(&mut self) -> Option<Tick> {
        let now = self.draw()?;
        self.run.tokens.push(now.token);
        Some(now)
    }

    /// The same, but the token does not join the reply.
    pub fn draw(&mut self) -> Option<Tick> {
        self.started = true;
        self.logprobs = None;
        (self.offered, self.cued) = (0, 0);
        let step = self.run.tokens.len();
        self.released = self.released.max(step.saturating_sub(self.withheld));
        let ended = self.run.halted.is_some() || self.run.asked.is_some();
        let stopped = ended || self.run.tokens.last() == Some(&END);
        if stopped || step >= self.host.max_tokens {
            self.close(if stopped { "stop" } else { "length" });
            return None;
        }

        let logprobs = self.host.model.logprobs(&self.run.tokens, 0);
        let wanted = self.host.model.logprobs(&self.run.tokens, self.favourite);
        let token = self.forced.pop_front().unwrap_or_else(|| self.allowed(&wanted)[0].0);
        let entropy = match self.host.entropies.get(step).or(self.host.entropies.last()) {
            Some(&entropy) => entropy,
            None => logprobs.iter().map(|logprob| -logprob * logprob.exp()).sum(),
        };
        let now = Tick { step: step as u32, token, logprob: logprobs[token as usize], entropy };
        self.logprobs = Some(logprobs);
        Some(now)
    }

    /// The tokens that the mask allows, each with its bias, best first. There is at least one.
    pub fn allowed(&self, logprobs: &[f32]) -> Vec<(Token, f32)> {
        let mut biases: Vec<(Token, f32)> =
            (0..logprobs.len()).map(|at| (at as Token, 0.0)).collect();
        for &(token, offset) in &self.bias {
            biases[token as usize].1 += offset;
        }
        if let Some(mask) = &self.mask {
            biases.retain(|&(token, _)| (mask[token as usize / 32] >> (token % 32)) & 1 == 1);
        }
        let score = |&(token, bias): &(Token, f32)| logprobs[token as usize] + bias;
        biases.sort_by(|a, b| score(b).total_cmp(&score(a)));
        biases
    }

    fn close(&mut self, reason: &str) {
        let tokens = self.run.tokens.as_slice();
        let bytes = self.host.model.spell(tokens.strip_suffix(&[END]).unwrap_or(tokens));
        self.run.text = String::from_utf8_lossy(&bytes).into_owned();
        let mut calls = super::reply::read(self).calls;
        calls.truncate(calls.len().saturating_sub(usize::from(self.has_refused)));
        let has_calls = !calls.is_empty() && (self.has_refused || tokens.last() == Some(&END));
        self.run.calls = calls.into_iter().map(|call| (call.name, call.arguments)).collect();
        self.run.finish_reason = if has_calls { "tool_calls" } else { reason }.into();
        let (text, calls) = (self.run.text.clone(), self.run.calls.clone());
        self.host.messages.push(Message { role: "assistant".into(), text, reasoning: None, calls });
    }
}
