//! The numbers, strings and arrays in a GGUF header.

use serde_json::Value;

/// Larger than any real header, most of which is the vocabulary.
const MAX_HEADER_BYTES: usize = 256 << 20;
/// Items in all arrays together. An item takes more room in memory than in the file.
const MAX_ITEMS: usize = 4 << 20;
const MAX_NESTING: usize = 4;

/// A result whose error lacks the file and the key, which the caller adds.
pub(super) type Parsed<T> = Result<T, String>;

/// Reads forward, and checks every length before it is used.
pub(super) struct Cursor<'a> {
    file: &'a [u8],
    position: usize,
    items_left: usize,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(file: &'a [u8]) -> Self {
        Self { file, position: 0, items_left: MAX_ITEMS }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    fn take(&mut self, len: usize) -> Parsed<&'a [u8]> {
        let (file, start) = (self.file, self.position);
        let left = file.len() - start;
        if len > left {
            return Err(format!(
                "truncated or damaged: expected {len} bytes at offset {start}, found {left}"
            ));
        }
        if start + len > MAX_HEADER_BYTES {
            return Err(format!("the header runs past its limit of {MAX_HEADER_BYTES} bytes"));
        }
        self.position += len;
        Ok(&file[start..start + len])
    }

    pub(super) fn bytes<const LEN: usize>(&mut self) -> Parsed<[u8; LEN]> {
        let mut bytes = [0; LEN];
        bytes.copy_from_slice(self.take(LEN)?);
        Ok(bytes)
    }

    pub(super) fn u32(&mut self) -> Parsed<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    /// A 64-bit size, count or offset.
    pub(super) fn size(&mut self) -> Parsed<usize> {
        let size = u64::from_le_bytes(self.bytes()?);
        usize::try_from(size).map_err(|_| format!("the size {size} is too large"))
    }

    /// The number of things that follow, each of which takes at least a byte.
    pub(super) fn count(&mut self, things: &str, limit: usize) -> Parsed<usize> {
        let count = self.size()?;
        let left = self.file.len() - self.position;
        if count > limit {
            Err(format!(
                "the count of {things} is too large: expected at most {limit}, found {count}"
            ))
        } else if count > left {
            Err(format!(
                "truncated or damaged: a count of {count} {things}, with {left} bytes left"
            ))
        } else {
            Ok(count)
        }
    }

    pub(super) fn string(&mut self) -> Parsed<String> {
        let len = self.size()?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    /// A type id and a value of that type.
    pub(super) fn value(&mut self) -> Parsed<Value> {
        let kind = self.u32()?;
        self.value_of(kind, 0)
    }

    fn value_of(&mut self, kind: u32, nesting: usize) -> Parsed<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(u8::from_le_bytes(self.bytes()?) != 0),
            8 => Value::String(self.string()?),
            9 => self.array(nesting + 1)?,
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(format!("expected a value type from 0 to 12, found {kind}")),
        })
    }

    fn array(&mut self, nesting: usize) -> Parsed<Value> {
        if nesting > MAX_NESTING {
            return Err(format!("arrays are nested over {MAX_NESTING} deep"));
        }
        let kind = self.u32()?;
        let count = self.count("array items", self.items_left)?;
        self.items_left -= count;
        let items: Parsed<Vec<Value>> = (0..count).map(|_| self.value_of(kind, nesting)).collect();
        items.map(Value::Array)
    }
}

/// Keeps a non-finite number as a string, because JSON's null would look like an absent key.
fn float(number: f64) -> Value {
    if number.is_finite() { Value::from(number) } else { Value::String(number.to_string()) }
}
