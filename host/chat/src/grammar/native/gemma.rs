//! Gemma 4's arguments: JSON with bare keys, and with a marker on each side of a raw string.

use std::collections::HashMap;
use std::ptr;

use serde_json::Value;

use super::shape::{ANY, Shape, lengths, properties, times};
use super::{Rules, bounded_number, scalar, strings};
use crate::grammar::lark::literal;
use crate::reply::{GEMMA_QUOTE, Types};

const MAX_DEPTH: usize = 64;
/// What a key cannot hold unless it is quoted.
const PUNCTUATION: [char; 7] = [':', ',', '{', '}', '[', ']', '"'];
/// A key that needs no quotes.
const KEY: &str = r#"/[^:,{}\[\]"\s]+( [^:,{}\[\]"\s]+)*/"#;

pub(super) fn arguments(rules: &mut Rules<'_>) -> Option<String> {
    let root = rules.root_object()?;
    Writer { rules, containers: HashMap::new() }.shape(Shape::Typed("object", root), 0)
}

struct Writer<'a, 'b> {
    rules: &'b mut Rules<'a>,
    /// The rule for each schema's arrays and objects, so that a schema can refer to itself.
    containers: HashMap<(*const Value, Types), String>,
}

impl<'a> Writer<'a, '_> {
    fn value(&mut self, schema: &'a Value, depth: usize) -> Option<String> {
        let shapes = self.rules.shapes(schema).filter(|_| depth < MAX_DEPTH)?;
        let options = shapes.into_iter().map(|shape| self.shape(shape, depth + 1));
        let body = options.collect::<Option<Vec<_>>>()?.join(" | ");
        Some(self.rules.add("value", &body))
    }

    fn shape(&mut self, shape: Shape<'a>, depth: usize) -> Option<String> {
        let (kind, schema) = match shape {
            Shape::Constant(value) => return Some(constant(value)),
            Shape::Typed(kind, schema) => (kind, schema),
        };
        if kind == "string" {
            return Some(quoted(&self.rules.add("STRING", &strings::text(schema)?)));
        }
        if !matches!(kind, "array" | "object") {
            return Some(bounded_number(kind, schema).unwrap_or_else(|| scalar(kind)));
        }
        let identity = (ptr::from_ref(schema), shape.types());
        if let Some(name) = self.containers.get(&identity) {
            return Some(name.clone());
        }
        let name = self.rules.name(kind);
        self.containers.insert(identity, name.clone());
        let body =
            if kind == "array" { self.array(schema, depth) } else { self.object(schema, depth) }?;
        self.rules.define(&name, &body);
        Some(name)
    }

    fn array(&mut self, schema: &'a Value, depth: usize) -> Option<String> {
        if schema.get("prefixItems").is_some() {
            return None;
        }
        let (least, most) = lengths(schema, ["minItems", "maxItems"])?;
        if most == Some(0) {
            return Some(r#""[" "]""#.to_owned());
        }
        let item = self.value(schema.get("items").unwrap_or(&ANY), depth)?;
        let more = match most {
            Some(1) => String::new(),
            _ => format!(r#"("," {item}){}"#, times(least.max(1) - 1, most.map(|most| most - 1))),
        };
        let optional = if least == 0 { "?" } else { "" };
        Some(format!(r#""[" ({item} {more}){optional} "]""#))
    }

    fn object(&mut self, schema: &'a Value, depth: usize) -> Option<String> {
        let (mut properties, other) = properties(schema)?;
        // The template sorts both the declarations and the earlier calls in this way.
        properties.sort_by_cached_key(|property| property.key.to_lowercase());
        let (mut listed, mut free_key) = (Vec::new(), KEY.to_owned());
        for property in properties {
            let value = self.value(property.schema, depth)?;
            listed.push((format!("{} {value}", key(property.key)), property.is_required));
            free_key += &format!(" & ~{}", literal(property.key));
        }
        let other = match other {
            Some(schema) => {
                let key = self.rules.add("KEY", &format!(r#"({free_key}) ":""#));
                Some(format!("{key} {}", self.value(schema, depth)?))
            }
            None => None,
        };
        Some(format!(r#""{{" {} "}}""#, self.rules.members(listed, other, r#"",""#)))
    }
}

fn quoted(text: &str) -> String {
    format!("{GEMMA_QUOTE} {text} {GEMMA_QUOTE}")
}

/// A key and its colon.
fn key(key: &str) -> String {
    if key.is_empty() || key.trim() != key || key.contains(PUNCTUATION) {
        format!(r#"{} ":""#, quoted(&literal(key)))
    } else {
        literal(&format!("{key}:"))
    }
}

fn constant(value: &Value) -> String {
    let list = |items: Vec<String>| items.join(r#" "," "#);
    match value {
        Value::String(text) => quoted(&literal(text)),
        Value::Array(items) => format!(r#""[" {} "]""#, list(items.iter().map(constant).collect())),
        Value::Object(members) => {
            let members =
                members.iter().map(|(name, it)| format!("{} {}", key(name), constant(it)));
            format!(r#""{{" {} "}}""#, list(members.collect()))
        }
        Value::Null => scalar("null"),
        _ => literal(&value.to_string()),
    }
}
