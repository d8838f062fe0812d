//! Finds `<tool_call>{"name": ..., "arguments": ...}</tool_call>` in text, as it streams.

use std::mem::take;

use ws_core::reply::Section;

use crate::deltas::Deltas;

pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";

/// What comes between the opening tag and a tool's input, if that is text. The input runs to the end
/// of the turn, so it may hold any tag.
pub(crate) fn text_call_head(name: &str) -> String {
    format!("\n{{\"name\": \"{name}\", \"{TEXT_KEY}\":\n")
}

const TEXT_KEY: &str = "input";

/// Where calls may stand in a reply.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CallRules {
    /// If false, the turn ends where a second call opens.
    pub several: bool,
    /// Whether a call may follow content. False for a JSON answer, whose strings may contain a tag.
    pub after_text: bool,
    /// Whether any tool takes text.
    pub with_text: bool,
}

/// Splits text into content and calls. Whitespace around a call belongs to neither.
#[derive(Clone, Default)]
pub(super) struct CallParser {
    rules: CallRules,
    /// Whitespace that a call may follow.
    space: String,
    /// What may be the start of a tag.
    tag: String,
    open: Option<OpenCall>,
    calls: usize,
    wrote_text: bool,
    /// Whether only whitespace and closing tags have come since a call.
    after_call: bool,
    stopped: bool,
}

impl CallParser {
    pub fn new(rules: CallRules) -> Self {
        Self { rules, ..Self::default() }
    }

    pub fn text(&mut self, text: &str, out: &mut Deltas) {
        for character in text.chars() {
            if !self.stopped {
                self.character(character, out);
            }
        }
    }

    /// `ended` is false if the reply was cut short; a call with no name yet is then dropped.
    pub fn finish(&mut self, ended: bool, out: &mut Deltas) {
        if self.open.is_some() && ended {
            self.close(out);
        }
        if self.open.is_none() && !self.after_call {
            self.release(out);
        }
    }

    /// Where text would go next.
    pub fn section(&self) -> Option<Section> {
        match &self.open {
            Some(call) => call.streaming.then_some(Section::Call(call.index)),
            None => (self.tag.is_empty() && !self.after_call).then_some(Section::Content),
        }
    }

    /// How many calls are finished, and whether another may be open.
    pub fn calls(&self) -> (usize, bool) {
        (self.calls, self.open.is_some())
    }

    pub fn stopped(&self) -> bool {
        self.stopped
    }

    fn character(&mut self, character: char, out: &mut Deltas) {
        if let Some(call) = &mut self.open {
            match call.push(character, out) {
                Progress::Open => return,
                Progress::Closed => return self.close(out),
                Progress::Rejected => self.close(out),
            }
        }
        if self.tag.is_empty() && character.is_whitespace() {
            return self.space.push(character);
        }
        self.tag.push(character);
        let may_open = self.rules.after_text || !self.wrote_text;
        if may_open && self.tag == CALL_OPEN {
            self.tag.clear();
            self.stopped = self.calls > 0 && !self.rules.several;
            let index = self.calls;
            let call = OpenCall { index, may_be_text: self.rules.with_text, ..OpenCall::default() };
            self.open = (!self.stopped).then_some(call);
        } else if self.after_call && self.tag == CALL_CLOSE {
            self.tag.clear();
        } else if !((may_open && CALL_OPEN.starts_with(&self.tag))
            || (self.after_call && CALL_CLOSE.starts_with(&self.tag)))
        {
            if self.tag.len() == character.len_utf8() {
                return self.release(out);
            }
            // The character that broke this tag may begin another.
            self.tag.pop();
            self.release(out);
            self.character(character, out);
        }
    }

    /// Emits the held whitespace and partial tag as content.
    fn release(&mut self, out: &mut Deltas) {
        let space = take(&mut self.space);
        if self.wrote_text || !self.after_call {
            out.text(Section::Content, &space);
        }
        out.text(Section::Content, &take(&mut self.tag));
        self.wrote_text = true;
        self.after_call = false;
    }

