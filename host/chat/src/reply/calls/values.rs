//! Values of arguments, for the formats that do not write them as JSON.

use std::collections::HashMap;

use serde::de::IgnoredAny;
use serde_json::Value;

/// A schema that lies deeper, by nesting or by references, is taken to allow any type.
const MAX_DEPTH: usize = 32;

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const STRING: Self = Self(1);
    pub const NULL: Self = Self(2);
    pub const BOOLEAN: Self = Self(4);
    pub const NUMBER: Self = Self(8);
    pub const ARRAY: Self = Self(16);
    pub const OBJECT: Self = Self(32);
    pub const ALL: Self = Self(63);

    /// The type that a schema calls this.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "string" => Self::STRING,
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "number" | "integer" => Self::NUMBER,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => return None,
        })
    }

    /// The type of the JSON that begins so.
    pub fn of_json(json: &str) -> Self {
        match json.trim_start().as_bytes().first() {
            Some(b'n') => Self::NULL,
            Some(b't' | b'f') => Self::BOOLEAN,
            Some(b'-' | b'0'..=b'9') => Self::NUMBER,
            Some(b'[') => Self::ARRAY,
            Some(b'{') => Self::OBJECT,
            _ => Self::STRING,
        }
    }

    /// For each property of a tool's schema, at least the types that it allows.
    pub fn of_parameters(root: &Value) -> HashMap<String, Self> {
        let mut reader = TypeReader { root, references: HashMap::new() };
        let properties = root["properties"].as_object().into_iter().flatten();
        properties.map(|(key, schema)| (key.clone(), reader.types(schema, 0))).collect()
    }

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    fn union(all: impl Iterator<Item = Self>) -> Self {
        all.fold(Self::NONE, |sum, next| Self(sum.0 | next.0))
    }
}

struct TypeReader<'a> {
    root: &'a Value,
    /// Each reference is followed once, so the work is linear in the schema's size.
    references: HashMap<&'a str, Types>,
}

impl<'a> TypeReader<'a> {
    fn types(&mut self, schema: &'a Value, depth: usize) -> Types {
        if depth > MAX_DEPTH {
            return Types::ALL;
        }
        let named = |name: &Value| name.as_str().and_then(Types::named).unwrap_or(Types::ALL);
        let of_value = |value: &Value| Types::of_json(&value.to_string());
        let mut types = Types::ALL;
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let allowed = match (keyword.as_str(), value) {
                ("type", Value::Array(names)) => Types::union(names.iter().map(named)),
                ("type", name) => named(name),
                ("enum", Value::Array(values)) => Types::union(values.iter().map(of_value)),
                ("const", value) => of_value(value),
                ("anyOf" | "oneOf" | "allOf", Value::Array(schemas)) => {
                    Types::union(schemas.iter().map(|schema| self.types(schema, depth + 1)))
                }
                ("$ref", Value::String(reference)) => self.follow(reference, depth),
                _ => continue,
            };
            types.0 &= allowed.0;
        }
        types
    }

    fn follow(&mut self, reference: &'a str, depth: usize) -> Types {
        if let Some(&types) = self.references.get(reference) {
            return types;
        }
        self.references.insert(reference, Types::ALL);
        let target = reference.strip_prefix('#').and_then(|path| self.root.pointer(path));
        let types = target.map_or(Types::ALL, |target| self.types(target, depth + 1));
        self.references.insert(reference, types);
        types
    }
}

/// The inside of a JSON string.
pub(super) fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// Bare text as JSON, if it spells a value. Templates show earlier values as Python prints them, so
/// a model may write either spelling.
pub(super) fn scalar(text: &str) -> Option<&str> {
    match text.trim() {
        "True" => Some("true"),
        "False" => Some("false"),
        "None" => Some("null"),
        json => serde_json::from_str::<IgnoredAny>(json).is_ok().then_some(json),
    }
}
