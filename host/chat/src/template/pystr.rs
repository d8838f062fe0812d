//! Values spelt as Python's `str` spells them, where minijinja's spelling differs.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::pyjson::float;

pub(super) fn of(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq => {
            format!("[{}]", items().map(|it| repr(&it)).collect::<Vec<_>>().join(", "))
        }
        ValueKind::Map => {
            let member = |key: Value| {
                format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()))
            };
            format!("{{{}}}", items().map(member).collect::<Vec<_>>().join(", "))
        }
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float)
        }
        _ => value.to_string(),
    }
}

/// A value inside a list or a dictionary.
fn repr(value: &Value) -> String {
    let Some(text) = value.as_str() else { return of(value) };
    let text =
        text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r").replace('\t', r"\t");
    if text.contains('\'') && !text.contains('"') {
        format!("\"{text}\"")
    } else {
        format!("'{}'", text.replace('\'', r"\'"))
    }
}
