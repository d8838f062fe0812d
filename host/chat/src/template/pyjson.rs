//! JSON spelt as Python's `json.dumps` spells it, since that is what models were trained on.

use serde_json::Value;

use super::markup::is_escape;

/// The arguments of `json.dumps`, with the defaults that transformers gives them.
#[derive(Default)]
pub(super) struct Style {
    pub indent: Option<usize>,
    /// Between items, and after a key.
    pub separators: Option<(String, String)>,
    pub sort_keys: bool,
    pub ensure_ascii: bool,
}

impl Style {
    pub fn dump(&self, value: &Value) -> String {
        let mut text = String::new();
        self.value(value, 0, &mut text);
        text
    }

    fn value(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::String(text) => self.string(text, out),
            Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
                Some(real) => out.push_str(&float(real)),
                None => out.push_str(&number.to_string()),
            },
            Value::Array(items) => {
                let members: Vec<_> = items.iter().map(|item| (None, item)).collect();
                self.members(['[', ']'], &members, depth, out);
            }
            Value::Object(object) => {
                let mut members: Vec<_> =
                    object.iter().map(|(key, item)| (Some(key.as_str()), item)).collect();
                if self.sort_keys {
                    members.sort_by_key(|&(key, _)| key);
                }
                self.members(['{', '}'], &members, depth, out);
            }
            Value::Null | Value::Bool(_) => out.push_str(&value.to_string()),
        }
    }

    fn members(
        &self,
        [open, close]: [char; 2],
        members: &[(Option<&str>, &Value)],
        depth: usize,
        out: &mut String,
    ) {
        let (comma, colon) = match (&self.separators, self.indent) {
            (Some((comma, colon)), _) => (comma.as_str(), colon.as_str()),
            (None, Some(_)) => (",", ": "),
            (None, None) => (", ", ": "),
        };
        out.push(open);
        for (index, &(key, item)) in members.iter().enumerate() {
            if index > 0 {
                out.push_str(comma);
            }
            self.new_line(depth + 1, out);
            if let Some(key) = key {
                self.string(key, out);
                out.push_str(colon);
            }
            self.value(item, depth + 1, out);
        }
        if !members.is_empty() {
            self.new_line(depth, out);
        }
        out.push(close);
    }

    fn new_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&self, text: &str, out: &mut String) {
        for character in Value::from(text).to_string().chars() {
            if !self.ensure_ascii || character <= '~' || is_escape(character) {
                out.push(character);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                out.push_str(&format!("\\u{unit:04x}"));
            }
        }
    }
}

/// Rust turns to an exponent where Python does, but Python signs it and pads it to two digits.
pub(super) fn float(real: f64) -> String {
    let text = format!("{real:?}");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    let (sign, size) = exponent.strip_prefix('-').map_or(('+', exponent), |size| ('-', size));
    format!("{digits}e{sign}{size:0>2}")
}
