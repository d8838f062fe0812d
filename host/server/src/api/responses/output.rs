//! Builds a response's output item by item, with the events that announce each change.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};
use ws_core::reply::Delta;

use super::item::{Item, Kind};
use super::tools::Callee;
use crate::api::logprobs::LogprobEntry;
use crate::api::pipeline::SseWriter;
use crate::api::random_id;

/// Where events go; nowhere if the response is not streamed.
pub type Sink<'a> = Option<&'a mut SseWriter>;

#[derive(Serialize)]
struct Event<F> {
    #[serde(rename = "type")]
    name: &'static str,
    sequence_number: u64,
    #[serde(flatten)]
    fields: F,
}

/// The fields of an event about an item's text.
#[derive(Serialize)]
struct AboutText<'a, F> {
    item_id: &'a str,
    output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    #[serde(flatten)]
    fields: F,
}

#[derive(Serialize)]
struct TextDelta<'a> {
    delta: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<&'a [LogprobEntry]>,
}

/// The output so far.
#[derive(Default)]
pub struct Output {
    /// The items that are finished.
    pub items: Vec<Value>,
    /// The logprobs of tokens whose text has not been added yet.
    pub pending_logprobs: Vec<LogprobEntry>,
    /// The tools, by the names that the model knows.
    callees: HashMap<String, Callee>,
    open: Option<Item>,
    events_sent: u64,
}

impl Output {
    pub fn new(callees: HashMap<String, Callee>) -> Self {
        Self { callees, ..Self::default() }
    }

    /// Sends an event whose other fields are those of `fields`.
    pub fn emit(&mut self, name: &'static str, fields: impl Serialize, sink: &mut Sink<'_>) {
        if let Some(out) = sink {
            out.named(name, &Event { name, sequence_number: self.events_sent, fields });
            self.events_sent += 1;
        }
    }

    fn emit_about(
        &mut self,
        item: &Item,
        name: &'static str,
        fields: impl Serialize,
        sink: &mut Sink<'_>,
    ) {
        let content_index = (!matches!(item.kind, Kind::Call { .. })).then_some(0);
        let output_index = self.items.len();
        self.emit(name, AboutText { item_id: &item.id, output_index, content_index, fields }, sink);
    }

    /// Adds to the open item, or begins another.
    pub fn add(&mut self, delta: Delta, sink: &mut Sink<'_>) {
        let (kind, text) = match delta {
            Delta::Reasoning(text) => (Kind::Reasoning, text),
            Delta::Content(text) => (Kind::Message, text),
            Delta::CallStart { name, .. } => {
                let callee = self
                    .callees
                    .get(&name)
                    .cloned()
                    .unwrap_or(Callee { name, ..Callee::default() });
                return self
                    .begin(Kind::Call { call_id: format!("call_{}", random_id()), callee }, sink);
            }
            // A call's arguments follow its start, with nothing between.
            Delta::CallArguments { text, .. } => return self.append(&text, sink),
        };
        if self.open.as_ref().is_none_or(|item| item.kind != kind) {
            self.begin(kind, sink);
        }
        self.append(&text, sink);
    }

    /// Finishes the last item with this status. A reply of nothing gets an empty message.
    pub fn finish(&mut self, status: &str, sink: &mut Sink<'_>) {
        if self.open.is_none() && self.items.is_empty() {
            self.begin(Kind::Message, sink);
        }
        self.close(status, sink);
    }

    fn begin(&mut self, kind: Kind, sink: &mut Sink<'_>) {
        self.close("completed", sink);
        let item = Item::new(kind);
        let added =
            json!({"output_index": self.items.len(), "item": item.to_json("in_progress", None)});
        self.emit("response.output_item.added", added, sink);
        if let Some(part) = item.part() {
            self.emit_about(&item, "response.content_part.added", json!({"part": part}), sink);
        }
        self.open = Some(item);
    }

    fn append(&mut self, delta: &str, sink: &mut Sink<'_>) {
        let Some(mut item) = self.open.take() else { return };
        let logprobs =
            (item.kind == Kind::Message).then(|| std::mem::take(&mut self.pending_logprobs));
        self.emit_about(
            &item,
            item.delta_event(),
            TextDelta { delta, logprobs: logprobs.as_deref() },
            sink,
        );
        item.text.push_str(delta);
        item.logprobs.extend(logprobs.unwrap_or_default());
        self.open = Some(item);
    }

    /// Finishes the open item, if there is one.
    pub fn close(&mut self, status: &str, sink: &mut Sink<'_>) {
        let Some(item) = self.open.take() else { return };
        let (name, fields) = item.done_event();
        self.emit_about(&item, name, fields, sink);
        let part = item.part();
        if let Some(part) = &part {
            self.emit_about(&item, "response.content_part.done", json!({"part": part}), sink);
        }
        let finished = item.to_json(status, part);
        let done = json!({"output_index": self.items.len(), "item": finished});
        self.emit("response.output_item.done", done, sink);
        self.items.push(finished);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_change_of_kind_begins_an_item() {
        let mut output = Output::default();
        for delta in [
            Delta::Reasoning("Look".into()),
            Delta::Reasoning(" it up.".into()),
            Delta::Content("Checking.".into()),
            Delta::CallStart { index: 0, name: "tide".into() },
            Delta::CallArguments { index: 0, text: "{".into() },
        ] {
            output.add(delta, &mut None);
        }
        output.finish("incomplete", &mut None);
        let [reasoning, message, call] = output.items.as_slice() else {
            panic!("{:?}", output.items)
        };
        assert_eq!(reasoning["content"][0]["text"], "Look it up.");
        assert_eq!(message["status"], "completed");
        assert_eq!((&call["arguments"], &call["status"]), (&json!("{"), &json!("incomplete")));
    }
}
