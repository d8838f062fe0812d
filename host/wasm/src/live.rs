//! Imports answered by a running sequence.

use std::sync::Arc;

use ws_core::Token;
use ws_core::policy::{Fault, Recalled};
use ws_engine::Turn;
use ws_tokenizer::Tokenizer;

use crate::assets::Assets;
use crate::call::{Call, Imports, Value};
use crate::exact::{Float, Hex};

pub(crate) struct Live {
    pub turn: Turn,
    pub tokenizer: Arc<Tokenizer>,
    pub assets: Arc<Assets>,
}

impl Live {
    /// Markup stays text, so no guest can forge a turn.
    fn encode(&self, import: &str, text: &str) -> Result<Vec<Token>, Fault> {
        self.tokenizer.encode(text).map_err(|error| Fault(format!("{import}: {error}")))
    }

    fn spell(&self, tokens: &[Token], room: usize) -> Result<Hex, Fault> {
        let vocab = self.turn.vocab_size();
        let mut bytes = Vec::new();
        for &token in tokens {
            if token >= vocab {
                return Err(Fault(format!("spell: expected a token below {vocab}, found {token}")));
            }
            bytes.extend_from_slice(self.tokenizer.bytes(token));
            if bytes.len() > room {
                return Err(Fault("spell: the text is over the budget for host data".into()));
            }
        }
        Ok(Hex(bytes.into()))
    }
}

impl Imports for Live {
    fn answer(&mut self, call: Call, room: usize) -> Result<Value, Fault> {
        let turn = &self.turn;
        let nothing = |()| Value::Nothing;
        match call {
            Call::Encode(text) => self.encode("encode", &text).map(Value::Tokens),
            Call::Special(name) => Ok(Value::Token(self.tokenizer.special(&name))),
            Call::Spell(tokens) => self.spell(&tokens, room).map(Value::Bytes),
            Call::Asset(name) => Ok(Value::Asset(self.assets.get(&name).map(Hex))),
            Call::Note(key, json) => turn.note(key, &json).map(nothing),
            Call::Tokens(first) => Ok(Value::Tokens(turn.tokens(first))),
            Call::Top(count) => {
                let top = turn.top(count)?.into_iter();
                Ok(Value::Top(top.map(|(token, logprob)| (token, Float(logprob))).collect()))
            }
            Call::Signal(name) => Ok(Value::Scalar(turn.signal(&name).map(Float))),
            Call::Residual(layer) => Ok(Value::Floats(Float::wrap(turn.residual(layer)?))),
            Call::Probe(layer) => Ok(Value::Floats(Float::wrap(turn.probe(layer)?))),
            Call::Slots => Ok(Value::Rows(turn.slots().into_iter().map(Float::wrap).collect())),
            Call::Bias(offsets) => {
                let offsets = offsets.into_iter().map(|(token, offset)| (token, offset.0));
                turn.bias(offsets.collect()).map(nothing)
            }
            Call::Allow(mask) => turn.allow(mask).map(nothing),
            Call::Temperature(value) => turn.temperature(value.0).map(nothing),
            Call::Force(tokens) => turn.force(tokens).map(nothing),
            Call::Withhold(count) => turn.withhold(count).map(nothing),
            Call::Rewind(count) => Ok(Value::Count(turn.rewind(count))),
            Call::Ask(question) => {
                turn.ask(question);
                Ok(Value::Nothing)
            }
            Call::Halt(reason) => {
                turn.halt(reason);
                Ok(Value::Nothing)
            }
            Call::Steer(layer, direction) => {
                turn.steer(layer, direction.map(Float::peel)).map(nothing)
            }
            Call::Offer(features) => turn.offer(Float::peel(features)).map(nothing),
            Call::Gain(layer, value) => turn.gain(layer, value.0).map(nothing),
            Call::Broadcast(text) => {
                let tokens = self.encode("broadcast", &text)?;
                turn.broadcast(Recalled { tokens, features: Vec::new() }).map(nothing)
            }
            Call::Retain(steps) => {
                turn.retain(steps);
                Ok(Value::Nothing)
            }
            Call::Recall(cue) => turn.recall(cue).map(nothing),
            Call::Remember { goal, decision, outcome, tags } => {
                turn.remember(goal, decision, outcome, tags).map(nothing)
            }
        }
    }
}
