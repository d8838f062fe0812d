//! A call as one JSON object, `{"name": ..., "arguments": ...}`.

use ws_core::reply::Section;

use super::{CALL_CLOSE, Call, CallFormat, CallRules, Progress, TEXT_KEY};
use crate::deltas::Deltas;

/// Scans the object just enough to find its members.
#[derive(Clone, Default)]
pub(super) struct JsonScanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// Where in the call's `raw` the current key or value begins.
    item: usize,
    /// The member whose value is being read.
    key: Option<String>,
    /// With no tag before it, an object is a call only once it has both a name and arguments.
    is_bare: bool,
    /// A name that waits for that.
    name: Option<String>,
    /// Arguments that could not be streamed: they came before the name, or as a string.
    waiting: Option<String>,
    may_be_text: bool,
    /// Within an input that is text: its end, as far as that looks like the closing tag.
    held: Option<String>,
}

impl JsonScanner {
    pub fn new(rules: CallRules) -> Self {
        let is_bare = rules.format == CallFormat::Bare;
        Self { may_be_text: rules.with_text, is_bare, ..Self::default() }
    }

    /// Emits what was held back of an input that is text.
    pub fn close(&self, call: &Call, out: &mut Deltas) {
        if let Some(held) = self.held.as_deref().filter(|held| *held != CALL_CLOSE) {
            out.text(Section::Call(call.index), held);
        }
    }

    pub fn push(&mut self, call: &mut Call, character: char, out: &mut Deltas) -> Progress {
        if let Some(held) = &mut self.held {
            held.push(character);
            if !CALL_CLOSE.starts_with(held.as_str()) {
                let kept = held.split_off(held.len() - usize::from(character == '<'));
                out.text(Section::Call(call.index), &std::mem::replace(held, kept));
            }
            return Progress::Open;
        }
        let is_at_input = self.key.as_deref() == Some(TEXT_KEY) && self.item == call.raw.len();
        if self.may_be_text && call.named && is_at_input && character == '\n' {
            (self.held, call.streaming, call.sent_arguments) = (Some(String::new()), true, true);
            return Progress::Open;
        }
        let mut progress = Progress::Open;
        let next = call.raw.len() + character.len_utf8();
        if self.in_string {
            self.in_string = self.escaped || character != '"';
            self.escaped = !self.escaped && character == '\\';
        } else {
            match (self.depth, character) {
                (0, '{') => (self.depth, self.item) = (1, next),
                (0, _) if character.is_whitespace() => {}
                (0, _) => return Progress::Rejected,
                (_, '<') => {
                    self.end_member(call, out);
                    return Progress::Rejected;
                }
                (_, '"') => self.in_string = true,
                (1, ':') => {
                    self.key = serde_json::from_str(&call.raw[self.item..]).ok();
                    self.item = next;
                    if self.is_bare && !call.named {
                        if self.at_arguments(call) {
                            self.announce(call, out);
                        } else if !matches!(self.key.as_deref(), Some("name" | "type")) {
                            return Progress::Rejected;
                        }
                    }
                }
                (1, ',') => {
                    self.end_member(call, out);
                    self.item = next;
                }
                (1, '}') => {
                    self.end_member(call, out);
                    progress = Progress::Closed;
                }
                (_, '{' | '[') => {
                    if self.depth == 1 && call.named && self.at_arguments(call) {
                        (call.streaming, call.sent_arguments) = (true, true);
                    }
                    self.depth += 1;
                }
                (2.., '}' | ']') => self.depth -= 1,
                _ => {}
            }
        }
        if call.streaming {
            out.text(Section::Call(call.index), character.encode_utf8(&mut [0; 4]));
            call.streaming = self.depth > 1;
        } else {
            call.raw.push(character);
        }
        progress
    }

    fn announce(&mut self, call: &mut Call, out: &mut Deltas) {
        if let Some(name) = self.name.take() {
            call.named = true;
            out.call(call.index, name);
        }
    }

    fn at_arguments(&self, call: &Call) -> bool {
        !call.sent_arguments && matches!(self.key.as_deref(), Some("arguments" | "parameters"))
    }

    fn end_member(&mut self, call: &mut Call, out: &mut Deltas) {
        let value = call.raw[self.item..].trim();
        let string = serde_json::from_str::<String>(value).ok();
        if self.at_arguments(call) {
            let arguments = string.unwrap_or_else(|| value.to_owned());
            self.waiting = Some(arguments).filter(|text| !text.is_empty() && text != "null");
        } else if !call.named
            && self.key.as_deref() == Some("name")
            && let Some(name) = string.filter(|name| !name.is_empty())
        {
            self.name = Some(name);
            if !self.is_bare || self.waiting.is_some() {
                self.announce(call, out);
            }
        }
        self.key = None;
        if call.named
            && let Some(arguments) = self.waiting.take()
        {
            call.sent_arguments = true;
            out.text(Section::Call(call.index), &arguments);
        }
    }
}
