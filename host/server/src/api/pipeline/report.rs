//! What a reply says about its run: `usage` and `extra`.

use std::sync::Arc;

use serde_json::{Value, json};
use ws_engine::{Finish, Outcome};
use ws_runtime::recall::Session;
use ws_tokenizer::Tokenizer;
use ws_wasm::Recorder;

use super::ReplyHeader;
use crate::api::logprobs::token_text;

/// Token counts over all choices. A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Tokens in the prompts.
    pub prompt: usize,
    /// Those of them that came from the prefix cache.
    pub cached: usize,
    /// Tokens generated, with end-of-turn tokens and those of discarded branches and calls.
    pub completion: usize,
    /// Those of them that were reasoning.
    pub reasoning: usize,
    /// The prediction's tokens that a choice holds.
    pub accepted: usize,
    /// Those that it does not.
    pub rejected: usize,
}

/// The end of a reply.
#[derive(Clone)]
pub struct Summary {
    pub usage: Usage,
    pub extra: Value,
}

/// The guests of a request.
pub struct GuestReport {
    /// Entries for the controllers and the gate.
    pub started: Vec<Value>,
    /// Whether a guest is required. Then no recording may hold a token that was undone.
    pub has_required: bool,
    /// Whether the trace leaves out the slots.
    pub hides_activations: bool,
    /// The memory policy's, which a reply lists only if the policy had a part in it.
    pub memory_policy: Option<Value>,
    /// Whether the request names a namespace.
    pub scoped: bool,
    /// If the request asks for recordings: each choice's, then each session's.
    pub recorders: Vec<Recorder>,
}

/// Gathers a [`Summary`] while the choices run.
pub struct Report {
    /// The counts so far.
    pub usage: Usage,
    /// Episodes stored so far.
    pub remembered: usize,
    /// Texts recalled, once the reply is summarised.
    pub recalled: usize,
    evicted_tokens: usize,
    n: usize,
    guests: GuestReport,
    /// One for each prompt, or none.
    sessions: Vec<Session>,
    ignored_fields: Vec<String>,
    warnings: Vec<Value>,
    traced: bool,
    tokenizer: Arc<Tokenizer>,
    /// Each choice's part of `extra`.
    choices: Vec<Value>,
}

impl Report {
    /// The report of a request that has generated nothing yet.
    pub fn new(
        header: &ReplyHeader,
        guests: GuestReport,
        sessions: Vec<Session>,
        ignored_fields: Vec<String>,
        warnings: Vec<Value>,
        traced: bool,
    ) -> Self {
        let prompt = header.prompts.iter().map(Vec::len).sum();
        Self {
            usage: Usage { prompt, ..Usage::default() },
            remembered: 0,
            recalled: 0,
            evicted_tokens: 0,
            n: header.n,
            guests,
            sessions,
            ignored_fields,
            warnings,
            traced,
            tokenizer: Arc::clone(&header.tokenizer),
            choices: vec![Value::Null; header.prompts.len() * header.n],
        }
    }

    /// Takes in how a choice ended.
    pub fn end_choice(&mut self, choice: usize, outcome: &Outcome) {
        if choice.is_multiple_of(self.n) {
            self.usage.cached += outcome.cached_tokens;
        }
        self.usage.completion += outcome.discarded_tokens;
        self.usage.accepted += outcome.predicted_tokens.0;
        self.usage.rejected += outcome.predicted_tokens.1;
        self.evicted_tokens += outcome.evicted_tokens;
        if let Some(recorder) =
            self.guests.recorders.get(choice).filter(|_| self.guests.has_required)
        {
            recorder.keep_only(&outcome.tokens);
        }
        for warning in &outcome.warnings {
            let entry = self.warnings.push_mut(json!(warning));
            if self.choices.len() > 1 {
                entry["choice"] = json!(choice);
            }
        }
        let mut entry = json!({"halt_reason": null});
        match &outcome.finish {
            Finish::Halted(reason) => entry["halt_reason"] = json!(reason),
            Finish::Asked(question) => entry["question"] = json!(question),
            Finish::Stop | Finish::Length => {}
        }
        if outcome.discarded_tokens > 0 {
            entry["discarded_tokens"] = json!(outcome.discarded_tokens);
        }
        if self.traced {
            entry["trace"] = self.trace_of(outcome);
        }
        self.choices[choice] = entry;
    }

    /// The engine's trace, with each token's text and the final slots.
    fn trace_of(&self, outcome: &Outcome) -> Value {
        let steps = &outcome.trace.steps;
        let mut trace = json!(outcome.trace);
        for (index, step) in steps.iter().enumerate() {
            trace["steps"][index]["text"] =
                json!(token_text(self.tokenizer.bytes(step.tick.token)));
        }
        let count = steps.last().map_or(0, |step| step.slot_drift.len());
        let slots: Vec<&[f32]> = match outcome.snapshot.len().checked_div(count) {
            Some(width @ 1..) if !self.guests.hides_activations => {
                outcome.snapshot.chunks(width).collect()
            }
            _ => Vec::new(),
        };
        trace["slots"] = json!(slots);
        trace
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
        let recalled: Vec<_> = self.sessions.iter().flat_map(Session::recalled).collect();
        self.recalled = recalled.len();
        let GuestReport { started, memory_policy, scoped, recorders, .. } = &self.guests;
        let memory_policy = memory_policy.as_ref().filter(|_| *scoped || !recalled.is_empty());
        extra["guests"] = started.iter().chain(memory_policy).cloned().collect();
        extra["evicted_tokens"] = json!(self.evicted_tokens);
        extra["recalled"] = json!(recalled);
        extra["remembered"] = json!(self.remembered);
        if !recorders.is_empty() {
            let recordings = recorders.iter().flat_map(Recorder::recordings);
            extra["recordings"] = recordings.map(|recording| json!(recording)).collect();
        }
        self.warnings
            .extend(self.sessions.iter().flat_map(Session::warnings).map(|warning| json!(warning)));
        if !self.warnings.is_empty() {
            extra["warnings"] = json!(self.warnings);
        }
        if !self.ignored_fields.is_empty() {
            extra["ignored_fields"] = json!(self.ignored_fields);
        }
        Summary { usage: self.usage, extra }
    }
}
