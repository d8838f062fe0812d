//! The imports of controllers and gates, turned into [`Call`]s.

use wasmtime::component::Resource;
use wasmtime::{Result, format_err};
use ws_core::Token;
use ws_core::policy::Message;

use crate::bindings::ws::host::{decode, memory, observe, request, types, workspace};
use crate::call::{Call, ITEM_COST};
use crate::exact::Float;
use crate::resources::MessageIndex;
use crate::state::State;

impl State {
    fn message(&self, handle: &Resource<MessageIndex>) -> Result<&Message> {
        let index = self.table.get(handle)?.0;
        let message = self.facts.messages.get(index).or(self.reply.as_ref());
        message.ok_or_else(|| format_err!("there is no message {index}"))
    }
}

impl types::Host for State {}

impl request::HostMessage for State {
    fn role(&mut self, handle: Resource<MessageIndex>) -> Result<String> {
        let role = self.message(&handle)?.role.clone();
        self.return_text(role)
    }

    fn text(&mut self, handle: Resource<MessageIndex>) -> Result<String> {
        let text = self.message(&handle)?.text.clone();
        self.return_text(text)
    }

    fn reasoning(&mut self, handle: Resource<MessageIndex>) -> Result<Option<String>> {
        let reasoning = self.message(&handle)?.reasoning.clone();
        self.meter.call(reasoning.as_ref().map_or(0, String::len))?;
        Ok(reasoning)
    }

    fn calls(&mut self, handle: Resource<MessageIndex>) -> Result<Vec<(String, String)>> {
        let calls = self.message(&handle)?.calls.clone();
        let sizes = calls.iter().map(|(name, arguments)| ITEM_COST + name.len() + arguments.len());
        self.meter.call(sizes.sum())?;
        Ok(calls.iter().map(|(name, args)| (name.to_string(), args.to_string())).collect())
    }

    fn drop(&mut self, handle: Resource<MessageIndex>) -> Result<()> {
        self.table.delete(handle)?;
        Ok(())
    }
}

impl request::Host for State {
    fn messages(&mut self) -> Result<Vec<Resource<MessageIndex>>> {
        let count = self.facts.messages.len() + usize::from(self.reply.is_some());
        self.meter.call(ITEM_COST * count)?;
        (0..count).map(|index| Ok(self.table.push(MessageIndex(index))?)).collect()
    }

    fn vocab_size(&mut self) -> Result<u32> {
        self.meter.call(0).map(|()| self.facts.vocab_size)
    }

    fn encode(&mut self, text: String) -> Result<Vec<Token>> {
        Ok(fetch!(self, Call::Encode(text), Tokens))
    }

    fn special(&mut self, name: String) -> Result<Option<Token>> {
        Ok(fetch!(self, Call::Special(name), Token))
    }

    fn spell(&mut self, tokens: Vec<Token>) -> Result<Vec<u8>> {
        Ok(fetch!(self, Call::Spell(tokens), Bytes).0.to_vec())
    }

    fn seed(&mut self) -> Result<u64> {
        self.meter.call(0).map(|()| self.facts.seed)
    }

    fn asset(&mut self, name: String) -> Result<Option<Vec<u8>>> {
        Ok(fetch!(self, Call::Asset(name), Asset).map(|bytes| bytes.0.to_vec()))
    }

    fn note(&mut self, key: String, json: String) -> Result<()> {
        if key == "panic" {
            self.panic = serde_json::from_str(&json).ok();
        }
        self.command(Call::Note(key, json))
    }
}

impl observe::Host for State {
    fn tokens(&mut self, first: u32) -> Result<Vec<Token>> {
        Ok(fetch!(self, Call::Tokens(first), Tokens))
    }

    fn top(&mut self, count: u8) -> Result<Vec<(Token, f32)>> {
        let top = fetch!(self, Call::Top(count), Top);
        Ok(top.into_iter().map(|(token, logprob)| (token, logprob.0)).collect())
    }

    fn signal(&mut self, name: String) -> Result<Option<f32>> {
        Ok(fetch!(self, Call::Signal(name), Scalar).map(|value| value.0))
    }

    fn hooked_layers(&mut self) -> Result<Vec<u32>> {
        self.meter.call(0).map(|()| self.facts.hooked_layers.clone())
    }

    fn hidden_size(&mut self) -> Result<u32> {
        self.meter.call(0).map(|()| self.facts.hidden_size)
    }

    fn residual(&mut self, layer: u32) -> Result<Vec<f32>> {
        Ok(Float::unwrap_all(fetch!(self, Call::Residual(layer), Floats)))
    }

    fn probe(&mut self, layer: u32) -> Result<Vec<f32>> {
        Ok(Float::unwrap_all(fetch!(self, Call::Probe(layer), Floats)))
    }

    fn slots(&mut self) -> Result<Vec<Vec<f32>>> {
        Ok(fetch!(self, Call::Slots, Rows).into_iter().map(Float::unwrap_all).collect())
    }
}

impl decode::Host for State {
    fn bias(&mut self, offsets: Vec<(Token, f32)>) -> Result<()> {
        let offsets = offsets.into_iter().map(|(token, offset)| (token, Float(offset)));
        self.command(Call::Bias(offsets.collect()))
    }

    fn allow(&mut self, mask: Option<Vec<u32>>) -> Result<()> {
        self.command(Call::Allow(mask))
    }

    fn temperature(&mut self, value: f32) -> Result<()> {
        self.command(Call::Temperature(Float(value)))
    }

    fn draft(&mut self, tokens: Vec<Token>) -> Result<()> {
        self.command(Call::Draft(tokens))
    }

    fn force(&mut self, tokens: Vec<Token>) -> Result<()> {
        self.command(Call::Force(tokens))
    }

    fn withhold(&mut self, count: u32) -> Result<()> {
        self.command(Call::Withhold(count))
    }

    fn rewind(&mut self, count: u32) -> Result<u32> {
        Ok(fetch!(self, Call::Rewind(count), Count))
    }

    fn ask(&mut self, question: String) -> Result<()> {
        self.command(Call::Ask(question))
    }

    fn halt(&mut self, reason: String) -> Result<()> {
        self.command(Call::Halt(reason))
    }
}

impl workspace::Host for State {
    fn offer(&mut self, features: Vec<f32>) -> Result<()> {
        self.command(Call::Offer(Float::wrap_all(features)))
    }

    fn gain(&mut self, layer: u32, value: f32) -> Result<()> {
        self.command(Call::Gain(layer, Float(value)))
    }

    fn steer(&mut self, layer: u32, direction: Option<Vec<f32>>) -> Result<()> {
        self.command(Call::Steer(layer, direction.map(Float::wrap_all)))
    }

    fn broadcast(&mut self, text: String) -> Result<()> {
        self.command(Call::Broadcast(text))
    }

    fn retain(&mut self, steps: u32) -> Result<()> {
        self.command(Call::Retain(steps))
    }
}

impl memory::Host for State {
    fn recall(&mut self, cue: String) -> Result<()> {
        self.command(Call::Recall(cue))
    }

    fn remember(
        &mut self,
        goal: String,
        decision: String,
        outcome: String,
        tags: Vec<String>,
    ) -> Result<()> {
        self.command(Call::Remember { goal, decision, outcome, tags })
    }
}
