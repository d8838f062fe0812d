//! Imports answered by a running sequence.

use std::sync::Arc;

use ws_engine::{Fault, Turn};
use ws_model::{Token, Tokenizer};

use crate::call::{Call, Imports, Value};
use crate::exact::{Float, Hex};
use crate::folder::Assets;

pub(crate) struct Live {
    pub turn: Turn,
    pub tokenizer: Arc<Tokenizer>,
    pub assets: Arc<Assets>,
}

impl Live {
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
            Call::Encode(text) => {
                let tokens = self.tokenizer.encode(&text);
                tokens.map(Value::Tokens).map_err(|error| Fault(format!("encode: {error}")))
            }
            Call::Special(name) => Ok(Value::Token(self.tokenizer.special(&name))),
            Call::Spell(tokens) => self.spell(&tokens, room).map(Value::Bytes),
            Call::Asset(name) => Ok(Value::Asset(self.assets.get(&name).cloned().map(Hex))),
            Call::Note(key, json) => turn.note(key, &json).map(nothing),
            Call::Tokens(first) => Ok(Value::Tokens(turn.tokens(first))),
            Call::Top(count) => {
                let top = turn.top(count)?.into_iter();
                Ok(Value::Top(top.map(|(token, logprob)| (token, Float(logprob))).collect()))
            }
            Call::Signal(name) => Ok(Value::Scalar(turn.signal(&name).map(Float))),
            Call::Residual(layer) => {
                Ok(Value::Floats(turn.residual(layer)?.into_iter().map(Float).collect()))
            }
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
                let direction = direction.map(|all| all.into_iter().map(|value| value.0).collect());
                turn.steer(layer, direction).map(nothing)
            }
        }
    }
}
