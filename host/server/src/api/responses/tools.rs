//! A request's tools. Namespaces are flattened for the model, and restored in its calls.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};
use ws_chat::{Grammar, Tool, ToolInput};

use crate::api::conversation::{self, MAX_TOOLS, flat_name};
use crate::api::error::ApiError;
use crate::api::fields::{Fields, at_most};

/// Tools that a provider runs, or whose calls are items of their own. A type may end in a date.
const HOSTED: [&str; 11] = [
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "computer",
    "mcp",
    "tool_search",
    "local_shell",
    "shell",
    "apply_patch",
    "programmatic_tool_calling",
];

/// A tool as its client names it.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Callee {
    pub namespace: Option<String>,
    pub name: String,
    /// Whether it takes text.
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools {
    pub offered: Vec<Tool>,
    /// By the name that the model knows.
    pub callees: HashMap<String, Callee>,
    /// The types of the hosted tools.
    dropped: BTreeSet<String>,
}

impl Tools {
    /// Adds `owner`'s `tools`. They replace those of the same names that were added before.
    pub fn read(&mut self, owner: &mut Fields, max_schema_bytes: usize) -> Result<(), ApiError> {
        let mut earlier = std::mem::take(&mut self.offered);
        for tool in owner.objects("tools")? {
            self.add(tool, None, max_schema_bytes)?;
        }
        earlier.retain(|old| self.offered.iter().all(|new| new.name != old.name));
        self.offered.splice(..0, earlier);
        self.check_count()
    }

    fn check_count(&self) -> Result<(), ApiError> {
        at_most("tools", self.offered.len(), MAX_TOOLS, "tools")
    }

    fn add(
        &mut self,
        mut fields: Fields,
        namespace: Option<&str>,
        max_bytes: usize,
    ) -> Result<(), ApiError> {
        let kind: Option<String> = fields.take("type")?;
        let mut tool = match kind.as_deref().unwrap_or("function") {
            "function" => conversation::function(&mut fields, "parameters", max_bytes)?,
            "custom" => Tool {
                name: fields.require("name")?,
                description: fields.take("description")?,
                input: ToolInput::Text(grammar(&mut fields, max_bytes)?),
                ..Tool::default()
            },
            "namespace" if namespace.is_none() => return self.add_namespace(fields, max_bytes),
            kind => {
                let Some(hosted) = HOSTED.iter().find(|hosted| kind.starts_with(**hosted)) else {
                    let problem =
                        format!("expected `function`, `custom` or `namespace`, found `{kind}`");
                    return Err(ApiError::unsupported(fields.path("type"), problem));
                };
                self.dropped.insert((*hosted).to_owned());
                return Ok(());
            }
        };
        let flat = flat_name(namespace, &tool.name);
        let name = std::mem::replace(&mut tool.name, flat.clone());
        let is_custom = tool.input != ToolInput::Json;
        self.callees
            .insert(flat, Callee { namespace: namespace.map(String::from), name, is_custom });
        self.offered.push(Tool { path: Some(fields.path("")), ..tool });
        self.check_count()
    }

    /// The namespace's description goes before that of its first tool.
    fn add_namespace(&mut self, mut fields: Fields, max_bytes: usize) -> Result<(), ApiError> {
        let (name, first) = (fields.require::<String>("name")?, self.offered.len());
        at_most(&fields.path("name"), name.len(), 128, "bytes")?;
        for tool in fields.objects("tools")? {
            self.add(tool, Some(&name), max_bytes)?;
        }
        let about = fields.take::<String>("description")?.filter(|about| !about.is_empty());
        if let Some((about, tool)) = about.zip(self.offered.get_mut(first)) {
            tool.description.get_or_insert_default().insert_str(0, &format!("{about}\n"));
        }
        Ok(())
    }

    /// Names the hosted tools, if there were any.
    pub fn warning(&self) -> Option<Value> {
        let names = Vec::from_iter(self.dropped.iter().map(String::as_str)).join(", ");
        let message =
            format!("this server has no hosted tools, so the model was not offered {names}");
        (!self.dropped.is_empty())
            .then(|| json!({"code": "tools_dropped", "message": message, "tools": self.dropped}))
    }
}

/// Reads a custom tool's `format`; none is any text.
fn grammar(tool: &mut Fields, max_bytes: usize) -> Result<Option<Grammar>, ApiError> {
    let Some(mut format) = tool.object("format")? else { return Ok(None) };
    match format.require::<String>("type")?.as_str() {
        "text" => return Ok(None),
        "grammar" => {}
        other => {
            return Err(
                format.invalid("type", format!("expected `text` or `grammar`, found `{other}`"))
            );
        }
    }
    let definition: String = format.require("definition")?;
    at_most(&format.path("definition"), definition.len(), max_bytes, "bytes")?;
    match format.require::<String>("syntax")?.as_str() {
        "lark" => Ok(Some(Grammar::Lark(definition))),
        "regex" => Ok(Some(Grammar::Regex(definition))),
        other => {
            Err(format.invalid("syntax", format!("expected `lark` or `regex`, found `{other}`")))
        }
    }
}
