//! Imports answered by a running sequence.

use std::sync::Arc;

use ws_core::Token;
use ws_core::policy::{Fault, Recalled};
use ws_core::reply::ReasoningMarkup;
use ws_engine::{ControlHandle, SearchHandle};
use ws_tokenizer::Tokenizer;

use crate::assets::Assets;
use crate::call::{Call, Imports, Value};
use crate::exact::{Float, Hex};
use crate::saes::Saes;

#[derive(Clone)]
pub(crate) struct LiveImports {
    pub control: ControlHandle,
    /// Set for a searcher, whose `control` follows its focus.
    pub search: Option<SearchHandle>,
    pub reasoning: Option<Arc<ReasoningMarkup>>,
    pub tokenizer: Arc<Tokenizer>,
    pub assets: Arc<Assets>,
    pub saes: Saes,
}

impl LiveImports {
    /// Special tokens are encoded as plain text, so that no guest can forge a turn.
    fn encode(&self, import: &str, text: &str) -> Result<Vec<Token>, Fault> {
        self.tokenizer.encode(text).map_err(|error| Fault(format!("{import}: {error}")))
    }

    fn search(&self) -> Result<&SearchHandle, Fault> {
        self.search.as_ref().ok_or_else(|| Fault("only a searcher has branches".into()))
    }

    fn spell(&self, tokens: &[Token], max_bytes: usize) -> Result<Hex, Fault> {
        let vocab = self.control.vocab_size();
        let mut bytes = Vec::new();
        for &token in tokens {
            if token >= vocab {
                return Err(Fault(format!("spell: expected a token below {vocab}, found {token}")));
            }
            bytes.extend_from_slice(self.tokenizer.bytes(token));
            if bytes.len() > max_bytes {
                return Err(Fault("spell: the text is over the budget for host data".into()));
            }
        }
        Ok(Hex(bytes.into()))
    }
}

impl Imports for LiveImports {
    fn answer(&mut self, call: Call, max_bytes: usize) -> Result<Value, Fault> {
        if let Some(search) = &self.search {
            self.control = search.focused();
        }
        let control = &self.control;
        let nothing = |()| Value::Nothing;
        match call {
            Call::Encode(text) => self.encode("encode", &text).map(Value::Tokens),
            Call::Special(name) => Ok(Value::Token(self.tokenizer.special(&name))),
            Call::Spell(tokens) => self.spell(&tokens, max_bytes).map(Value::Bytes),
            Call::Asset(name) => Ok(Value::Asset(self.assets.get(&name).map(Hex))),
            Call::Note(key, json) => control.note(key, &json).map(nothing),
            Call::Tokens(first) => Ok(Value::Tokens(control.tokens(first))),
            Call::Top(count) => {
                let top = control.top(count)?.into_iter();
                Ok(Value::Top(top.map(|(token, logprob)| (token, Float(logprob))).collect()))
            }
            Call::Signal(name) => Ok(Value::Scalar(control.signal(&name).map(Float))),
            Call::Residual(layer) => Ok(Value::Floats(Float::wrap_all(control.residual(layer)?))),
            Call::Probe(layer) => Ok(Value::Floats(Float::wrap_all(control.probe(layer)?))),
            Call::Slots => {
                Ok(Value::Rows(control.slots().into_iter().map(Float::wrap_all).collect()))
            }
            Call::Bias(offsets) => {
                let offsets = offsets.into_iter().map(|(token, offset)| (token, offset.0));
                control.bias(offsets.collect()).map(nothing)
            }
            Call::Allow(mask) => control.allow(mask).map(nothing),
            Call::Temperature(value) => control.temperature(value.0).map(nothing),
            Call::Draft(tokens) => control.draft(tokens).map(nothing),
            Call::Force(tokens) => control.force(tokens).map(nothing),
            Call::Withhold(count) => control.withhold(count).map(nothing),
            Call::Rewind(count) => Ok(Value::Count(control.rewind(count))),
            Call::Ask(question) => {
                let tokens = self.encode("ask", &question)?;
                control.ask(question, tokens);
                Ok(Value::Nothing)
            }
            Call::Halt(reason) => {
                control.halt(reason);
                Ok(Value::Nothing)
            }
            Call::Steer(layer, direction) => {
                control.steer(layer, direction.map(Float::unwrap_all)).map(nothing)
            }
            Call::Offer(features) => control.offer(Float::unwrap_all(features)).map(nothing),
            Call::Gain(layer, value) => control.gain(layer, value.0).map(nothing),
            Call::Broadcast(text) => {
                let tokens = self.encode("broadcast", &text)?;
                control.broadcast(Recalled { tokens, features: Vec::new() }).map(nothing)
            }
            Call::Retain(steps) => {
                control.retain(steps);
                Ok(Value::Nothing)
            }
            Call::Recall(cue) => control.recall(cue).map(nothing),
            Call::Remember { goal, decision, outcome, tags } => {
                control.remember(goal, decision, outcome, tags).map(nothing)
            }
            Call::Activations(call) => self.answer_activations(call),
            Call::TokenSection => Ok(Value::Section(control.place().token)),
            Call::NextSection => Ok(Value::Section(control.place().next)),
            Call::ReasoningMarkup => {
                let markup = self.reasoning.as_deref().cloned();
                Ok(Value::Markup(markup.map(|markup| (markup.open, markup.close))))
            }
            Call::ReviewCalls => control.review_calls().map(nothing),
            Call::FinishedCalls => Ok(Value::Calls(control.finished_calls())),
            Call::Refuse(index, reason) => control.refuse(index as usize, reason).map(nothing),
            Call::Width(count) => self.search()?.width(count).map(nothing),
            Call::Candidates(id, count) => {
                let found = self.search()?.candidates(id, count)?.into_iter();
                let found = found.map(|it| (it.token, Float(it.logprob), Float(it.bias), it.ends));
                Ok(Value::Candidates(found.collect()))
            }
            Call::Fork(id, token) => self.search()?.fork(id, token).map(Value::Count),
            Call::Prune(id) => self.search()?.prune(id).map(nothing),
            Call::Choose(id) => self.search()?.choose(id).map(nothing),
            Call::Focus(id) => self.search()?.focus(id).map(nothing),
        }
    }
}
