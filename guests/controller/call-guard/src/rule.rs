//! Patterns for a call's name and arguments.

use std::collections::BTreeMap;

use regex_lite::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::Value;

/// A regular expression that must match a whole text, line breaks included.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Pattern(Regex);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        let compile = |source: &str| RegexBuilder::new(source).dot_matches_new_line(true).build();
        // It is compiled alone first, so that a stray `)` cannot undo the anchors.
        let whole = compile(&source).and_then(|_| compile(&format!("^(?:{source})$")));
        whole.map(Self).map_err(|error| format!("{source:?} is not a regular expression: {error}"))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    name: Pattern,
    /// By an argument's name, or by a JSON pointer.
    #[serde(default)]
    arguments: BTreeMap<String, Pattern>,
}

/// Written as `{name, arguments}`, or as the name alone.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Rule(Fields);

impl TryFrom<Value> for Rule {
    type Error = serde_json::Error;

    fn try_from(rule: Value) -> Result<Self, Self::Error> {
        let fields = if rule.is_string() { serde_json::json!({"name": rule}) } else { rule };
        serde_json::from_value(fields).map(Self)
    }
}

impl Rule {
    /// Whether the call is wholly within the rule: every value in each of its arguments matches.
    pub fn covers(&self, name: &str, arguments: &Value) -> bool {
        self.matches(name, arguments, |pattern, texts| {
            texts.iter().all(|text| pattern.is_match(text))
        })
    }

    /// Whether the call touches the rule: some value in each of its arguments matches.
    pub fn catches(&self, name: &str, arguments: &Value) -> bool {
        self.matches(name, arguments, |pattern, texts| {
            texts.iter().any(|text| pattern.is_match(text))
        })
    }

    fn matches(&self, name: &str, given: &Value, test: fn(&Regex, &[String]) -> bool) -> bool {
        let Self(Fields { name: Pattern(names), arguments }) = self;
        names.is_match(name)
            && arguments.iter().all(|(key, Pattern(pattern))| {
                let value = if key.starts_with('/') { given.pointer(key) } else { given.get(key) };
                value.is_some_and(|value| test(pattern, &texts(value)))
            })
    }
}

/// A string itself, the items of a list, and the JSON of anything else.
fn texts(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        other => vec![other.to_string()],
    }
}
