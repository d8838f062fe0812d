//! The imports of `reply`, turned into [`Call`]s.

use wasmtime::Result;
use ws_core::Token;
use ws_core::reply::{FinishedCall, Section};

use crate::bindings::ws::host::reply;
use crate::call::Call;
use crate::state::State;

fn section(section: Option<Section>) -> reply::Section {
    match section {
        None => reply::Section::Markup,
        Some(Section::Reasoning) => reply::Section::Reasoning,
        Some(Section::Content) => reply::Section::Content,
        Some(Section::Call(_)) => reply::Section::Arguments,
    }
}

impl reply::Host for State {
    fn token_section(&mut self) -> Result<reply::Section> {
        Ok(section(fetch!(self, Call::TokenSection, Section)))
    }

    fn next_section(&mut self) -> Result<reply::Section> {
        Ok(section(fetch!(self, Call::NextSection, Section)))
    }

    fn reasoning_markup(&mut self) -> Result<Option<(Vec<Token>, Vec<Token>)>> {
        Ok(fetch!(self, Call::ReasoningMarkup, Markup))
    }

    fn review_calls(&mut self) -> Result<()> {
        self.command(Call::ReviewCalls)
    }

    fn finished_calls(&mut self) -> Result<Vec<reply::Call>> {
        let call = |FinishedCall { index, name, arguments }| reply::Call {
            index: index as u32,
            name,
            arguments,
        };
        Ok(fetch!(self, Call::FinishedCalls, Calls).into_iter().map(call).collect())
    }

    fn refuse(&mut self, index: u32, reason: String) -> Result<()> {
        self.command(Call::Refuse(index, reason))
    }
}
