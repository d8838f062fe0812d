//! Settings that are more than a number or a string.

use serde::{Deserialize, Serialize};

/// `model.device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Device {
    /// The first GPU that can run the model, or else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this ordinal.
    Cuda(usize),
}

impl TryFrom<String> for Device {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => match text.strip_prefix("cuda:").map(str::parse) {
                Some(Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
                _ => Err(format!("expected auto, cpu, cuda or cuda:N, found `{text}`")),
            },
        }
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        match device {
            Device::Auto => "auto".into(),
            Device::Cpu => "cpu".into(),
            Device::Cuda(ordinal) => format!("cuda:{ordinal}"),
        }
    }
}

/// One GPU's part of `model.device_map`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shard {
    /// A GPU.
    pub device: Device,
    /// How many layers it runs, following those of the one before.
    pub layers: usize,
}

/// `hooks.device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HooksDevice {
    /// Beside the model; on a GPU, inside its graph.
    Model,
    /// On the CPU, between steps.
    Cpu,
}

/// `model.precision`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Quantised products, and KV in FP16.
    Fast,
    /// F32 throughout, on the CPU.
    F32,
}

/// The field of a chat completion that holds its reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReasoningField {
    /// Each of the two.
    Both,
    /// `reasoning`.
    Reasoning,
    /// `reasoning_content`.
    ReasoningContent,
}

/// `server.log_format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    /// One object a line.
    Json,
    /// For people.
    Text,
}

/// An optional matrix type, written as its name.
pub(super) mod dtype {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use ws_model::DType;

    pub fn serialize<S: Serializer>(dtype: &Option<DType>, to: S) -> Result<S::Ok, S::Error> {
        dtype.map(|dtype| dtype.name()).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<DType>, D::Error> {
        let name = Option::<String>::deserialize(from)?;
        name.map(|name| name.parse::<DType>().map_err(D::Error::custom)).transpose()
    }
}

/// A timeout, written in seconds.
pub(super) mod seconds {
    use std::time::Duration;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    /// A week. A deadline this far off cannot overflow a clock.
    const LONGEST: f64 = 604_800.0;

    pub fn serialize<S: Serializer>(timeout: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_f64(timeout.as_secs_f64())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        let seconds = f64::deserialize(from)?;
        if (0.001..=LONGEST).contains(&seconds) {
            return Ok(Duration::from_secs_f64(seconds));
        }
        Err(D::Error::custom(format!("expected 0.001 to {LONGEST} seconds, found {seconds}")))
    }
}
