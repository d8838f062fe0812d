//! Tells when a new episode certainly replaces a stored one.
//!
//! Nothing that a person says is ever replaced. Words cannot tell a new value from a second one, or
//! a fact from a quotation of it, and a model that reads both, dated and in order, can.

use serde_json::Value;
use ws_guest::Episode;

/// A result of no more words is a bare value, which any other bare value replaces.
const BRIEF_WORDS: usize = 4;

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

/// Whether two results answer the same question. An error does not, and nor does a call that makes
/// another record each time.
fn is_same_answer(new: &str, old: &str) -> bool {
    if old.starts_with(['{', '[']) || new.starts_with(['{', '[']) {
        let (new_fields, old_fields) = (fields(new), fields(old));
        let kept = old_fields.iter().filter(|field| new_fields.contains(field)).count();
        let keeps_records =
            old_fields.iter().all(|field| field.1.is_empty() || new_fields.contains(field));
        return new.get(..1) == old.get(..1) && keeps_records && 2 * kept >= old_fields.len();
    }
    let [new_words, old_words] = [new, old].map(|text| text.split_whitespace().count());
    old_words <= BRIEF_WORDS || 2 * new_words >= old_words
}

/// The keys in some JSON, which may be cut short, with the values of those that name a record.
fn fields(json: &str) -> Vec<(&str, &str)> {
    let field = |(end, mark): (usize, &str)| {
        let key = json[..end].rsplit('"').next().unwrap_or_default();
        let names = key == "id" || key.ends_with("_id") || key.ends_with("Id");
        let value = json[end + mark.len()..].split([',', '}']).next().unwrap_or_default();
        (key, if names { value.trim() } else { "" })
    };
    json.match_indices("\":").take(64).map(field).collect()
}
