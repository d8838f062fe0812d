//! Gemma 4's call, between its markers: `call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,true]}`, as JSON.

use std::mem::{replace, take};

use serde_json::Value;
use ws_core::reply::Section;

use super::values::{escape, scalar};
use super::{Call, GEMMA_CALL_HEAD, Progress};
use crate::deltas::Deltas;

const MAX_HEAD_BYTES: usize = 256;

/// What ends the string that is being read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Quote {
    Marker,
    /// The model has slipped into JSON.
    Json {
        escaped: bool,
    },
}

/// Supplies the commas, values and brackets that a model leaves out.
#[derive(Clone, Default)]
pub(super) struct GemmaScanner {
    /// The bracket that closes each open object or array.
    closers: Vec<char>,
    quote: Option<Quote>,
    /// A key or a value that has no quotes.
    word: String,
    /// Whether a key awaits its value.
    has_key: bool,
    needs_comma: bool,
    /// JSON that is yet to be emitted.
    json: String,
}

impl GemmaScanner {
    pub fn push(&mut self, call: &mut Call, character: char, out: &mut Deltas) -> Progress {
        if !call.named {
            if call.raw.len() >= MAX_HEAD_BYTES {
                return Progress::Rejected;
            }
            if character != '{' {
                call.raw.push(character);
                return Progress::Open;
            }
            let name = call.raw.trim().strip_prefix(GEMMA_CALL_HEAD).unwrap_or_default().trim();
            if name.is_empty() || name.contains(char::is_whitespace) {
                return Progress::Rejected;
            }
            out.call(call.index, name.to_owned());
            (call.named, call.streaming, call.sent_arguments) = (true, true, true);
        }
        match self.quote {
            None => self.outside(character),
            Some(Quote::Json { escaped: false }) if character == '"' => self.end_string(),
            Some(Quote::Json { escaped }) if !character.is_control() => {
                self.quote = Some(Quote::Json { escaped: !escaped && character == '\\' });
                self.json.push(character);
            }
            Some(_) => self.json += &escape(character.encode_utf8(&mut [0; 4])),
        }
        self.emit(call, out);
        if self.closers.is_empty() { Progress::Closed } else { Progress::Open }
    }

    /// Takes the marker that stands on both sides of a string.
    pub fn quote(&mut self, call: &Call, out: &mut Deltas) {
        if self.quote.is_some() {
            self.end_string();
        } else if call.named {
            self.begin_string(Quote::Marker);
        }
        self.emit(call, out);
    }

    /// Completes the arguments.
    pub fn close(&mut self, call: &Call, out: &mut Deltas) {
        if self.quote.is_some() {
            self.end_string();
        }
        while !self.closers.is_empty() {
            self.outside('}');
        }
        self.emit(call, out);
    }

    fn emit(&mut self, call: &Call, out: &mut Deltas) {
        out.text(Section::Call(call.index), &take(&mut self.json));
    }

    fn at_key(&self) -> bool {
        self.closers.last() == Some(&'}') && !self.has_key
    }

    fn outside(&mut self, character: char) {
        let at_start = self.word.is_empty();
        match character {
            _ if at_start && (character.is_whitespace() || character == ':') => {}
            '"' if at_start => self.begin_string(Quote::Json { escaped: false }),
            ':' if self.at_key() => {
                let key = take(&mut self.word);
                self.begin_string(Quote::Marker);
                self.json += &escape(key.trim_end());
                self.end_string();
            }
            '{' | '[' if at_start && !self.at_key() => {
                self.separate();
                self.json.push(character);
                self.closers.push(if character == '{' { '}' } else { ']' });
                (self.has_key, self.needs_comma) = (false, false);
            }
            ',' => self.end_member(),
            '}' | ']' => {
                self.end_member();
                self.json.extend(self.closers.pop());
                self.needs_comma = true;
            }
            _ => self.word.push(character),
        }
    }

    /// Comes before a key or a value.
    fn separate(&mut self) {
        if replace(&mut self.needs_comma, true) && !self.has_key {
            self.json += ", ";
        }
    }

    fn begin_string(&mut self, quote: Quote) {
        self.word.clear();
        self.separate();
        self.json.push('"');
        self.quote = Some(quote);
    }

    fn end_string(&mut self) {
        self.quote = None;
        self.has_key = self.at_key();
        self.json += if self.has_key { "\": " } else { "\"" };
    }

    fn end_member(&mut self) {
        let word = take(&mut self.word);
        if self.has_key && word.is_empty() {
            self.json += "null";
        } else if !(word.is_empty() || self.at_key()) {
            self.separate();
            match scalar(&word) {
                Some(json) => self.json += json,
                None => self.json += &Value::from(word.trim_end()).to_string(),
            }
        }
        self.has_key = false;
    }
}
