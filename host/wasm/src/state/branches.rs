//! The imports of `branches`, turned into [`Call`]s.

use wasmtime::Result;
use ws_core::Token;

use crate::bindings::ws::host::branches::{self, Candidate};
use crate::call::Call;
use crate::state::State;

impl branches::Host for State {
    fn width(&mut self, count: u32) -> Result<()> {
        self.command(Call::Width(count))
    }

    fn candidates(&mut self, id: u32, count: u8) -> Result<Vec<Candidate>> {
        let found = fetch!(self, Call::Candidates(id, count), Candidates).into_iter();
        let found = found.map(|(token, logprob, bias, ends)| Candidate {
            token,
            logprob: logprob.0,
            bias: bias.0,
            ends,
        });
        Ok(found.collect())
    }

    fn fork(&mut self, id: u32, token: Option<Token>) -> Result<u32> {
        Ok(fetch!(self, Call::Fork(id, token), Count))
    }

    fn prune(&mut self, id: u32) -> Result<()> {
        self.command(Call::Prune(id))
    }

    fn choose(&mut self, id: u32) -> Result<()> {
        self.command(Call::Choose(id))
    }

    fn focus(&mut self, id: u32) -> Result<()> {
        self.command(Call::Focus(id))
    }
}
