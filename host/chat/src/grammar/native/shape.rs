//! Reads a schema as alternatives, each of one type.

use std::collections::HashSet;

use serde_json::Value;

use super::{NUMBER_KEYWORDS, Rules};
use crate::reply::Types;

const MAX_DEPTH: usize = 16;
const ALL_TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
/// Keywords that stand for other schemas, or for values.
const CHOICES: [&str; 6] = ["$ref", "anyOf", "oneOf", "allOf", "enum", "const"];
/// Keywords that narrow a string, an array or an object.
const BOUNDS: [&str; 15] = [
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "items",
    "minItems",
    "maxItems",
    "prefixItems",
    "additionalItems",
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "maxProperties",
];
/// Keywords for which JSON's grammar refuses a strict schema.
const UNENFORCED: [&str; 16] = [
    "not",
    "if",
    "then",
    "else",
    "uniqueItems",
    "contains",
    "minContains",
    "maxContains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
/// A greater upper bound on a length is lowered to this.
const MAX_LENGTH: u64 = 1 << 20;

/// The schema that allows everything.
pub(super) static ANY: Value = Value::Bool(true);

#[derive(Clone, Copy)]
pub(super) enum Shape<'a> {
    Constant(&'a Value),
    /// A type's name, and the schema that narrows it.
    Typed(&'a str, &'a Value),
}

impl Shape<'_> {
    pub fn types(self) -> Types {
        match self {
            Self::Constant(value) => Types::of_json(&value.to_string()),
            Self::Typed(name, _) => Types::named(name).unwrap_or(Types::NONE),
        }
    }
}

pub(super) struct Property<'a> {
    pub key: &'a str,
    pub schema: &'a Value,
    pub is_required: bool,
}

impl<'a> Rules<'a> {
    /// At least one shape. A value fits the schema if it has any of them.
    pub(super) fn shapes(&mut self, schema: &'a Value) -> Option<Vec<Shape<'a>>> {
        self.shapes_at(schema, 0).filter(|shapes| !shapes.is_empty())
    }

    /// The schema of the arguments, if they can only be one kind of object.
    pub(super) fn root_object(&mut self) -> Option<&'a Value> {
        match self.shapes(self.root)?[..] {
            [Shape::Typed("object", schema)] => Some(schema),
            _ => None,
        }
    }

    fn shapes_at(&mut self, schema: &'a Value, depth: usize) -> Option<Vec<Shape<'a>>> {
        let has = |keyword: &&str| schema.get(keyword).is_some();
        let is_schema = schema.is_object() || *schema == ANY;
        if !is_schema || depth > MAX_DEPTH || (self.strict && UNENFORCED.iter().any(has)) {
            return None;
        }
        let names: Vec<&str> = match schema.get("type") {
            None => ALL_TYPES.to_vec(),
            Some(Value::Array(names)) => names.iter().map(Value::as_str).collect::<Option<_>>()?,
            Some(name) => vec![name.as_str()?],
        };
        if names.len() > ALL_TYPES.len() + 1 || names.iter().any(|it| Types::named(it).is_none()) {
            return None;
        }
        let mut choices = CHOICES.into_iter().filter(has);
        let Some(choice) = choices.next() else {
            return Some(names.into_iter().map(|name| Shape::Typed(name, schema)).collect());
        };
        // Keywords side by side must all hold, and a grammar has no intersection.
        if choices.next().is_some() || BOUNDS.iter().chain(&NUMBER_KEYWORDS).any(has) {
            return None;
        }
        let constants = |values: &'a [Value]| {
            let fits = |value: &&Value| names.iter().any(|name| has_type(value, name));
            Some(values.iter().filter(fits).map(Shape::Constant).collect())
        };
        match (choice, &schema[choice]) {
            ("const", value) => constants(std::slice::from_ref(value)),
            ("enum", Value::Array(values)) => constants(values),
            _ if has(&"type") => None,
            ("$ref", Value::String(reference)) => {
                let target = self.root.pointer(reference.strip_prefix('#')?)?;
                self.charge(target)?;
                self.shapes_at(target, depth + 1)
            }
            (_, Value::Array(all)) if choice == "anyOf" || all.len() == 1 => {
                let shapes = all.iter().map(|one| self.shapes_at(one, depth + 1));
                Some(shapes.collect::<Option<Vec<_>>>()?.concat())
            }
            _ => None,
        }
    }
}

fn has_type(value: &Value, name: &str) -> bool {
    match name {
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        _ => Types::named(name) == Some(Shape::Constant(value).types()),
    }
}

/// An object's listed properties, and the schema of any others if it may have them.
pub(super) fn properties(schema: &Value) -> Option<(Vec<Property<'_>>, Option<&Value>)> {
    let others = ["patternProperties", "minProperties", "maxProperties"];
    if others.iter().any(|keyword| schema.get(keyword).is_some()) {
        return None;
    }
    let mut required = HashSet::new();
    if let Some(keys) = schema.get("required") {
        required = keys.as_array()?.iter().map(Value::as_str).collect::<Option<_>>()?;
    }
    let mut listed = Vec::new();
    if let Some(given) = schema.get("properties") {
        for (key, schema) in given.as_object()? {
            listed.push(Property { key, schema, is_required: required.remove(key.as_str()) });
        }
    }
    let other = schema.get("additionalProperties").unwrap_or(&ANY);
    required.is_empty().then(|| (listed, Some(other).filter(|other| **other != false)))
}

/// The least length that these keywords allow, and the greatest.
pub(super) fn lengths(schema: &Value, [least, most]: [&str; 2]) -> Option<(u64, Option<u64>)> {
    let least = schema.get(least).map_or(Some(0), Value::as_u64)?;
    let most = match schema.get(most) {
        Some(most) => Some(most.as_u64()?.min(MAX_LENGTH)),
        None => None,
    };
    (least <= most.unwrap_or(MAX_LENGTH)).then_some((least, most))
}

/// Lark's suffix for so many of something.
pub(super) fn times(least: u64, most: Option<u64>) -> String {
    format!("{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}
