//! Qwen3-Coder's arguments: an element for each, which holds a raw string or else JSON.

use std::ptr;

use serde_json::{Value, json};

use super::shape::{ANY, Shape, properties};
use super::{Rules, bounded_number, scalar, strings};
use crate::grammar::lark::literal;
use crate::grammar::schema::compiler_options;
use crate::reply::{FUNCTION_END, PARAMETER, PARAMETER_END, Types};

const MAX_KEY_BYTES: usize = 128;
const KEY: &str = r"/[a-zA-Z0-9_.$-]{1,128}/";
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// The texts that the parser reads as each type, if a parameter allows that type.
const LOOKALIKES: [(Types, &str); 5] = [
    (Types::NULL, r"/\s*/ NULL /\s*/"),
    (Types::BOOLEAN, r"/\s*/ BOOLEAN /\s*/"),
    (Types::NUMBER, r"/\s*-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*/"),
    (Types::ARRAY, r"/\s*\[/ BYTES"),
    (Types::OBJECT, r"/\s*\{/ BYTES"),
];

/// All from the first parameter to the function's closing tag.
pub(super) fn arguments(rules: &mut Rules<'_>) -> Option<String> {
    // The parser finds types only among the properties of the root itself.
    let root = rules.root_object().filter(|object| ptr::eq(*object, rules.root))?;
    let ((properties, other), types) = (properties(root)?, Types::of_parameters(root));
    rules.define("END", &literal(&format!("\n{PARAMETER_END}\n")));
    // The lexer sees at once that nothing is outside `BYTES`. With `TEXT` it would have to try
    // every length up to a `maxLength`.
    rules.define("BYTES", r"~/[^\s\S]/");
    rules.define("HAS_END", &format!("BYTES {} BYTES", literal(PARAMETER_END)));
    let (mut listed, mut free_key) = (Vec::new(), KEY.to_owned());
    for property in properties {
        let key = property.key;
        if key.len() > MAX_KEY_BYTES || key.trim() != key || key.contains('>') {
            return None;
        }
        let value = value(rules, property.schema, *types.get(key)?)?;
        let tag = literal(&format!("{PARAMETER}{key}>\n"));
        listed.push((format!("{tag} {value}"), property.is_required));
        free_key += &format!(" & ~{}", literal(key));
    }
    let other = match other {
        Some(schema) if *schema == ANY || *schema == json!({}) => {
            let tag = rules.add("TAG", &format!(r#"{} ({free_key}) ">\n""#, literal(PARAMETER)));
            Some(format!("{tag} {}", value(rules, &ANY, Types::ALL)?))
        }
        Some(_) => return None,
        None => None,
    };
    Some(format!("{} {}", rules.members(listed, other, ""), literal(FUNCTION_END)))
}

/// A value and its closing tag. `types` are those that the parser may read it as.
fn value<'a>(rules: &mut Rules<'a>, schema: &'a Value, types: Types) -> Option<String> {
    if !types.has(Types::STRING) && (types.has(Types::ARRAY) || types.has(Types::OBJECT)) {
        let json = json_value(rules, schema.clone())?;
        let none =
            if types.has(Types::NULL) && allows_null(rules, schema) { r#"| "None""# } else { "" };
        return Some(rules.add("value", &format!("({json} {none}) END")));
    }
    let (mut texts, mut scalars, mut numbers, mut containers) = (vec![], vec![], vec![], vec![]);
    for shape in rules.shapes(schema)? {
        match shape {
            Shape::Constant(Value::String(text)) if text.contains(PARAMETER_END) => return None,
            Shape::Constant(Value::String(text)) => texts.push(literal(text)),
            Shape::Constant(Value::Null) => scalars.push(scalar("null")),
            Shape::Constant(Value::Bool(true)) => scalars.push(r#""true" | "True""#.to_owned()),
            Shape::Constant(Value::Bool(false)) => scalars.push(r#""false" | "False""#.to_owned()),
            Shape::Constant(value @ (Value::Array(_) | Value::Object(_))) => {
                containers.push(json!({"const": value}));
            }
            Shape::Constant(value) => scalars.push(literal(&value.to_string())),
            Shape::Typed("string", schema) => {
                texts.push(format!("({}) & ~HAS_END", strings::text(schema)?));
            }
            Shape::Typed(kind @ ("array" | "object"), schema) => {
                containers.push(json!({"allOf": [{"type": kind}, schema]}));
            }
            Shape::Typed(kind, schema) => match bounded_number(kind, schema) {
                Some(number) => numbers.push(format!("{number} END")),
                None => scalars.push(scalar(kind)),
            },
        }
    }
    // The lexer never goes back, so a string and all that may begin like it are one terminal.
    if !texts.is_empty() {
        if !numbers.is_empty() {
            return None;
        }
        let others = LOOKALIKES.iter().filter(|(kind, _)| types.has(*kind));
        let others: String = others.map(|(_, text)| format!(" & ~({text})")).collect();
        scalars.push(format!("({}){others}", texts.join(" | ")));
    }
    let mut options = numbers;
    if !scalars.is_empty() {
        options.push(rules.add("VALUE", &format!("({}) END", scalars.join(" | "))));
    }
    if !containers.is_empty() {
        options.push(format!("{} END", json_value(rules, json!({"anyOf": containers}))?));
    }
    Some(rules.add("value", &options.join(" | ")))
}

fn allows_null<'a>(rules: &mut Rules<'a>, schema: &'a Value) -> bool {
    rules.shapes(schema).into_iter().flatten().any(|shape| shape.types() == Types::NULL)
}

/// A part of the schema as a grammar of its own, with the definitions that it may refer to.
fn json_value(rules: &mut Rules<'_>, mut schema: Value) -> Option<String> {
    if !refers_only_to_definitions(&schema) {
        return None;
    }
    if schema.to_string().contains(r#""$ref""#) {
        for keyword in DEFINITIONS {
            let Some(definitions) = rules.root.get(keyword) else { continue };
            rules.charge(definitions).filter(|()| refers_only_to_definitions(definitions))?;
            schema[keyword] = definitions.clone();
        }
    }
    schema["x-guidance"] = compiler_options(rules.strict);
    Some(format!("%json {schema}"))
}

/// Any other reference would mean something else outside the whole schema.
fn refers_only_to_definitions(schema: &Value) -> bool {
    let is_definition =
        |path: &str| path.split('/').nth(1).is_some_and(|it| DEFINITIONS.contains(&it));
    let members = schema.as_object().into_iter().flat_map(|members| members.values());
    schema["$ref"].as_str().is_none_or(is_definition)
        && members.chain(schema.as_array().into_iter().flatten()).all(refers_only_to_definitions)
}
