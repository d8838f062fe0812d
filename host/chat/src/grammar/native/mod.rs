//! Tools' schemas as Lark, for the formats whose arguments are not JSON.
//!
//! A grammar here allows only arguments that fit the schema once the reply's parser has made JSON of
//! them. Wherever that is out of reach, the result is `None`, and the calls are asked for in JSON.

mod gemma;
mod shape;
mod strings;
mod xml;

use serde_json::{Map, Value, json};

use crate::reply::CallFormat;

/// Bounds the text that one request's references may expand to.
const MAX_COPIED_BYTES: usize = 4 << 20;
const NUMBER_KEYWORDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// Templates show earlier values as Python prints them.
const TERMINALS: &str = r#"
TEXT: /(?s:.*)/
NULL: "null" | "None"
BOOLEAN: "true" | "false" | "True" | "False"
INTEGER: /-?(0|[1-9][0-9]{0,39})/
NUMBER: INTEGER /\.[0-9]{1,40}/? /[eE][+-]?[0-9]{1,2}/?
"#;

/// Writes the grammars of one request.
pub(super) struct Translator {
    format: CallFormat,
    bytes_left: usize,
}

impl Translator {
    pub fn new(format: CallFormat) -> Self {
        Self { format, bytes_left: MAX_COPIED_BYTES }
    }

    /// Unless `strict`, a keyword that JSON's grammar would not enforce either is ignored.
    pub fn arguments(&mut self, root: &Value, strict: bool) -> Option<String> {
        let bytes_left = &mut self.bytes_left;
        let mut rules = Rules { root, strict, bytes_left, lark: TERMINALS.to_owned(), count: 0 };
        let start = match self.format {
            CallFormat::Xml => xml::arguments(&mut rules),
            _ => gemma::arguments(&mut rules),
        }?;
        Some(format!("start: {start}{}", rules.lark))
    }
}

/// The grammar of one tool, as it is written.
struct Rules<'a> {
    root: &'a Value,
    strict: bool,
    bytes_left: &'a mut usize,
    lark: String,
    count: usize,
}

impl Rules<'_> {
    /// A name that is not yet taken. One in capitals is a terminal's.
    fn name(&mut self, stem: &str) -> String {
        self.count += 1;
        format!("{stem}_{}", self.count)
    }

    fn define(&mut self, name: &str, body: &str) {
        self.lark += &format!("{name}: {body}\n");
    }

    /// Returns the new rule's name.
    fn add(&mut self, stem: &str, body: &str) -> String {
        let name = self.name(stem);
        self.define(&name, body);
        name
    }

    /// Counts a part of the schema that is used again.
    fn charge(&mut self, copied: &Value) -> Option<()> {
        *self.bytes_left = self.bytes_left.checked_sub(copied.to_string().len())?;
        Some(())
    }

    /// Members in this order, each with whether it is required, and then any number of `other`.
    /// Each rule is a list of at least one member, and extends the rule before it.
    fn members(
        &mut self,
        listed: Vec<(String, bool)>,
        other: Option<String>,
        separator: &str,
    ) -> String {
        let other = other.map(|one| (format!("{one} ({separator} {one})*"), false));
        let (mut list, mut may_be_empty) = (String::new(), true);
        for (member, is_required) in listed.into_iter().chain(other) {
            let optional = if is_required { "" } else { "?" };
            let longer = format!("{list} ({separator} {member}){optional}");
            let body = match (list.is_empty(), may_be_empty) {
                (true, _) => member,
                (false, true) => format!("{longer} | {member}"),
                (false, false) => longer,
            };
            list = self.add("members", &body);
            may_be_empty &= !is_required;
        }
        if may_be_empty && !list.is_empty() { list + "?" } else { list }
    }
}

/// The terminal for a type that is neither a string nor a container.
fn scalar(name: &str) -> String {
    name.to_ascii_uppercase()
}

/// The grammar of a number that has bounds. None if it has none.
fn bounded_number(name: &str, schema: &Value) -> Option<String> {
    let bounds =
        NUMBER_KEYWORDS.iter().filter_map(|&key| Some((key.into(), schema.get(key)?.clone())));
    let bounds: Map<String, Value> = bounds.collect();
    if bounds.is_empty() || !matches!(name, "number" | "integer") {
        return None;
    }
    let mut number = Value::Object(bounds);
    number["type"] = json!(name);
    number["x-guidance"] = json!({"whitespace_flexible": false});
    Some(format!("%json {number}"))
}
