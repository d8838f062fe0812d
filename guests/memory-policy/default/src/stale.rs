//! Tells when a new episode certainly replaces a stored one.
//!
//! Nothing that a person says is ever replaced. Words cannot tell a new value from a second one, or
//! a fact from a quotation of it, and a model that reads both, dated and in order, can.

use serde_json::Value;
use ws_guest::Episode;

/// A text of no more words is a bare value.
const BRIEF_WORDS: usize = 2;

/// Whether `new` is a controller's note made again, or a later result of the call behind `old`.
pub fn replaces(new: &Episode, old: &Episode) -> bool {
    if new.role != old.role || new.time < old.time || new.continues || old.continues {
        return false;
    }
    match new.role.as_deref() {
        None => {
            (&new.goal, &new.decision, &new.outcome) == (&old.goal, &old.decision, &old.outcome)
        }
        Some("tool") => {
            is_same_call(&new.decision, &old.decision) && is_same_answer(&new.outcome, &old.outcome)
        }
        Some(_) => false,
    }
}

/// Calls are written `name(arguments)`. A result whose arguments are unknown matches none.
fn is_same_call(new: &str, old: &str) -> bool {
    let parts = |call: &str| {
        let (name, arguments) = call.strip_suffix(')')?.split_once('(')?;
        Some((
            name.to_owned(),
            serde_json::from_str(arguments).unwrap_or_else(|_| Value::from(arguments)),
        ))
    };
    parts(new).is_some() && parts(new) == parts(old)
}

/// Whether two results are the same answer with other values in it. An error is not, and nor is
/// another record or another message.
fn is_same_answer(new: &str, old: &str) -> bool {
    if new.starts_with('{') && old.starts_with('{') {
        let (new, old) = (fields(new), fields(old));
        let is_update = |((key, value), (old_key, old_value)): (&(&str, &str), &(&str, &str))| {
            let names_record = ["id", "url"].iter().any(|name| key.to_lowercase().ends_with(name));
            key == old_key
                && (value == old_value || (is_brief(value) && is_brief(old_value) && !names_record))
        };
        return !old.is_empty() && new.len() == old.len() && new.iter().zip(&old).all(is_update);
    }
    let is_value = |text: &str| is_brief(text) && !text.starts_with(['{', '[']);
    let [words, old_words] = [new, old].map(|text| text.split_whitespace().collect::<Vec<_>>());
    let mut changed = words.iter().zip(&old_words).filter(|(word, old)| word != old);
    // In a sentence, another number may be another record, as in "Created ticket 8".
    let is_state = changed.next().is_none_or(|(word, _)| !word.contains(char::is_numeric))
        && changed.next().is_none();
    let is_sentence = words.len() == old_words.len() && words.len() > BRIEF_WORDS;
    new == old
        || (is_value(new) && is_value(old) && words.len() == old_words.len())
        || (is_sentence && is_state)
}

fn is_brief(value: &str) -> bool {
    value.split_whitespace().count() <= BRIEF_WORDS
}

/// The first keys in some JSON, which may be cut short, each with the text up to the next.
fn fields(json: &str) -> Vec<(&str, &str)> {
    let parts: Vec<&str> = json.splitn(65, "\":").collect();
    let mut fields = Vec::new();
    for (index, pair) in parts.windows(2).enumerate() {
        let key = pair[0].rsplit('"').next().unwrap_or_default();
        let is_last = index + 2 == parts.len();
        let value =
            pair[1].rsplit_once('"').filter(|_| !is_last).map_or(pair[1], |(value, _)| value);
        fields.push((key, value.trim()));
    }
    fields
}
