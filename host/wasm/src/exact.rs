//! Floats and bytes that survive a round trip through JSON exactly.

use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An `f32` that is compared by its bits, with every NaN alike.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Float(#[serde(with = "float")] pub f32);

impl PartialEq for Float {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits() || (self.0.is_nan() && other.0.is_nan())
    }
}

impl Float {
    pub fn wrap_all(values: Vec<f32>) -> Vec<Self> {
        values.into_iter().map(Self).collect()
    }

    pub fn unwrap_all(values: Vec<Self>) -> Vec<f32> {
        values.into_iter().map(|value| value.0).collect()
    }
}

/// A finite `f32` is written as the `f64` that it equals, which survives a parser that is off in
/// the last place. The others, which JSON lacks, are strings.
pub(crate) mod float {
    use serde::de::Error as _;
    use serde::{Deserialize, Deserializer, Serializer};

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written {
        Number(f64),
        Name(String),
    }

    pub fn serialize<S: Serializer>(value: &f32, serializer: S) -> Result<S::Ok, S::Error> {
        if value.is_finite() {
            serializer.serialize_f64(f64::from(*value))
        } else {
            serializer.collect_str(value)
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
        match Written::deserialize(deserializer)? {
            Written::Number(value) => Ok(value as f32),
            Written::Name(name) => name.parse().map_err(D::Error::custom),
        }
    }
}

/// Bytes, written in hex.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Hex(pub Arc<[u8]>);

impl std::fmt::Display for Hex {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|byte| write!(formatter, "{byte:02x}"))
    }
}

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Hex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let byte = |at: usize| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
        let bytes: Option<Arc<[u8]>> = (0..text.len()).step_by(2).map(byte).collect();
        bytes.map(Self).ok_or_else(|| D::Error::custom("expected pairs of hex digits"))
    }
}

#[cfg(test)]
mod tests {
    use super::{Float, Hex};

    #[test]
    fn every_sort_of_float_survives_json() {
        let special = [-0.0, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::NAN];
        let spread = (0..=u32::MAX).step_by(65_521).map(f32::from_bits);
        let floats: Vec<_> = spread.chain(special).map(Float).collect();
        let json = serde_json::to_string(&floats).unwrap();
        assert_eq!(serde_json::from_str::<Vec<Float>>(&json).unwrap(), floats);
    }

    #[test]
    fn bytes_survive_json_and_half_a_byte_is_refused() {
        let bytes = Hex((0..=255).collect());
        let json = serde_json::to_string(&bytes).unwrap();
        assert_eq!(serde_json::from_str::<Hex>(&json).unwrap(), bytes);
        assert!(serde_json::from_str::<Hex>("\"abc\"").is_err());
    }
}
