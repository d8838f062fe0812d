//! A request's JSON object, read field by field so that every error names its field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use ws_core::Token;
use ws_core::files::json::{MAX_VALUES, depth_and_values, mend_surrogates};

use super::error::ApiError;

/// The deepest nesting of arrays and objects in a body.
const MAX_DEPTH: usize = 64;
/// Below this, a float holds every integer.
const EXACT_INTEGERS: f64 = (1_u64 << 53) as f64;

/// The fields of an object that have not been read yet. Null equals absent.
pub struct Fields {
    /// The object's own path with a final dot; empty for the body.
    prefix: String,
    unread: Map<String, Value>,
}

impl Fields {
    /// Parses a request's body.
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        check_shape(body)?;
        match serde_json::from_slice(&mend_surrogates(body)) {
            Ok(Value::Object(unread)) => Ok(Self { prefix: String::new(), unread }),
            Ok(_) => Err(ApiError::malformed("the body must be a JSON object")),
            Err(error) => Err(ApiError::malformed(format!("the body is not valid JSON: {error}"))),
        }
    }

    /// Reads an object that was found at `path`.
    pub fn at(path: &str, value: Value) -> Result<Self, ApiError> {
        match value {
            Value::Object(unread) => Ok(Self { prefix: format!("{path}."), unread }),
            other => {
                Err(ApiError::invalid(path, format!("expected an object, found {}", kind(&other))))
            }
        }
    }

    /// The full path of one of this object's fields.
    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// An error about one of this object's fields.
    pub fn invalid(&self, name: &str, problem: impl Display) -> ApiError {
        ApiError::invalid(self.path(name), problem)
    }

    /// Looks at a field and leaves it unread.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.unread.get(name).filter(|value| !value.is_null())
    }

    /// Takes a field as it is.
    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.unread.swap_remove(name).filter(|value| !value.is_null())
    }

    /// Takes an optional field.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        self.value(name).map(|value| decode(&self.path(name), integral(value))).transpose()
    }

    /// Takes a field that must be there.
    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        self.take(name)?.ok_or_else(|| self.missing(name))
    }

    /// The error for a required field that is absent.
    pub fn missing(&self, name: &str) -> ApiError {
        self.invalid(name, "this field is required").with_code("missing_required_parameter")
    }

    /// Takes a boolean that is false when absent.
    pub fn flag(&mut self, name: &str) -> Result<bool, ApiError> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    /// Takes an optional number that must lie in `range`.
    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take::<T>(name)? {
            Some(found) if !range.contains(&found) => {
                let (low, high) = range.into_inner();
                Err(self.invalid(name, format!("expected {low} to {high}, found {found}")))
            }
            found => Ok(found),
        }
    }

    /// Takes an optional object.
    pub fn object(&mut self, name: &str) -> Result<Option<Self>, ApiError> {
        self.value(name).map(|value| Self::at(&self.path(name), value)).transpose()
    }

    /// Takes an optional object as a struct, which serde alone would also fill from an array.
    pub fn object_as<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let object = self.object(name)?;
        object.map(|object| decode(&self.path(name), Value::Object(object.unread))).transpose()
    }

    /// Takes an object that must be there.
    pub fn require_object(&mut self, name: &str) -> Result<Self, ApiError> {
        self.object(name)?.ok_or_else(|| self.missing(name))
    }

    /// Takes an array of objects, which is empty when absent.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>, ApiError> {
        let path = self.path(name);
        match self.value(name) {
            None => Ok(Vec::new()),
            Some(Value::Array(items)) => (items.into_iter().enumerate())
                .map(|(index, item)| Self::at(&format!("{path}[{index}]"), item))
                .collect(),
            Some(other) => {
                Err(ApiError::invalid(path, format!("expected an array, found {}", kind(&other))))
            }
        }
    }

    /// The fields that nothing has read, without the null ones.
    pub fn into_unread(self) -> impl Iterator<Item = (String, Value)> {
        self.unread.into_iter().filter(|(_, value)| !value.is_null())
    }
}

/// Turns `40.0` into `40`, as JSON Schema counts it: a client's settings are often all floats.
fn integral(value: Value) -> Value {
    match value.as_f64() {
        Some(number) if number.fract() == 0.0 && number.abs() < EXACT_INTEGERS => {
            Value::from(number as i64)
        }
        _ => value,
    }
}

/// Deserialises a value that was found at `path`; an error names the innermost field at fault.
pub fn decode<T: DeserializeOwned>(path: &str, value: Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let param = match error.path().to_string() {
            inner if inner == "." => path.to_owned(),
            inner if inner.starts_with('[') => format!("{path}{inner}"),
            inner => format!("{path}.{inner}"),
        };
        ApiError::invalid(param, error.inner())
    })
}

/// Refuses a field that holds more than `limit` of `unit`.
pub fn at_most(path: &str, found: usize, limit: usize, unit: &str) -> Result<(), ApiError> {
    if found <= limit {
        return Ok(());
    }
    Err(ApiError::invalid(path, format!("expected at most {limit} {unit}, found {found}")))
}

/// Refuses a token that the vocabulary does not have.
pub fn check_tokens(path: &str, tokens: &[Token], vocab_size: usize) -> Result<(), ApiError> {
    match tokens.iter().find(|&&token| token as usize >= vocab_size) {
        Some(token) => Err(ApiError::invalid(
            path,
            format!("expected token ids below {vocab_size}, found {token}"),
        )),
        None => Ok(()),
    }
}

/// A value's JSON type, for messages.
pub fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "an array",
        Value::Object(_) => "an object",
    }
}

/// Bounds a body's nesting and size before any of it is allocated.
fn check_shape(body: &[u8]) -> Result<(), ApiError> {
    let (depth, values) = depth_and_values(body);
    if depth > MAX_DEPTH {
        return Err(ApiError::malformed(format!("the body nests over {MAX_DEPTH} levels deep")));
    }
    if values > MAX_VALUES {
        let message = format!("expected at most {MAX_VALUES} values in the body, found {values}");
        return Err(ApiError::too_large(message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use ws_runtime::config::extra::Extra;

    use super::*;

    fn fields(body: &str) -> Fields {
        Fields::parse(body.as_bytes()).unwrap()
    }

    #[test]
    fn null_equals_absent() {
        assert_eq!(fields(r#"{"n": null}"#).within("n", 1..=4_usize).unwrap(), None);
    }

    #[test]
    fn an_error_names_the_innermost_field() {
        let mut body =
            fields(r#"{"extra": {"hooks": {"nvirt": "x"}}, "ids": [1, "x"], "list": [{}]}"#);
        assert_eq!(body.take::<Extra>("extra").unwrap_err().param(), Some("extra.hooks.nvirt"));
        assert_eq!(body.take::<Vec<u32>>("ids").unwrap_err().param(), Some("ids[1]"));
        let error = body.objects("list").unwrap()[0].require::<String>("role").unwrap_err();
        assert_eq!(error.param(), Some("list[0].role"));
    }

    #[test]
    fn deep_nesting_is_refused_unless_it_is_inside_a_string() {
        let nest = "[".repeat(MAX_DEPTH) + &"]".repeat(MAX_DEPTH);
        assert!(Fields::parse(format!(r#"{{"a": {nest}}}"#).as_bytes()).is_err());
        assert!(Fields::parse(format!(r#"{{"a": "\"{nest}"}}"#).as_bytes()).is_ok());
    }
}
