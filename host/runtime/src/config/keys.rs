//! Settings as a tree of dotted keys.
//!
//! The serialised defaults are the list of known keys. A map that is empty there, such as
//! `profiles`, takes any key.

use serde_json::{Map, Value};

/// What is wrong with one key.
#[derive(Debug, thiserror::Error)]
#[error("{key}: {cause}")]
pub(super) struct Problem {
    pub key: String,
    pub cause: String,
}

impl Problem {
    pub fn new(key: impl Into<String>, cause: impl ToString) -> Self {
        Self { key: key.into(), cause: cause.to_string() }
    }
}

fn child(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") }
}

/// Whether `key` is `section` or lies within it.
pub(super) fn is_within(key: &str, section: &str) -> bool {
    key.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The value at a dotted key.
pub(super) fn get<'a>(tree: &'a Value, key: &str) -> Option<&'a Value> {
    key.split('.').try_fold(tree, |node, name| node.get(name))
}

/// Replaces the value at a dotted key, making maps on the way to it.
pub(super) fn set(tree: &mut Value, key: &str, value: Value) {
    let mut node = tree;
    for name in key.split('.') {
        if !node.is_object() {
            *node = Value::Object(Map::new());
        }
        node = &mut node[name];
    }
    *node = value;
}

/// Every key below `parent`, each section before its contents.
pub(super) fn list(tree: &Value, parent: &str) -> Vec<String> {
    let mut keys = Vec::new();
    for (name, value) in tree.as_object().into_iter().flatten() {
        let key = child(parent, name);
        let below = list(value, &key);
        keys.push(key);
        keys.extend(below);
    }
    keys
}

/// Refuses unknown keys, and drops the null ones so that they take their defaults.
pub(super) fn check(settings: &mut Value, defaults: &Value) -> Result<(), Problem> {
    check_section(settings, defaults, "").map_err(|key| {
        let cause = match nearest(&key, &list(defaults, "")) {
            Some(known) if *known == key => "in a file, write it as nested sections".to_owned(),
            Some(known) => format!("unknown key; the nearest known one is {known}"),
            None => "unknown key".to_owned(),
        };
        Problem::new(key, cause)
    })
}

fn check_section(settings: &mut Value, defaults: &Value, parent: &str) -> Result<(), String> {
    let known = defaults.as_object().filter(|known| !known.is_empty());
    let (Some(settings), Some(known)) = (settings.as_object_mut(), known) else { return Ok(()) };
    for (name, value) in settings.iter_mut() {
        let key = child(parent, name);
        match known.get(name) {
            Some(defaults) => check_section(value, defaults, &key)?,
            None => return Err(key),
        }
    }
    settings.retain(|_, value| !value.is_null());
    Ok(())
}

/// A key of the same name in another section, or else the one that is spelt most alike.
fn nearest<'a>(key: &str, known: &'a [String]) -> Option<&'a String> {
    let likeness = |other: &str| strsim::normalized_damerau_levenshtein(key, other);
    let misplaced = known.iter().find(|other| other.rsplit('.').next() == key.rsplit('.').next());
    misplaced.or_else(|| known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))))
}
