//! Times, which are seconds since 1970, and their dates, which are in UTC.

use std::ops::RangeInclusive;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

/// From the year 1 to 5138. A larger number must be in milliseconds, as which it is after 1973.
const RANGE: RangeInclusive<i64> = -62_135_596_800..=100_000_000_000;

/// The present.
pub fn now() -> i64 {
    Utc::now().timestamp()
}

/// As `2024-03-05`.
pub fn date(time: i64) -> String {
    DateTime::from_timestamp(time, 0)
        .map_or_else(|| time.to_string(), |time| time.date_naive().to_string())
}

/// A time that is read from a number of seconds, or from RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Timestamp(pub i64);

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(from)?;
        let expected = match seconds(&value) {
            Some(time) if RANGE.contains(&time) => return Ok(Self(time)),
            Some(_) => "a time in the years 1 to 5138, and seconds, not milliseconds",
            None => "Unix seconds, or a time with its zone such as 2024-03-05T12:00:00Z",
        };
        Err(de::Error::custom(format!("expected {expected}, found {:.60}", value.to_string())))
    }
}

fn seconds(value: &Value) -> Option<i64> {
    let Some(text) = value.as_str().map(str::trim) else {
        return value.as_f64().map(|seconds| seconds.floor() as i64);
    };
    // A shorter string of digits is more likely a date, as in "20240305".
    if let Some(seconds) =
        text.parse().ok().filter(|seconds: &f64| seconds.is_finite() && *seconds >= 1e8)
    {
        return Some(seconds.floor() as i64);
    }
    let spaced = text.to_uppercase().replacen('T', " ", 1);
    DateTime::parse_from_str(&spaced, "%F %T%.f%#z").ok().map(|time| time.timestamp())
}
