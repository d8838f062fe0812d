//! A request's `extra`: the guests that it runs under, and what the reply reports about them.

use std::fmt;

use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::{Map, Value};

/// The most recalled tokens that a request may let into its prompt.
const MAX_MEMORY_PROMPT_TOKENS: u32 = 200;

/// The `extra` of a request or of a profile. Unknown keys are refused, and null equals absent.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Extra {
    /// Decides what happens around each token.
    pub controller: Option<GuestChoice>,
    /// Decides how strongly the adapter writes.
    pub gate: Option<GuestChoice>,
    /// Decides what is remembered.
    pub memory_policy: Option<GuestChoice>,
    /// Which hooks run.
    pub hooks: Option<Hooks>,
    /// The memory to use.
    pub memory: Option<Memory>,
    /// Whether the reply lists every step.
    pub trace: Option<bool>,
    /// Whether the reply holds a recording of each guest's run.
    pub record: Option<bool>,
}

impl Extra {
    /// Fills what is absent here from a profile. A guest is taken whole, with its options.
    pub fn over(self, profile: Self) -> Self {
        let hooks = match (self.hooks, profile.hooks) {
            (Some(own), Some(base)) => Some(Hooks { gate: own.gate.or(base.gate), ..own }),
            (own, base) => own.or(base),
        };
        Self {
            controller: self.controller.or(profile.controller),
            gate: self.gate.or(profile.gate),
            memory_policy: self.memory_policy.or(profile.memory_policy),
            hooks,
            memory: self.memory.or(profile.memory),
            trace: self.trace.or(profile.trace),
            record: self.record.or(profile.record),
        }
    }
}

/// A guest, written as `"NAME"` or as `{"name": "NAME", "options": {...}}`.
#[derive(Clone, Debug)]
pub struct GuestChoice {
    /// Its name in the registry.
    pub name: String,
    /// What its `start` is given.
    pub options: Map<String, Value>,
}

impl GuestChoice {
    /// That guest, with no options.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), options: Map::new() }
    }
}

impl<'de> Deserialize<'de> for GuestChoice {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Fields {
            name: String,
            options: Option<Map<String, Value>>,
        }

        struct NameOrFields;

        impl<'de> Visitor<'de> for NameOrFields {
            type Value = GuestChoice;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a guest's name, or an object with `name` and `options`")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<GuestChoice, E> {
                Ok(GuestChoice::named(name))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<GuestChoice, A::Error> {
                let Fields { name, options } =
                    Fields::deserialize(MapAccessDeserializer::new(map))?;
                Ok(GuestChoice { name, options: options.unwrap_or_default() })
            }
        }

        deserializer.deserialize_any(NameOrFields)
    }
}

/// `extra.hooks`, written as a boolean or as an object of switches.
#[derive(Clone, Copy, Debug)]
pub struct Hooks {
    /// False runs the plain model, with no guest.
    pub enabled: bool,
    /// False runs no gate.
    pub gate: Option<bool>,
}

impl<'de> Deserialize<'de> for Hooks {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// The switches of the workspace are checked for their types, and switch nothing.
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Switches {
            gate: Option<bool>,
            #[serde(rename = "kv_append")]
            _kv_append: Option<bool>,
            #[serde(rename = "residual_delta")]
            _residual_delta: Option<bool>,
            #[serde(rename = "probes")]
            _probes: Option<bool>,
            #[serde(rename = "nvirt")]
            _nvirt: Option<u16>,
        }

        struct FlagOrSwitches;

        impl<'de> Visitor<'de> for FlagOrSwitches {
            type Value = Hooks;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a boolean, or an object of switches")
            }

            fn visit_bool<E: de::Error>(self, enabled: bool) -> Result<Hooks, E> {
                Ok(Hooks { enabled, gate: None })
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Hooks, A::Error> {
                let switches = Switches::deserialize(MapAccessDeserializer::new(map))?;
                Ok(Hooks { enabled: true, gate: switches.gate })
            }
        }

        deserializer.deserialize_any(FlagOrSwitches)
    }
}

/// `extra.memory`. Without a namespace, it asks for nothing.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Memory {
    /// Naming one is refused.
    pub namespace: Option<String>,
    #[serde(rename = "recall")]
    _recall: Option<bool>,
    #[serde(rename = "write")]
    _write: Option<bool>,
    #[serde(rename = "top_k")]
    _top_k: Option<u32>,
    #[serde(rename = "prompt_tokens", default, deserialize_with = "prompt_tokens")]
    _prompt_tokens: Option<u32>,
}

fn prompt_tokens<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    match Option::<u32>::deserialize(deserializer)? {
        Some(count) if count > MAX_MEMORY_PROMPT_TOKENS => Err(de::Error::custom(format!(
            "expected at most {MAX_MEMORY_PROMPT_TOKENS}, found {count}"
        ))),
        count => Ok(count),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn extra(value: Value) -> Extra {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn a_requests_guest_replaces_the_profiles_with_its_options() {
        let profile =
            extra(json!({"controller": {"name": "a", "options": {"x": 1}}, "trace": true}));
        let merged = extra(json!({"controller": "b", "trace": null})).over(profile);
        let controller = merged.controller.unwrap();
        assert_eq!((controller.name.as_str(), controller.options.len()), ("b", 0));
        assert_eq!(merged.trace, Some(true));
    }

    #[test]
    fn a_misspelt_switch_is_refused_by_name() {
        let error = serde_json::from_value::<Extra>(json!({"hooks": {"probe": true}})).unwrap_err();
        assert!(error.to_string().contains("unknown field `probe`"), "{error}");
    }
}
