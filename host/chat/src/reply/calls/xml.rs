//! Qwen3-Coder's call, `<function=NAME><parameter=KEY>VALUE</parameter></function>`, as JSON.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use serde_json::Value;
use ws_core::reply::Section;

use super::values::{Types, escape, scalar};
use super::{Call, Progress};
use crate::Tool;
use crate::deltas::Deltas;

pub(crate) const FUNCTION: &str = "<function=";
pub(crate) const PARAMETER: &str = "<parameter=";
pub(crate) const FUNCTION_END: &str = "</function>";
pub(crate) const PARAMETER_END: &str = "</parameter>";
/// The longest tag, and the longest value that may be a number.
const MAX_HELD_BYTES: usize = 256;

/// For each tool, the types of its parameters. A value does not show its own type.
#[derive(Clone, Default)]
pub(super) struct ParameterTypes(Arc<HashMap<String, HashMap<String, Types>>>);

impl ParameterTypes {
    pub fn of(tools: &[Tool]) -> Self {
        let of_tool = |tool: &Tool| {
            let schema = tool.parameters.as_ref().unwrap_or(&Value::Null);
            (tool.name.clone(), Types::of_parameters(schema))
        };
        Self(Arc::new(tools.iter().map(of_tool).collect()))
    }
}

#[derive(Clone)]
enum Reading {
    String,
    /// An object, an array or a long number, which is written as JSON.
    Json {
        in_string: bool,
        escaped: bool,
    },
    /// The start of a value that has one of these types if it looks so, and is otherwise a string.
    Unknown(String, Types),
}

#[derive(Clone, Default)]
pub(super) struct XmlScanner {
    types: ParameterTypes,
    name: String,
    /// The tag being read. In a value, what may be the line break and the tag that end it.
    held: String,
    value: Option<Reading>,
    at_value_start: bool,
}

impl XmlScanner {
    pub fn new(types: ParameterTypes) -> Self {
        Self { types, ..Self::default() }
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
        let declared = self.types.0.get(&self.name).and_then(|types| types.get(key)).copied();
        let types = declared.unwrap_or(Types::ALL);
        let is_string = types == Types::STRING;
        let before = if call.sent_arguments { ", " } else { "{" };
        let quote = if is_string { "\"" } else { "" };
        out.text(Section::Call(call.index), &format!("{before}{}: {quote}", Value::from(key)));
        (call.streaming, call.sent_arguments, self.at_value_start) = (true, true, true);
        self.value =
            Some(if is_string { Reading::String } else { Reading::Unknown(String::new(), types) });
    }

    fn in_value(&mut self, section: Section, character: char, out: &mut Deltas) {
        if take(&mut self.at_value_start) && character == '\n' {
            return;
        }
        // JSON's strings may hold the closing tag, but not the line break before it.
        if let Some(Reading::Json { in_string, .. }) = &mut self.value
            && *in_string
        {
            *in_string = character != '\n';
            if *in_string {
                return self.write(section, character, out);
            }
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
            Some(Reading::Unknown(text, types)) => {
                text.push(character);
                let is_long = text.len() > MAX_HELD_BYTES;
                let is_container = text.trim_start().starts_with(['{', '[']);
                let is_long_number =
                    is_long && !types.has(Types::STRING) && scalar(&format!("{text}0")).is_some();
                if is_long_number || (is_container && is_taken_for_json(text, *types)) {
                    out.text(section, text);
                    self.value = Some(Reading::Json { in_string: false, escaped: false });
                } else if is_long {
                    out.text(section, &format!("\"{}", escape(text)));
                    self.value = Some(Reading::String);
                }
            }
            Some(Reading::String) => out.text(section, &escape(character.encode_utf8(&mut [0; 4]))),
            Some(Reading::Json { in_string, escaped }) => {
                *in_string ^= character == '"' && !*escaped;
                *escaped = !*escaped && character == '\\';
                out.text(section, character.encode_utf8(&mut [0; 4]));
            }
            None => {}
        }
    }

    fn close_value(&mut self, section: Section, out: &mut Deltas) {
        match self.value.take() {
            Some(Reading::String) => out.text(section, "\""),
            Some(Reading::Unknown(text, types)) => {
                match scalar(&text).filter(|json| is_taken_for_json(json, types)) {
                    Some(json) => out.text(section, json),
                    None => out.text(section, &Value::from(text).to_string()),
                }
            }
            Some(Reading::Json { .. }) | None => {}
        }
    }
}

/// Whether text that looks like JSON is that, and not a string, in a parameter of these types.
fn is_taken_for_json(json: &str, types: Types) -> bool {
    let kind = Types::of_json(json);
    !types.has(Types::STRING) || (kind != Types::STRING && types.has(kind))
}
