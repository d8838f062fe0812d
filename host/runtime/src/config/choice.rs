//! How a request or the config names guests.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The most guests in one list.
const MAX_CHAIN: usize = 8;

/// A guest, written as `"NAME"` or as `{"name": "NAME", "options": {...}}`.
#[derive(Clone, Debug, Serialize)]
pub struct GuestChoice {
    /// Its name in the registry.
    pub name: String,
    /// What its `start` is given.
    pub options: Map<String, Value>,
    /// Whether the operator wrote those, rather than the client.
    #[serde(skip)]
    pub from_profile: bool,
}

impl GuestChoice {
    /// That guest, with no options.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), options: Map::new(), from_profile: false }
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
                Ok(GuestChoice { name, options: options.unwrap_or_default(), from_profile: false })
            }
        }

        deserializer.deserialize_any(NameOrFields)
    }
}

/// Controllers in the order in which they run, written as one guest or as a list.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Chain(pub Vec<GuestChoice>);

impl<'de> Deserialize<'de> for Chain {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrList;

        impl<'de> Visitor<'de> for OneOrList {
            type Value = Chain;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(
                    "a guest's name, an object with `name` and `options`, or a list of those",
                )
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Chain, E> {
                GuestChoice::deserialize(StrDeserializer::new(name)).map(|one| Chain(vec![one]))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Chain, A::Error> {
                GuestChoice::deserialize(MapAccessDeserializer::new(map))
                    .map(|one| Chain(vec![one]))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Chain, A::Error> {
                let mut guests = Vec::new();
                while let Some(guest) = list.next_element()? {
                    if guests.len() == MAX_CHAIN {
                        return Err(de::Error::custom(format!(
                            "expected at most {MAX_CHAIN} guests"
                        )));
                    }
                    guests.push(guest);
                }
                Ok(Chain(guests))
            }
        }

        deserializer.deserialize_any(OneOrList)
    }
}
