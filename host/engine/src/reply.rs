//! The generated part of a sequence: how each token is drawn, shown to guests, and kept or undone.

use std::collections::VecDeque;
use std::sync::Arc;

use ws_core::policy::{Fault, Tick};
use ws_core::{Draw, Token};

use crate::handle::Client;
use crate::offsets::Offsets;
use crate::turn::Ending;
use crate::{Error, Event, Finish, Request, Scored, TraceStep};

/// The log target that gets a line for every step of every sequence.
const STEP_LOG: &str = "ws_engine::step";

pub(crate) struct Reply {
    pub request: Request,
    /// The most tokens that may be generated.
    limit: usize,
    /// Generated tokens that the client has not been sent.
    held: VecDeque<Scored>,
    offsets: Offsets,
    /// The random stream. It never goes back.
    random: u64,
    was_forced: bool,
}

/// What came of a tick.
pub(crate) struct Verdict {
    /// Tokens undone, the ticked one first.
    pub rewound: usize,
    pub finish: Option<Finish>,
}

fn blame(name: &str, fault: Fault) -> Error {
    Error::Guest { name: name.into(), cause: fault.0 }
}

/// SplitMix64, written out so that a seed gives the same text in every release.
fn next_random(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (*state ^ (*state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

impl Reply {
    pub fn new(request: Request, limit: usize) -> Self {
        request.turn.state().started = true;
        Self {
            limit,
            held: VecDeque::new(),
            offsets: Offsets::default(),
            random: request.turn.seed(),
            was_forced: false,
            request,
        }
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn shorten(&mut self, limit: usize) {
        self.limit = self.limit.min(limit);
    }

    pub fn wants_tokens(&self) -> bool {
        self.limit > 0
    }

    /// How the controller has ended the turn, if it has.
    pub fn ending(&self) -> Option<Finish> {
        self.request.turn.state().ending.take().map(|ending| match ending {
            Ending::Halt(reason) => Finish::Halted(reason),
            Ending::Ask(question) => Finish::Asked(question),
        })
    }

    fn blame_controller(&self, cause: String) -> Error {
        blame(
            self.request.controller.as_ref().map_or("controller", |guest| guest.name()),
            Fault(cause),
        )
    }

    /// Joins the request's settings, the controller's and the grammar's mask into the next draw.
    pub fn next_draw(&mut self) -> Result<Draw, Error> {
        let grammar = match &mut self.request.constraint {
            Some(constraint) => constraint.mask().map_err(Error::Constraint)?,
            None => None,
        };
        let mut state = self.request.turn.state();
        if let Some(bias) = state.new_bias.take() {
            self.offsets.set_controller_bias(bias);
        }
        let forced = state.forced.pop_front();
        self.was_forced = forced.is_some();
        if let Some(token) = forced {
            let word = |mask: &[u32]| mask.get(token as usize / 32).copied().unwrap_or(0);
            if grammar.is_some_and(|mask| word(&mask) >> (token % 32) & 1 == 0) {
                return Err(self.blame_controller(format!(
                    "force: the request's schema forbids token {token}"
                )));
            }
            return Ok(Draw { forced, ..Draw::default() });
        }
        let mask = match grammar {
            None => state.mask.clone(),
            Some(mut mask) => {
                mask.resize((self.request.turn.vocab_size() as usize).div_ceil(32), 0);
                if mask.iter().all(|&word| word == 0) {
                    return Err(Error::Constraint("the grammar allows no token".into()));
                }
                if let Some(allowed) = &state.mask {
                    mask.iter_mut()
                        .zip(allowed.iter())
                        .for_each(|(word, allowed)| *word &= allowed);
                    if mask.iter().all(|&word| word == 0) {
                        return Err(self.blame_controller(
                            "allow: the mask forbids every token that the request's schema allows"
                                .into(),
                        ));
                    }
                }
                Some(Arc::from(mask))
            }
        };
        let sampling = &self.request.sampling;
        let temperature = state.temperature.unwrap_or(sampling.temperature);
        Ok(Draw {
            forced: None,
            // Dividing by less would overflow, and is greedy in all but name.
            temperature: if temperature < 1e-5 { 0.0 } else { temperature },
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            noise: next_random(&mut self.random),
            offsets: self.offsets.sum(sampling),
            mask,
        })
    }

    /// Takes a drawn token, lets the guests handle it, and applies what they decided. `output` is
    /// its index among the backend's outputs.
    pub fn tick(&mut self, drawn: Scored, output: usize) -> Result<Verdict, Error> {
        let token = drawn.token;
        let step = {
            let mut state = self.request.turn.state();
            let step = state.tokens.len() as u32;
            state.tokens.push(token);
            state.current = Some((step, output));
            step
        };
        let tick = Tick { step, token, logprob: drawn.logprob, entropy: drawn.entropy };
        self.held.push_back(drawn);
        let stopped = self.read(token)?;
        let outcome = self.run_guests(tick);
        let kept = {
            let mut state = self.request.turn.state();
            state.current = None;
            state.tokens.len()
        };
        outcome?;

        let rewound = step as usize + 1 - kept;
        if rewound > 0 {
            self.undo(rewound, kept)?;
        }
        let natural = match rewound {
            0 if stopped => Some(Finish::Stop),
            0 if kept == self.limit => Some(Finish::Length),
            _ => None,
        };
        Ok(Verdict { rewound, finish: self.ending().or(natural) })
    }

    /// Shows a token to the penalties, the grammar and the transcript; true if it ends the turn.
    fn read(&mut self, token: Token) -> Result<bool, Error> {
        let request = &mut self.request;
        self.offsets.count(&request.sampling, token, 1);
        let ends_turn = request.stop_tokens.contains(&token);
        if let Some(constraint) = request.constraint.as_mut().filter(|_| !ends_turn) {
            constraint.push(token).map_err(Error::Constraint)?;
        }
        let matched = request.transcript.as_mut().is_some_and(|transcript| transcript.push(token));
        Ok(ends_turn || matched)
    }

    fn run_guests(&mut self, tick: Tick) -> Result<(), Error> {
        let request = &mut self.request;
        let gate = request
            .gate
            .as_mut()
            .map(|gate| gate.open(tick).map_err(|fault| blame(gate.name(), fault)));
        let gate = gate.transpose()?;
        let mut state = request.turn.state();
        let latent = &mut state.latent;
        latent.carried.strength = gate.unwrap_or(latent.carried.strength);
        if request.turn.is_traced() || tracing::enabled!(target: STEP_LOG, tracing::Level::DEBUG) {
            let step = TraceStep {
                tick,
                forced: self.was_forced,
                rewound: false,
                gate,
                write_norms: latent.reading.write_norms.clone(),
                kv_norms: latent.reading.kv_norms.clone(),
                slot_drift: latent.drift(request.turn.workspace()),
                recalled_entries: latent.entries.0,
                synthesised_entries: latent.entries.1,
                memory_hits: latent.memory_hits,
            };
            // Without the token, so that the log holds none of the text.
            tracing::debug!(
                target: STEP_LOG, seed = request.turn.seed(), step = tick.step, entropy = tick.entropy, ?gate,
                write_norms = ?step.write_norms, kv_norms = ?step.kv_norms, recalled_entries = step.recalled_entries,
                synthesised_entries = step.synthesised_entries, memory_hits = step.memory_hits, "step"
            );
            state.trace.steps.extend(request.turn.is_traced().then_some(step));
        }
        drop(state);
        match &mut request.controller {
            Some(controller) => {
                controller.step(tick).map_err(|fault| blame(controller.name(), fault))
            }
            None => Ok(()),
        }
    }

    fn undo(&mut self, count: usize, kept: usize) -> Result<(), Error> {
        let request = &mut self.request;
        for undone in self.held.drain(self.held.len() - count..) {
            self.offsets.count(&request.sampling, undone.token, -1);
        }
        let mut state = request.turn.state();
        let standing = state.trace.steps.iter_mut().rev().filter(|step| !step.rewound);
        standing.take(count).for_each(|step| step.rewound = true);
        if let Some(transcript) = &mut request.transcript {
            transcript.truncate(kept);
        }
        match &mut request.constraint {
            Some(constraint) => constraint.truncate(kept).map_err(Error::Constraint),
            None => Ok(()),
        }
    }

    /// Sends the tokens that the controller does not withhold, or all of them.
    pub fn release(&mut self, client: &Client, all: bool) {
        let mut state = self.request.turn.state();
        let count = self.held.len().saturating_sub(if all { 0 } else { state.withheld });
        state.released += count;
        let history = &mut state.latent.history;
        history.drain(..count.min(history.len()));
        self.held.drain(..count).for_each(|token| client.send(Event::Token(token)));
    }

    /// Makes the controller's last call, and returns [`Outcome::malformed`](crate::Outcome).
    pub fn finish(&mut self, finish: &Finish) -> Result<bool, Error> {
        let request = &mut self.request;
        let mut reply =
            request.transcript.as_mut().map(|transcript| transcript.reply()).unwrap_or_default();
        let has_calls = !reply.calls.is_empty();
        let malformed = request.constraint.as_mut().is_some_and(|constraint| match finish {
            Finish::Halted(_) => !constraint.is_satisfied(false, has_calls),
            Finish::Asked(question) => !constraint.is_satisfied(!question.is_empty(), has_calls),
            Finish::Stop | Finish::Length => false,
        });
        let Some(controller) = &mut request.controller else { return Ok(malformed) };
        reply.role = "assistant".into();
        let reason = match finish {
            _ if malformed => "length",
            Finish::Length => "length",
            Finish::Stop if has_calls => "tool_calls",
            Finish::Stop | Finish::Halted(_) | Finish::Asked(_) => "stop",
        };
        controller.finish(reason, &reply).map_err(|fault| blame(controller.name(), fault))?;
        Ok(malformed)
    }
}
