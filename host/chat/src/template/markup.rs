//! Keeps the client's text from becoming control tokens.
//!
//! A template mixes its own markers with the client's strings, so those are escaped first: any
//! character that could be part of a marker is respelt in Unicode noncharacters, as are those
//! noncharacters themselves. The rendered text is then cut at its markers, and only the text
//! between them is unescaped. Unescaping never makes a token, so forging an escape gains nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use serde_json::Value;
use ws_core::Token;
use ws_tokenizer::{Part, ShouldContinue, Tokenizer};

use crate::Error;

/// An escape is a character's code as `DIGITS` hexadecimal digits, each counted from here.
const ZERO: u32 = 0xFDD0;
const DIGITS: u32 = 6;

pub(super) fn is_escape(character: char) -> bool {
    (ZERO..ZERO + 16).contains(&u32::from(character))
}

pub(super) fn unescape(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let (mut code, mut digits) = (0, 0);
    for character in text.chars() {
        if is_escape(character) {
            (code, digits) = (code * 16 + (u32::from(character) - ZERO), digits + 1);
            if digits < DIGITS {
                continue;
            }
            plain.extend(char::from_u32(code));
        } else {
            plain.push(character);
        }
        (code, digits) = (0, 0);
    }
    plain
}

/// A tokenizer's control markers.
pub(super) struct Markup {
    markers: BTreeMap<String, Token>,
    /// Their distinct lengths in bytes.
    lengths: BTreeSet<usize>,
    /// The characters that they begin with.
    initials: BTreeSet<char>,
    /// The punctuation that they contain after their first character.
    inner: BTreeSet<char>,
}

impl Markup {
    pub fn new(specials: &[(String, Token)]) -> Self {
        let markers: BTreeMap<String, Token> =
            specials.iter().filter(|(name, _)| !name.is_empty()).cloned().collect();
        Self {
            lengths: markers.keys().map(String::len).collect(),
            initials: markers.keys().filter_map(|name| name.chars().next()).collect(),
            inner: markers
                .keys()
                .flat_map(|name| name.chars().skip(1))
                .filter(char::is_ascii_punctuation)
                .collect(),
            markers,
        }
    }

    /// Escapes every string and key.
    pub fn escape_json(&self, value: Value) -> Value {
        match value {
            Value::String(text) => Value::String(self.escape(&text)),
            Value::Array(items) => items.into_iter().map(|item| self.escape_json(item)).collect(),
            Value::Object(object) => {
                let escape =
                    |(key, item): (String, Value)| (self.escape(&key), self.escape_json(item));
                Value::Object(object.into_iter().map(escape).collect())
            }
            other => other,
        }
    }

    /// Tokenises a template's output.
    pub fn encode(
        &self,
        rendered: &str,
        tokenizer: &Tokenizer,
        proceed: ShouldContinue<'_>,
    ) -> Result<Vec<Token>, Error> {
        // Each marker, with the text before it.
        let mut pieces = Vec::new();
        let mut start = 0;
        for (at, character) in rendered.char_indices() {
            if at >= start
                && self.initials.contains(&character)
                && let Some((length, token)) = self.marker_starting(&rendered[at..])
            {
                pieces.push((unescape(&rendered[start..at]), Some(token)));
                start = at + length;
            }
        }
        pieces.push((unescape(&rendered[start..]), None));

        let mut parts = Vec::new();
        for (text, token) in &pieces {
            if !text.is_empty() {
                parts.push(Part::Text(text));
            }
            parts.extend(token.map(Part::Token));
        }
        tokenizer.encode_parts_while(&parts, proceed).map_err(|error| Error::new("messages", error))
    }

    /// Breaks whole markers, and the halves at either end that neighbouring text could complete,
    /// even after the template trims this one.
    fn escape(&self, text: &str) -> String {
        let (first, end) = (text.len() - text.trim_start().len(), text.trim_end().len());
        let mut escaped = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            let opens = self.initials.contains(&character)
                && (self.marker_starting(&text[at..]).is_some()
                    || (at < end && self.begins_marker(&text[at..end])));
            if opens || is_escape(character) || (at == first && self.inner.contains(&character)) {
                let digit = |place: u32| (u32::from(character) >> (4 * place)) & 15;
                escaped.extend(
                    (0..DIGITS).rev().filter_map(|place| char::from_u32(ZERO + digit(place))),
                );
            } else {
                escaped.push(character);
            }
        }
        escaped
    }

    /// The length and token of the longest marker that `text` starts with.
    fn marker_starting(&self, text: &str) -> Option<(usize, Token)> {
        let mut lengths = self.lengths.iter().rev();
        lengths.find_map(|&length| Some((length, *self.markers.get(text.get(..length)?)?)))
    }

    fn begins_marker(&self, text: &str) -> bool {
        let mut later = self.markers.range::<str, _>((Bound::Included(text), Bound::Unbounded));
        later.next().is_some_and(|(name, _)| name.starts_with(text))
    }
}
