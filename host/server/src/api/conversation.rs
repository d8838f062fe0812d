//! The parts of a conversation that several routes write alike.

use serde_json::{Value, json};
use ws_chat::{Message, ReasoningEffort, ResponseFormat, Role, Tool, ToolChoice};

use super::error::ApiError;
use super::fields::{Fields, at_most, kind};

/// The most tools in a request.
pub const MAX_TOOLS: usize = 512;

/// Where a route keeps the details of a tool, a tool choice or a format.
#[derive(Clone, Copy)]
pub enum Layout {
    /// In an object named after the type, as in `{"type": "function", "function": {...}}`.
    Nested,
    /// Beside the type.
    Flat,
}

impl Layout {
    fn details(self, mut fields: Fields, kind: &str) -> Result<Fields, ApiError> {
        match self {
            Self::Nested => fields.require_object(kind),
            Self::Flat => Ok(fields),
        }
    }

    /// The details of something whose type must be `function`. A flat one may be `custom` too.
    pub fn function(self, mut fields: Fields) -> Result<Fields, ApiError> {
        match fields.take::<String>("type")?.as_deref() {
            None | Some("function") => self.details(fields, "function"),
            Some("custom") if matches!(self, Self::Flat) => Ok(fields),
            Some(other) => Err(ApiError::unsupported(
                fields.path("type"),
                format!("expected `function`, found `{other}`"),
            )),
        }
    }
}

/// Reads a message's `role`.
pub fn role(message: &mut Fields) -> Result<Role, ApiError> {
    let name: String = message.require("role")?;
    let roles = [Role::System, Role::Developer, Role::User, Role::Assistant, Role::Tool];
    roles.into_iter().find(|role| role.name() == name).ok_or_else(|| {
        let expected = "`system`, `developer`, `user`, `assistant` or `tool`";
        message.invalid("role", format!("expected {expected}, found `{name}`"))
    })
}

/// Reads a string, or an array of text parts, which are joined with nothing between them.
pub fn text(owner: &mut Fields, name: &str) -> Result<Option<String>, ApiError> {
    let path = owner.path(name);
    match owner.value(name) {
        None => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(Value::Array(parts)) => (parts.into_iter().enumerate())
            .map(|(index, part)| part_text(&format!("{path}[{index}]"), part))
            .collect::<Result<String, _>>()
            .map(Some),
        Some(other) => Err(ApiError::invalid(
            path,
            format!("expected a string or an array of parts, found {}", kind(&other)),
        )),
    }
}

/// The line that stands for a part of a tool's result that is not text. A refusal would recur on
/// every later turn.
pub fn unread_part(kind: &str) -> String {
    format!("[The tool also returned a block of type {kind:.64}, which cannot be shown.]")
}

/// Reads a tool's result as [`text`] does, but takes parts of any type.
pub fn result(owner: &mut Fields, name: &str) -> Result<Message, ApiError> {
    let mut message = Message::new(Role::Tool, "");
    let Some(Value::Array(parts)) = owner.peek(name) else {
        message.content = text(owner, name)?.unwrap_or_default();
        return Ok(message);
    };
    for (index, part) in parts.iter().enumerate() {
        match part["type"].as_str().filter(|kind| !TEXT_PARTS.contains(kind)) {
            Some(kind) => {
                message.content += &format!("\n{}\n", unread_part(kind));
                message.unread_parts += 1;
            }
            None => {
                message.content +=
                    &part_text(&format!("{}[{index}]", owner.path(name)), part.clone())?
            }
        }
    }
    Ok(message)
}

const TEXT_PARTS: [&str; 6] =
    ["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"];

fn part_text(path: &str, part: Value) -> Result<String, ApiError> {
    if let Value::String(text) = part {
        return Ok(text);
    }
    let mut part = Fields::at(path, part)?;
    match part.require::<String>("type")?.as_str() {
        "refusal" => part.require("refusal"),
        kind if TEXT_PARTS.contains(&kind) => part.require("text"),
        other => Err(ApiError::unsupported(
            part.path("type"),
            format!("this server reads only text parts, found `{other}`"),
        )),
    }
}

/// Reads a call's `arguments`, which some clients send as an object.
pub fn arguments(call: &mut Fields) -> String {
    match call.value("arguments") {
        None => "{}".into(),
        Some(Value::String(text)) => text,
        Some(value) => value.to_string(),
    }
}

/// Reads a JSON schema, which is not checked here.
pub fn schema(owner: &mut Fields, name: &str, max_bytes: usize) -> Result<Option<Value>, ApiError> {
    let Some(schema) = owner.value(name) else { return Ok(None) };
    at_most(&owner.path(name), schema.to_string().len(), max_bytes, "bytes")?;
    Ok(Some(schema))
}

/// Reads a function's details, with its schema under `parameters`.
pub fn function(
    details: &mut Fields,
    parameters: &str,
    max_schema_bytes: usize,
) -> Result<Tool, ApiError> {
    Ok(Tool {
        name: details.require("name")?,
        description: details.take("description")?,
        parameters: schema(details, parameters, max_schema_bytes)?,
        strict: details.take("strict")?,
        ..Tool::default()
    })
}

