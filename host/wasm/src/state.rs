//! The host's side of one instance.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wasmtime::component::ResourceTable;
use wasmtime::{Result, bail};
use ws_core::policy::Message;

use crate::Limits;
use crate::call::{Call, Imports, Value};
use crate::meter::{Budget, Footprint, Meter};
use crate::recording::{Exchange, Tape};
use crate::wasi::Wasi;

/// What is known before a guest starts. A recording holds all of it, asked for or not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub seed: u64,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub hooked_layers: Vec<u32>,
    pub messages: Arc<[Message]>,
}

/// A `message` handle: a place in the conversation, or the one after it for the reply.
pub struct MessageIndex(pub(crate) usize);

pub(crate) struct State {
    pub facts: Facts,
    /// Set for `finish`.
    pub reply: Option<Message>,
    /// The last note named `panic`, which is how the SDK says why it is about to trap.
    pub panic: Option<String>,
    /// None during instantiation.
    pub imports: Option<Box<dyn Imports>>,
    pub tape: Option<Tape>,
    pub meter: Meter,
    pub footprint: Footprint,
    pub table: ResourceTable,
    pub wasi: Wasi,
}

impl State {
    pub fn new(name: Arc<str>, limits: &Limits, facts: Facts) -> Self {
        Self {
            wasi: Wasi::new(name, facts.seed, limits.log_kib.saturating_mul(1024)),
            facts,
            reply: None,
            panic: None,
            imports: None,
            tape: None,
            meter: Meter::new(Budget::start(limits)),
            footprint: Footprint::new(limits.memory_mib),
            table: ResourceTable::new(),
        }
    }

    /// Charges for a call, has it answered, and records both.
    pub fn import(&mut self, call: Call) -> Result<Value> {
        self.meter.call(call.cost())?;
        let Some(imports) = &mut self.imports else { bail!("it called the host before `start`") };
        let copy = self.tape.is_some().then(|| call.clone());
        let result = imports.answer(call, self.meter.room());
        if let (Some(tape), Some(call)) = (&mut self.tape, copy) {
            tape.import(Exchange { call, result: result.clone().map_err(|fault| fault.0) });
        }
        let value = result?;
        self.meter.charge(value.size())?;
        Ok(value)
    }

    /// Charges for handing text to the guest.
    pub fn give(&mut self, text: String) -> Result<String> {
        self.meter.call(text.len())?;
        Ok(text)
    }
}
