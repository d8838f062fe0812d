//! The client's schemas and grammars, made ready for the grammar compiler.

use std::collections::HashSet;

use llguidance::api::GrammarWithLexer;
use llguidance::regex_to_lark;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::gbnf;
use crate::{Error, ResponseFormat, Tool, ToolInput};

const MAX_SCHEMA_BYTES: usize = 256 * 1024;
/// Any of an object's optional properties may come next, so a step's work grows with their number.
pub(super) const MAX_OPTIONAL: usize = 1000;
/// One space, or one indented line break. Without a bound, a small model may emit whitespace
/// forever.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,20}";
/// Keywords by which an object can need properties that it does not list.
const EXTENDING_KEYWORDS: [&str; 6] =
    ["$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"];

/// The texts that are allowed somewhere.
#[derive(Clone, Debug, PartialEq)]
pub enum Grammar {
    /// JSON that fits this schema.
    Json(Value),
    /// One of these.
    Choice(Vec<String>),
    /// Those that match this whole, in the syntax of Rust's `regex`.
    Regex(String),
    /// Rules in llguidance's Lark, from `start`.
    Lark(String),
    /// Rules in llama.cpp's GBNF, from `root`.
    Gbnf(String),
}

impl Grammar {
    /// Rules in either notation.
    pub fn of_rules(rules: String) -> Self {
        if gbnf::has_root(&rules) { Self::Gbnf(rules) } else { Self::Lark(rules) }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Schema {
    /// The schema's path in the request, for errors.
    pub field: String,
    pub grammar: GrammarWithLexer,
    /// What is enforced in its place, if the model does not write arguments as JSON.
    pub native: Option<GrammarWithLexer>,
}

impl Schema {
    /// None if the answer is free text.
    pub fn answer(name: &str, format: &ResponseFormat) -> Result<Option<Self>, Error> {
        let field = "response_format.json_schema.schema";
        let schema = match format {
            ResponseFormat::Text => return Ok(None),
            ResponseFormat::Grammar(grammar) => {
                let leaf = match grammar {
                    Grammar::Json(_) => "json",
                    Grammar::Choice(_) => "choice",
                    Grammar::Regex(_) => "regex",
                    Grammar::Lark(_) | Grammar::Gbnf(_) => "grammar",
                };
                return Self::of(name.into(), format!("structured_outputs.{leaf}"), grammar)
                    .map(Some);
            }
            ResponseFormat::JsonObject => Map::from_iter([("type".to_owned(), json!("object"))]),
            ResponseFormat::JsonSchema { schema: Value::Bool(true), .. } => Map::new(),
            ResponseFormat::JsonSchema { schema, .. } => schema
                .as_object()
                .cloned()
                .ok_or_else(|| Error::new(field, "expected a JSON schema object"))?,
        };
        Self::new(name.to_owned(), field.to_owned(), schema, true).map(Some)
    }

    fn of(name: String, field: String, grammar: &Grammar) -> Result<Self, Error> {
        let lark = match grammar {
            Grammar::Json(Value::Object(schema)) => {
                return Self::new(name, field, schema.clone(), true);
            }
            Grammar::Json(_) => return Err(Error::new(field, "expected a JSON schema object")),
            Grammar::Choice(texts) if texts.is_empty() => {
                return Err(Error::new(field, "expected at least one choice, found none"));
            }
            Grammar::Choice(texts) => {
                let literals: Vec<String> =
                    texts.iter().map(|text| json!(text).to_string()).collect();
                format!("start: CHOICE\nCHOICE: {}\n", literals.join(" | "))
            }
            Grammar::Regex(pattern) => {
                format!("start: /{}/\n", regex_to_lark(anchors(pattern).1, ""))
            }
            Grammar::Lark(rules) => rules.clone(),
            Grammar::Gbnf(rules) => {
                gbnf::to_lark(rules).map_err(|cause| Error::new(&field, cause))?
            }
        };
        Ok(Self {
            field,
            grammar: GrammarWithLexer { name: Some(name), ..GrammarWithLexer::from_lark(lark) },
            native: None,
        })
    }

    /// The arguments of the request's tool at `index`: an object, with only the listed properties
    /// unless the schema provides for others.
    pub fn arguments(name: String, index: usize, tool: &Tool) -> Result<Self, Error> {
        if let ToolInput::Text(grammar) = &tool.input {
            let any = Grammar::Regex("(?s:.+)".into());
            return Self::of(name, tool.field(index, "format"), grammar.as_ref().unwrap_or(&any));
        }
        let given = tool.parameters.as_ref().unwrap_or(&Value::Null);
        let mut schema = given.as_object().cloned().unwrap_or_default();
        let mut required =
            given["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let lists_all = (schema.is_empty() || schema.contains_key("properties"))
            && required.all(|key| given["properties"].get(key).is_some())
            && !EXTENDING_KEYWORDS.iter().any(|keyword| schema.contains_key(*keyword));
        if lists_all {
            schema.entry("additionalProperties").or_insert(Value::Bool(false));
        }
        let field = tool.field(index, "parameters");
        // The reply parser takes a string for encoded arguments, and would send it without quotes.
        let kind = schema.entry("type").or_insert_with(|| json!("object"));
        if *kind == "string" || kind.as_array().is_some_and(|all| all.contains(&json!("string"))) {
            return Err(Error::new(field, format!("expected the type \"object\", found {kind}")));
        }
        Self::new(name, field, schema, tool.is_strict())
    }

    /// Unless `strict`, a keyword that cannot be enforced is ignored.
    fn new(
        name: String,
        field: String,
        mut schema: Map<String, Value>,
        strict: bool,
    ) -> Result<Self, Error> {
        // The compiler's options travel in the schema; this replaces any that the client sent.
        schema.insert("x-guidance".to_owned(), compiler_options(strict));
        let schema = Value::Object(schema);
        let bytes = schema.to_string().len();
        if bytes > MAX_SCHEMA_BYTES {
            let message =
                format!("expected a schema of at most {MAX_SCHEMA_BYTES} bytes, found {bytes}");
            return Err(Error::new(field, message));
        }
        let optional = most_optional(&schema);
        if optional > MAX_OPTIONAL {
            let message = format!(
                "expected at most {MAX_OPTIONAL} optional properties in an object, found {optional}"
            );
            return Err(Error::new(field, message));
        }
        let grammar =
            GrammarWithLexer { name: Some(name), json_schema: Some(schema), lark_grammar: None };
        Ok(Self { field, grammar, native: None })
    }

    pub fn enforced(&self) -> &GrammarWithLexer {
        self.native.as_ref().unwrap_or(&self.grammar)
    }
}

pub(super) fn compiler_options(strict: bool) -> Value {
    json!({"whitespace_pattern": WHITESPACE, "lenient": !strict})
}

/// Takes off a pattern's `^` and `$`, which the compiler refuses, and says whether it had each.
pub(super) fn anchors(pattern: &str) -> (bool, &str, bool) {
    let rest = pattern.strip_prefix('^').unwrap_or(pattern);
    let is_unescaped =
        |rest: &&str| (rest.len() - rest.trim_end_matches('\\').len()).is_multiple_of(2);
    let inner = rest.strip_suffix('$').filter(is_unescaped).unwrap_or(rest);
    (rest.len() < pattern.len(), inner, inner.len() < rest.len())
}

/// The most optional properties that any one object of a schema lists.
fn most_optional(schema: &Value) -> usize {
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let required: HashSet<&str> = required.collect();
    let listed = schema["properties"].as_object().into_iter().flat_map(Map::keys);
    let optional = listed.filter(|key| !required.contains(key.as_str())).count();
    let members = schema.as_object().into_iter().flat_map(Map::values);
    let inner = members.chain(schema.as_array().into_iter().flatten()).map(most_optional);
    inner.fold(optional, usize::max)
}
