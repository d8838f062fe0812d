//! Typed access to a JSON object or to GGUF metadata, with errors that name the file and the key.

use std::fmt::Display;
use std::path::Path;

use serde_json::{Map, Value};

use crate::Token;
use crate::error::{Error, Result};

/// Over the size of any real configuration, index or tokenizer.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// A text file's content, without a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let metadata = path.metadata().map_err(|cause| Error::io(path, cause))?;
    // Opening a pipe would block.
    if !metadata.is_file() {
        return Err(Error::invalid(path.display(), "expected a regular file"));
    }
    if metadata.len() > MAX_TEXT_BYTES {
        let cause =
            format!("expected at most {MAX_TEXT_BYTES} bytes of text, found {}", metadata.len());
        return Err(Error::invalid(path.display(), cause));
    }
    let bytes = std::fs::read(path).map_err(|cause| Error::io(path, cause))?;
    let text = str::from_utf8(&bytes).map_err(|cause| Error::invalid(path.display(), cause))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// A kind of value that a field can be asked for.
pub trait Field<'a>: Sized {
    /// What an error calls this kind.
    const EXPECTED: &'static str;

    /// None if the value is of another kind.
    fn read(value: &'a Value) -> Option<Self>;
}

impl Field<'_> for usize {
    const EXPECTED: &'static str = "a whole number";

    fn read(value: &Value) -> Option<Self> {
        value.as_u64()?.try_into().ok()
    }
}

impl Field<'_> for f64 {
    const EXPECTED: &'static str = "a finite number";

    fn read(value: &Value) -> Option<Self> {
        value.as_f64()
    }
}

impl Field<'_> for bool {
    const EXPECTED: &'static str = "true or false";

    fn read(value: &Value) -> Option<Self> {
        value.as_bool()
    }
}

impl<'a> Field<'a> for &'a str {
    const EXPECTED: &'static str = "a string";

    fn read(value: &'a Value) -> Option<Self> {
        value.as_str()
    }
}

impl<'a> Field<'a> for &'a Map<String, Value> {
    const EXPECTED: &'static str = "an object";

    fn read(value: &'a Value) -> Option<Self> {
        value.as_object()
    }
}

impl<'a> Field<'a> for &'a [Value] {
    const EXPECTED: &'static str = "a list";

    fn read(value: &'a Value) -> Option<Self> {
        value.as_array().map(Vec::as_slice)
    }
}

/// Named values from one file. A null counts as absent.
pub struct Fields {
    file: String,
    /// What goes before a key to give its full name.
    prefix: String,
    map: Map<String, Value>,
}

impl Fields {
    /// `file` is the name that errors give.
    pub fn new(file: impl Display, map: Map<String, Value>) -> Self {
        Self { file: file.to_string(), prefix: String::new(), map }
    }

    /// Reads a file that holds one JSON object.
    pub fn from_json(path: &Path) -> Result<Self> {
        let map = serde_json::from_str(&read_text(path)?).map_err(|cause| {
            Error::invalid(path.display(), format!("expected a JSON object: {cause}"))
        })?;
        Ok(Self::new(path.display(), map))
    }

    /// Has no fields if there is no such file.
    pub fn from_optional_json(path: &Path) -> Result<Self> {
        if path.exists() {
            Self::from_json(path)
        } else {
            Ok(Self::new(path.display(), Map::new()))
        }
    }

    /// The file's name.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// The object under a key.
    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let map: Option<&Map<String, Value>> = self.get(key)?;
        Ok(map.map(|map| self.child(key, map.clone())))
    }

    /// The fields whose keys begin with `name` and a dot, under the rest of their keys.
    pub fn namespace(&self, name: &str) -> Self {
        let members = self.map.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix(name)?.strip_prefix('.')?.to_owned(), value.clone()))
        });
        self.child(name, members.collect())
    }

    fn child(&self, name: &str, map: Map<String, Value>) -> Self {
        Self { file: self.file.clone(), prefix: format!("{}{name}.", self.prefix), map }
    }

    /// Whether the key is there, even as a null.
    pub fn contains(&self, key: &str) -> bool {
        self.map.contains_key(key)
    }

    /// A value of any kind.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.map.get(key).filter(|value| !value.is_null())
    }

    /// An optional value. One of another kind is an error.
    pub fn get<'a, T: Field<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.value(key).map(|value| self.read(key, value)).transpose()
    }

    /// A value that must be there.
    pub fn require<'a, T: Field<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.invalid(key, "is missing"))
    }

    /// A list whose items are all of one kind.
    pub fn list<'a, T: Field<'a>>(&'a self, key: &str) -> Result<Option<Vec<T>>> {
        let Some(items) = self.get::<&[Value]>(key)? else { return Ok(None) };
        items.iter().map(|item| self.read(key, item)).collect::<Result<Vec<T>>>().map(Some)
    }

    /// A number above 0. Without a default, it is required.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        match self.get::<f64>(key)?.or(default) {
            Some(number) if number > 0.0 => Ok(number),
            Some(number) => Err(self.invalid(key, format!("should be above 0, found {number}"))),
            None => Err(self.invalid(key, "is missing")),
        }
    }

    /// One token id or a list of them. Converters write -1 and the like for "none".
    pub fn tokens(&self, key: &str) -> Vec<Token> {
        let values: &[Value] = match self.value(key) {
            Some(Value::Array(items)) => items,
            Some(value) => std::slice::from_ref(value),
            None => &[],
        };
        values.iter().filter_map(|value| Token::try_from(value.as_u64()?).ok()).collect()
    }

    fn read<'a, T: Field<'a>>(&self, key: &str, value: &'a Value) -> Result<T> {
        T::read(value).ok_or_else(|| {
            let found = value.to_string();
            self.invalid(key, format!("should hold {}, found {found:.60}", T::EXPECTED))
        })
    }

    /// `complaint` continues a sentence that begins with the key.
    pub fn invalid(&self, key: &str, complaint: impl Display) -> Error {
        Error::invalid(&self.file, format!("`{}{key}` {complaint}", self.prefix))
    }

    /// Refuses the key's value, and says what would do.
    pub fn unsupported(&self, key: &str, expected: impl Display) -> Error {
        let found = self.map.get(key).unwrap_or(&Value::Null).to_string();
        Error::unsupported(
            &self.file,
            format!("`{}{key}` {found:.60}; expected {expected}", self.prefix),
        )
    }
}