    fn close(&mut self, out: &mut Deltas) {
        let Some(call) = self.open.take() else { return };
        if let Some(held) = call.held.as_deref().filter(|held| *held != CALL_CLOSE) {
            out.text(Section::Call(call.index), held);
        }
        if call.named {
            if !call.sent_arguments {
                out.text(Section::Call(call.index), "{}");
            }
            self.calls += 1;
            self.space.clear();
            self.after_call = true;
        } else {
            self.tag = format!("{CALL_OPEN}{}", call.raw);
            self.release(out);
        }
    }
}

enum Progress {
    Open,
    /// The character ended the object.
    Closed,
    /// The character cannot be part of the object, and was not taken.
    Rejected,
}

/// The JSON object of one call, scanned just enough to find its members.
#[derive(Clone, Default)]
struct OpenCall {
    index: usize,
    /// The text so far. Streamed arguments are left out, so that checkpoints do not copy them.
    raw: String,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// Where in `raw` the current key or value begins.
    item: usize,
    /// The member whose value is being read.
    key: Option<String>,
    named: bool,
    /// Arguments that could not be streamed: they came before the name, or as a string.
    waiting: Option<String>,
    streaming: bool,
    sent_arguments: bool,
    may_be_text: bool,
    /// Within an input that is text: its end, as far as that looks like the closing tag.
    held: Option<String>,
}

impl OpenCall {
    fn push(&mut self, character: char, out: &mut Deltas) -> Progress {
        if let Some(held) = &mut self.held {
            held.push(character);
            if !CALL_CLOSE.starts_with(held.as_str()) {
                let kept = held.split_off(held.len() - usize::from(character == '<'));
                out.text(Section::Call(self.index), &std::mem::replace(held, kept));
            }
            return Progress::Open;
        }
        let is_at_input = self.key.as_deref() == Some(TEXT_KEY) && self.item == self.raw.len();
        if self.may_be_text && self.named && is_at_input && character == '\n' {
            (self.held, self.streaming, self.sent_arguments) = (Some(String::new()), true, true);
            return Progress::Open;
        }
        let mut progress = Progress::Open;
        let next = self.raw.len() + character.len_utf8();
        if self.in_string {
            self.in_string = self.escaped || character != '"';
            self.escaped = !self.escaped && character == '\\';
        } else {
            match (self.depth, character) {
                (0, '{') => (self.depth, self.item) = (1, next),
                (0, _) if character.is_whitespace() => {}
                (0, _) => return Progress::Rejected,
                (_, '<') => {
                    self.end_member(out);
                    return Progress::Rejected;
                }
                (_, '"') => self.in_string = true,
                (1, ':') => {
                    self.key = serde_json::from_str(&self.raw[self.item..]).ok();
                    self.item = next;
                }
                (1, ',') => {
                    self.end_member(out);
                    self.item = next;
                }
                (1, '}') => {
                    self.end_member(out);
                    progress = Progress::Closed;
                }
                (_, '{' | '[') => {
                    if self.depth == 1 && self.named && self.at_arguments() {
                        (self.streaming, self.sent_arguments) = (true, true);
                    }
                    self.depth += 1;
                }
                (2.., '}' | ']') => self.depth -= 1,
                _ => {}
            }
        }
        if self.streaming {
            out.text(Section::Call(self.index), character.encode_utf8(&mut [0; 4]));
            self.streaming = self.depth > 1;
        } else {
            self.raw.push(character);
        }
        progress
    }

    fn at_arguments(&self) -> bool {
        !self.sent_arguments && matches!(self.key.as_deref(), Some("arguments" | "parameters"))
    }

    fn end_member(&mut self, out: &mut Deltas) {
        let value = self.raw[self.item..].trim();
        let string = serde_json::from_str::<String>(value).ok();
        if self.at_arguments() {
            let arguments = string.unwrap_or_else(|| value.to_owned());
            self.waiting = Some(arguments).filter(|text| !text.is_empty() && text != "null");
        } else if !self.named
            && self.key.as_deref() == Some("name")
            && let Some(name) = string.filter(|name| !name.is_empty())
        {
            self.named = true;
            out.call(self.index, name);
        }
        self.key = None;
        if self.named
            && let Some(arguments) = self.waiting.take()
        {
            self.sent_arguments = true;
            out.text(Section::Call(self.index), &arguments);
        }
    }
}