/// Reads `tool_choice`. The form that lists allowed tools removes the others from `tools`.
pub fn tool_choice(
    body: &mut Fields,
    layout: Layout,
    tools: &mut Vec<Tool>,
) -> Result<ToolChoice, ApiError> {
    let mut choice = match body.value("tool_choice") {
        None => return Ok(ToolChoice::Auto),
        Some(Value::String(mode)) => return tool_mode("tool_choice", &mode),
        Some(other) => Fields::at("tool_choice", other)?,
    };
    if choice.peek("type").and_then(Value::as_str) != Some("allowed_tools") {
        return Ok(ToolChoice::Function(tool_name(&mut layout.function(choice)?)?));
    }
    choice = layout.details(choice, "allowed_tools")?;
    let mut allowed = Vec::new();
    for entry in choice.objects("tools")? {
        let mut function = layout.function(entry)?;
        let name = tool_name(&mut function)?;
        if !tools.iter().any(|tool| tool.name == name) {
            let problem = format!("expected the name of one of the tools, found {name:?}");
            return Err(function.invalid("name", problem));
        }
        allowed.push(name);
    }
    tools.retain(|tool| allowed.contains(&tool.name));
    let mode: Option<String> = choice.take("mode")?;
    tool_mode(&choice.path("mode"), mode.as_deref().unwrap_or("auto"))
}

/// The name by which the model knows a tool. Its prompt has only the namespace `functions`.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("" | "functions") => name.into(),
        Some(namespace) => format!("{namespace}__{name}"),
    }
}

/// Reads a `name`, and any `namespace` beside it.
pub fn tool_name(owner: &mut Fields) -> Result<String, ApiError> {
    let namespace: Option<String> = owner.take("namespace")?;
    Ok(flat_name(namespace.as_deref(), &owner.require::<String>("name")?))
}

fn tool_mode(path: &str, mode: &str) -> Result<ToolChoice, ApiError> {
    match mode {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" => Ok(ToolChoice::Required),
        other => Err(ApiError::invalid(
            path,
            format!("expected `auto`, `none` or `required`, found `{other}`"),
        )),
    }
}

/// Reads `response_format` or `text.format`.
pub fn response_format(
    format: Option<Fields>,
    layout: Layout,
    max_schema_bytes: usize,
) -> Result<ResponseFormat, ApiError> {
    let Some(mut format) = format else { return Ok(ResponseFormat::Text) };
    match format.require::<String>("type")?.as_str() {
        "text" => Ok(ResponseFormat::Text),
        "json_object" if format.peek("schema").is_some() => {
            Err(ApiError::unsupported(format.path("schema"), "it needs the type `json_schema`"))
        }
        "json_object" => Ok(ResponseFormat::JsonObject),
        "json_schema" => {
            let mut details = layout.details(format, "json_schema")?;
            Ok(ResponseFormat::JsonSchema {
                name: details.take("name")?.unwrap_or_else(|| "response".to_owned()),
                description: details.take("description")?,
                schema: schema(&mut details, "schema", max_schema_bytes)?
                    .unwrap_or_else(|| json!({})),
            })
        }
        other => Err(format.invalid(
            "type",
            format!("expected `text`, `json_object` or `json_schema`, found `{other}`"),
        )),
    }
}

/// Reads an effort. Those beyond Harmony's three become the nearest of them.
pub fn effort(owner: &mut Fields, name: &str) -> Result<Option<ReasoningEffort>, ApiError> {
    match owner.take::<String>(name)?.as_deref() {
        None => Ok(None),
        Some("none") => Ok(Some(ReasoningEffort::Off)),
        Some("minimal" | "low") => Ok(Some(ReasoningEffort::Low)),
        Some("medium") => Ok(Some(ReasoningEffort::Medium)),
        Some("high" | "xhigh" | "max" | "ultra" | "persistent") => Ok(Some(ReasoningEffort::High)),
        Some(other) => {
            Err(owner.invalid(name, format!("expected `low`, `medium` or `high`, found `{other}`")))
        }
    }
}

/// Reads `reasoning.effort`.
pub fn nested_effort(body: &mut Fields) -> Result<Option<ReasoningEffort>, ApiError> {
    body.object("reasoning")?.map_or(Ok(None), |mut reasoning| effort(&mut reasoning, "effort"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn body(value: Value) -> Fields {
        Fields::parse(value.to_string().as_bytes()).unwrap()
    }

    #[test]
    fn text_parts_are_joined_in_order() {
        let parts =
            json!([{"type": "text", "text": "High at "}, {"type": "text", "text": "06:40"}]);
        let joined = text(&mut body(json!({"content": parts})), "content").unwrap();
        assert_eq!(joined.as_deref(), Some("High at 06:40"));
    }

    #[test]
    fn an_image_part_is_refused_by_name() {
        let error =
            text(&mut body(json!({"content": [{"type": "image_url"}]})), "content").unwrap_err();
        assert_eq!(error.param(), Some("content[0].type"));
        assert!(error.message().contains("image_url"));
    }

    #[test]
    fn a_list_of_allowed_tools_removes_the_others() {
        let mut body = body(json!({
            "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"name": "wind"}]},
        }));
        let mut offered =
            Vec::from(["tide", "wind"].map(|name| Tool { name: name.into(), ..Tool::default() }));
        assert_eq!(
            tool_choice(&mut body, Layout::Flat, &mut offered).unwrap(),
            ToolChoice::Required
        );
        assert_eq!(offered, [Tool { name: "wind".into(), ..Tool::default() }]);
    }
}
