//! What a reply says about its run: `usage` and `extra`.

use serde_json::{Value, json};
use ws_engine::{Finish, Outcome};
use ws_wasm::Recorder;

use super::Header;

/// Token counts over all choices. A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Tokens in the prompts.
    pub prompt: usize,
    /// Those of them that came from the prefix cache.
    pub cached: usize,
    /// Tokens generated, end-of-turn tokens included.
    pub completion: usize,
    /// Those of them that were reasoning.
    pub reasoning: usize,
}

/// The end of a reply.
pub struct Summary {
    /// Its token counts.
    pub usage: Usage,
    /// Its `extra`.
    pub extra: Value,
}

/// Gathers a [`Summary`] while the choices run.
pub struct Report {
    /// The counts so far.
    pub usage: Usage,
    n: usize,
    guests: Value,
    ignored_fields: Vec<String>,
    traced: bool,
    /// One for each choice, or none.
    recorders: Vec<Recorder>,
    /// Each choice's part of `extra`.
    choices: Vec<Value>,
}

impl Report {
    /// The report of a request that has generated nothing yet.
    pub fn new(
        header: &Header,
        guests: Value,
        ignored_fields: Vec<String>,
        traced: bool,
        recorders: Vec<Recorder>,
    ) -> Self {
        let prompt = header.prompts.iter().map(Vec::len).sum();
        Self {
            usage: Usage { prompt, ..Usage::default() },
            n: header.n,
            guests,
            ignored_fields,
            traced,
            recorders,
            choices: vec![Value::Null; header.prompts.len() * header.n],
        }
    }

    /// Takes in how a choice ended.
    pub fn end_choice(&mut self, choice: usize, outcome: &Outcome) {
        if choice.is_multiple_of(self.n) {
            self.usage.cached += outcome.cached_tokens;
        }
        let mut entry = json!({"halt_reason": null});
        match &outcome.finish {
            Finish::Halted(reason) => entry["halt_reason"] = json!(reason),
            Finish::Asked(question) => entry["question"] = json!(question),
            Finish::Stop | Finish::Length => {}
        }
        if self.traced {
            entry["trace"] = json!(outcome.trace);
        }
        self.choices[choice] = entry;
    }

    /// The summary, once every choice has ended.
    pub fn summarise(&mut self) -> Summary {
        let mut extra = match self.choices.as_mut_slice() {
            [only] => only.take(),
            several => {
                let mut choices: Vec<Value> = several.iter_mut().map(Value::take).collect();
                for (index, entry) in choices.iter_mut().enumerate() {
                    entry["index"] = json!(index);
                }
                Value::from_iter([("choices", choices)])
            }
        };
        extra["guests"] = self.guests.take();
        extra["evicted_tokens"] = json!(0);
        if !self.recorders.is_empty() {
            let recordings = self.recorders.iter().flat_map(Recorder::recordings);
            extra["recordings"] = recordings.map(|recording| json!(recording)).collect();
        }
        if !self.ignored_fields.is_empty() {
            extra["ignored_fields"] = json!(self.ignored_fields);
        }
        Summary { usage: self.usage, extra }
    }
}
