//! The host's side of one instance.

/// Makes a call, and unwraps the variant of [`Value`] that answers it.
macro_rules! fetch {
    ($state:expr, $call:expr, $variant:ident) => {
        match $state.import($call)? {
            $crate::call::Value::$variant(value) => value,
            _ => wasmtime::bail!("the recording holds an answer of the wrong type"),
        }
    };
}

// Declared after the macro, which they use.
mod activations;
mod branches;
mod episodes;
mod imports;
mod reply;
pub(crate) mod wasi;

use std::sync::Arc;

use wasmtime::component::ResourceTable;
use wasmtime::{Result, bail};
use ws_core::policy::Message;

use self::wasi::Wasi;
use crate::Limits;
use crate::call::{Call, Facts, Imports, Value};
use crate::meter::{Budget, MemoryLimiter, Meter};
use crate::recording::{Exchange, RecordingWriter};

pub(crate) struct State {
    pub facts: Facts,
    /// Set for `finish`.
    pub reply: Option<Message>,
    /// The last note named `panic`, which is how the SDK says why it is about to trap.
    pub panic: Option<String>,
    /// None during instantiation.
    pub imports: Option<Box<dyn Imports>>,
    pub writer: Option<RecordingWriter>,
    pub meter: Meter,
    pub limiter: MemoryLimiter,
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
            writer: None,
            meter: Meter::new(Budget::start(limits)),
            limiter: MemoryLimiter::new(limits.memory_mib),
            table: ResourceTable::new(),
        }
    }

    /// Charges for a call, has it answered, and records both.
    pub fn import(&mut self, call: Call) -> Result<Value> {
        self.meter.call(call.cost(self.facts.hidden_size as usize))?;
        let Some(imports) = &mut self.imports else { bail!("it called the host before `start`") };
        let copy = self.writer.is_some().then(|| call.clone());
        let result = imports.answer(call, self.meter.bytes_left());
        if let (Some(writer), Some(call)) = (&mut self.writer, copy) {
            writer.import(Exchange { call, result: result.clone().map_err(|fault| fault.0) });
        }
        let value = result?;
        self.meter.charge(value.size())?;
        Ok(value)
    }

    fn command(&mut self, call: Call) -> Result<()> {
        self.import(call).map(|_| ())
    }

    /// Charges for handing text to the guest.
    pub fn return_text(&mut self, text: String) -> Result<String> {
        self.meter.call(text.len())?;
        Ok(text)
    }
}
