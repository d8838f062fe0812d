//! Qwen3-Coder's call, `<function=NAME><parameter=KEY>VALUE</parameter></function>`, as JSON.

use std::collections::{HashMap, HashSet};
use std::mem::take;
use std::sync::Arc;

use serde_json::Value;
use ws_core::reply::Section;

use super::{Call, Progress};
use crate::Tool;
use crate::deltas::Deltas;

const FUNCTION: &str = "<function=";
const PARAMETER: &str = "<parameter=";
const FUNCTION_END: &str = "</function>";
const PARAMETER_END: &str = "</parameter>";
/// The longest tag, and the longest value that may be a number.
const MAX_HELD_BYTES: usize = 256;

/// For each tool, the parameters that take a string. A value does not show its own type.
#[derive(Clone, Default)]
pub(super) struct StringParameters(Arc<HashMap<String, HashSet<String>>>);

impl StringParameters {
    pub fn of(tools: &[Tool]) -> Self {
        let of_tool = |tool: &Tool| {
            let schema = tool.parameters.as_ref().unwrap_or(&Value::Null);
            let properties = schema["properties"].as_object().into_iter().flatten();
            let strings = properties.filter(|(_, property)| allows_string(property));
            (tool.name.clone(), strings.map(|(key, _)| key.clone()).collect::<HashSet<_>>())
        };
        Self(Arc::new(tools.iter().map(of_tool).collect()))
    }
}

fn allows_string(schema: &Value) -> bool {
    let items = |key: &str| schema[key].as_array().map_or(&[][..], Vec::as_slice);
    schema["type"] == "string"
        || items("type").iter().any(|kind| *kind == "string")
        || items("enum").iter().any(Value::is_string)
        || items("anyOf").iter().chain(items("oneOf")).any(allows_string)
}

#[derive(Clone)]
enum Reading {
    String,
    /// An object or an array, which is written as JSON.
    Json,
    /// The start of a value that may be a number, a boolean or null.
    Unknown(String),
}

#[derive(Clone, Default)]
pub(super) struct XmlScanner {
    strings: StringParameters,
    name: String,
    /// The tag being read. In a value, what may be the line break and the tag that end it.
    held: String,
    value: Option<Reading>,
    at_value_start: bool,
}

impl XmlScanner {
    pub fn new(strings: StringParameters) -> Self {
        Self { strings, ..Self::default() }
    }

    pub fn push(&mut self, call: &mut Call, character: char, out: &mut Deltas) -> Progress {
        if self.value.is_some() {
            self.in_value(Section::Call(call.index), character, out);
            return Progress::Open;
        }
        if !(self.held.is_empty() && character.is_whitespace()) {
            self.held.push(character);
        }
        let tags: &[&str] = if call.named { &[PARAMETER, FUNCTION_END] } else { &[FUNCTION] };
        let fits = tags.iter().any(|tag| tag.starts_with(&self.held) || self.held.starts_with(tag));
        if call.named && (!fits || self.held == FUNCTION_END) {
            // Whatever tag stands in place of `</function>` ends the call too.
            let is_open = self.held.starts_with('<') && self.held.len() < MAX_HELD_BYTES;
            return match character {
                '>' => Progress::Closed,
                _ if is_open => Progress::Open,
                _ => Progress::Rejected,
            };
        }
        if !fits || self.held.len() > MAX_HELD_BYTES {
            return Progress::Rejected;
        }
        if !call.named {
            call.raw.push(character);
        }
        if character != '>' {
            return Progress::Open;
        }
        let tag = take(&mut self.held);
        let name = tag.split_once('=').map_or("", |(_, name)| name).trim_end_matches('>').trim();
        if call.named {
            self.open_value(call, name, out);
        } else if name.is_empty() {
            return Progress::Closed;
        } else {
            (call.named, self.name) = (true, name.to_owned());
            out.call(call.index, name.to_owned());
        }
        Progress::Open
    }

    /// Completes the arguments.
    pub fn close(&mut self, call: &Call, out: &mut Deltas) {
        if call.sent_arguments {
            self.close_value(Section::Call(call.index), out);
            out.text(Section::Call(call.index), "}");
        }
    }

    fn open_value(&mut self, call: &mut Call, key: &str, out: &mut Deltas) {
        let is_string = self.strings.0.get(&self.name).is_some_and(|keys| keys.contains(key));
        let before = if call.sent_arguments { ", " } else { "{" };
        let quote = if is_string { "\"" } else { "" };
        out.text(Section::Call(call.index), &format!("{before}{}: {quote}", Value::from(key)));
        (call.streaming, call.sent_arguments, self.at_value_start) = (true, true, true);
        self.value =
            Some(if is_string { Reading::String } else { Reading::Unknown(String::new()) });
    }

    fn in_value(&mut self, section: Section, character: char, out: &mut Deltas) {
        if take(&mut self.at_value_start) && character == '\n' {
            return;
        }
        self.held.push(character);
        loop {
            let tag = self.held.strip_prefix('\n').unwrap_or(&self.held);
            if tag == PARAMETER_END {
                self.held.clear();
                return self.close_value(section, out);
            }
            if PARAMETER_END.starts_with(tag) {
                return;
            }
            let first = self.held.remove(0);
            self.write(section, first, out);
        }
    }

    fn write(&mut self, section: Section, character: char, out: &mut Deltas) {
        match &mut self.value {
            Some(Reading::Unknown(text)) => {
                text.push(character);
                if text.trim_start().starts_with(['{', '[']) {
                    out.text(section, text);
                    self.value = Some(Reading::Json);
                } else if text.len() > MAX_HELD_BYTES {
                    out.text(section, &format!("\"{}", escape(text)));
                    self.value = Some(Reading::String);
                }
            }
            Some(Reading::String) => out.text(section, &escape(character.encode_utf8(&mut [0; 4]))),
            Some(Reading::Json) => out.text(section, character.encode_utf8(&mut [0; 4])),
            None => {}
        }
    }

    fn close_value(&mut self, section: Section, out: &mut Deltas) {
        match self.value.take() {
            Some(Reading::String) => out.text(section, "\""),
            Some(Reading::Unknown(text)) => out.text(section, &scalar(&text)),
            Some(Reading::Json) | None => {}
        }
    }
}

/// The inside of a JSON string.
fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// The template shows earlier values as Python prints them, so a model may write either spelling.
fn scalar(text: &str) -> String {
    match text.trim() {
        "True" => "true".to_owned(),
        "False" => "false".to_owned(),
        "None" => "null".to_owned(),
        json if serde_json::from_str::<Value>(json).is_ok() => json.to_owned(),
        _ => Value::from(text).to_string(),
    }
}
