//! `structured_outputs`, as vLLM's clients send it.

use serde_json::{Value, json};
use ws_chat::Grammar;
use ws_core::files::json::depth_and_values;

use super::error::ApiError;
use super::fields::{Fields, at_most, decode};

const FIELD: &str = "structured_outputs";
const KINDS: [&str; 4] = ["json", "choice", "regex", "grammar"];

/// None if the reply may be any text.
pub fn read(body: &mut Fields, max_bytes: usize) -> Result<Option<Grammar>, ApiError> {
    if body.peek(FIELD).is_some_and(|value| *value == false || value == "" || *value == json!([])) {
        return Ok(None);
    }
    let Some(mut fields) = body.object(FIELD)? else { return Ok(None) };
    let mut grammars = Vec::new();
    if fields.flag("json_object")? {
        grammars.push(Grammar::Json(json!({"type": "object"})));
    }
    for kind in KINDS {
        let (path, Some(value)) = (fields.path(kind), fields.value(kind)) else { continue };
        at_most(&path, value.to_string().len(), max_bytes, "bytes")?;
        grammars.push(match (kind, value) {
            ("json", Value::String(text)) => {
                at_most(&path, depth_and_values(text.as_bytes()).0, 60, "levels of nesting")?;
                Grammar::Json(
                    serde_json::from_str(&text).map_err(|error| ApiError::invalid(path, error))?,
                )
            }
            ("json", schema) => Grammar::Json(schema),
            ("choice", texts) => Grammar::Choice(decode(&path, texts)?),
            ("regex", pattern) => Grammar::Regex(decode(&path, pattern)?),
            (_, rules) => Grammar::of_rules(decode(&path, rules)?),
        });
    }
    let expected = "expected one of `json`, `json_object`, `choice`, `regex` and `grammar`";
    if let Some((name, _)) = fields.into_unread().find(|(_, value)| *value != false) {
        return Err(ApiError::unsupported(format!("{FIELD}.{name:.64}"), expected));
    }
    match grammars.len() {
        0 | 1 => Ok(grammars.pop()),
        count => Err(ApiError::invalid(FIELD, format!("{expected}, found {count}"))),
    }
}
