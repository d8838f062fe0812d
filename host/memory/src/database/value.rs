//! The values that statements take and give.

use std::borrow::Cow;

use crate::Error;

/// A flag is the integer 0 or 1, and a vector is a blob of little-endian F32.
#[derive(Debug)]
pub(crate) enum Value<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
    /// For [`Connection::among`](super::Connection::among).
    Ids(&'a [i64]),
}

/// A statement's parameters.
macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($crate::database::Value::from($value)),*] };
}
pub(crate) use values;

macro_rules! conversions {
    ($($from:ty => $convert:expr),+ $(,)?) => {$(
        impl<'a> From<$from> for Value<'a> {
            fn from(value: $from) -> Self {
                $convert(value)
            }
        }
    )+};
}

conversions! {
    i64 => Self::Integer,
    u32 => |count| Self::Integer(i64::from(count)),
    usize => |limit| Self::Integer(i64::try_from(limit).unwrap_or(i64::MAX)),
    bool => |flag| Self::Integer(i64::from(flag)),
    f32 => |number| Self::Real(f64::from(number)),
    &'a str => |text| Self::Text(Cow::Borrowed(text)),
    &'a String => |text: &'a String| Self::Text(text.into()),
    String => |text| Self::Text(Cow::Owned(text)),
    Vec<u8> => |bytes| Self::Blob(Cow::Owned(bytes)),
    &'a [i64] => Self::Ids,
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

pub(crate) fn to_blob(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub(crate) fn to_floats(blob: &[u8]) -> impl ExactSizeIterator<Item = f32> {
    blob.as_chunks::<4>().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

/// A type that a column can be read as.
pub(crate) trait Column: Sized {
    fn read(value: Value<'_>) -> Option<Self>;
}

macro_rules! columns {
    ($($to:ty: $pattern:pat => $read:expr),+ $(,)?) => {$(
        impl Column for $to {
            fn read(value: Value<'_>) -> Option<Self> {
                if let $pattern = value { $read } else { None }
            }
        }
    )+};
}

columns! {
    i64: Value::Integer(number) => Some(number),
    u32: Value::Integer(number) => number.try_into().ok(),
    usize: Value::Integer(number) => number.try_into().ok(),
    bool: Value::Integer(number) => Some(number != 0),
    f32: Value::Real(number) => Some(number as f32),
    String: Value::Text(text) => Some(text.into_owned()),
    [u8; 16]: Value::Blob(bytes) => (*bytes).try_into().ok(),
    Vec<f32>: Value::Blob(bytes) => Some(to_floats(&bytes).collect()),
}

impl<T: Column> Column for Option<T> {
    fn read(value: Value<'_>) -> Option<Self> {
        if matches!(value, Value::Null) { Some(None) } else { T::read(value).map(Some) }
    }
}

/// The columns of a row that have not been read yet.
pub(crate) struct Row(std::vec::IntoIter<Value<'static>>);

impl Row {
    /// Reads the next column.
    pub fn take<T: Column>(&mut self) -> Result<T, Error> {
        let damaged = || Error::Damaged(format!("expected {}", std::any::type_name::<T>()));
        self.0.next().and_then(T::read).ok_or_else(damaged)
    }
}

impl FromIterator<Value<'static>> for Row {
    fn from_iter<I: IntoIterator<Item = Value<'static>>>(values: I) -> Self {
        Self(Vec::from_iter(values).into_iter())
    }
}
