//! Settings as people type them: `"1024"` for a number, `ERROR` for `error`, `yes` for `true`.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::{Error, Path, Segment};

use super::document::parse_yaml;

/// Deserialises settings. A value that its key refuses gets one more try, respelt; so a key that
/// takes any string keeps its text as it is.
pub(super) fn deserialize<T: DeserializeOwned>(
    settings: &mut Value,
) -> Result<T, Error<serde_json::Error>> {
    let mut refused: Option<Error<serde_json::Error>> = None;
    loop {
        let error = match serde_path_to_error::deserialize(&*settings) {
            Ok(read) => return Ok(read),
            Err(error) => error,
        };
        if let Some(first) =
            refused.filter(|first| first.path().to_string() == error.path().to_string())
        {
            return Err(first);
        }
        let Some(value) = find(settings, error.path()) else { return Err(error) };
        let Some(other) = respelt(value) else { return Err(error) };
        (*value, refused) = (other, Some(error));
    }
}

fn find<'a>(settings: &'a mut Value, path: &Path) -> Option<&'a mut Value> {
    path.iter().try_fold(settings, |value, segment| match segment {
        Segment::Map { key } => value.get_mut(key),
        Segment::Seq { index } => value.get_mut(index),
        Segment::Enum { .. } | Segment::Unknown => Some(value),
    })
}

fn respelt(value: &Value) -> Option<Value> {
    let plain = match value.as_str().map(|text| text.trim().to_lowercase()).as_deref() {
        Some("yes" | "on") => true.into(),
        Some("no" | "off") => false.into(),
        Some(text) => parse_yaml(text)
            .ok()
            .filter(|read| read.is_number() || read.is_boolean())
            .unwrap_or(text.into()),
        None => value.clone(),
    };
    match plain.as_f64() {
        Some(number) if plain.is_f64() && number.fract() == 0.0 => Some((number as i64).into()),
        _ => (plain != *value).then_some(plain),
    }
}
