//! Tools as the TypeScript declarations that gpt-oss was trained on. The irregular spacing is part
//! of the format.

use std::collections::HashSet;

use serde_json::Value;

use crate::Tool;

pub(super) fn namespace(tools: &[Tool]) -> String {
    let mut text = "namespace functions {\n\n".to_owned();
    for tool in tools {
        text += &comment(&tool.explanation().unwrap_or_default());
        let kind = tool.parameters.as_ref().map(|schema| type_of(schema, ""));
        let kind = if tool.takes_text() { Some("string".to_owned()) } else { kind };
        let parameter = kind.map(|kind| format!("_: {kind}"));
        text += &format!("type {} = ({}) => any;\n\n", tool.name, parameter.unwrap_or_default());
    }
    text + "} // namespace functions"
}

/// Each line as a comment.
pub(super) fn comment(text: &str) -> String {
    text.lines().flat_map(|line| ["// ", line, "\n"]).collect()
}

fn type_of(schema: &Value, indent: &str) -> String {
    if let Some(variants) = schema["oneOf"].as_array() {
        let lines = variants.iter().map(|variant| {
            let default = default_note(variant, Value::to_string);
            variant_line(variant, indent, description(variant), default)
        });
        return lines.collect();
    }
    let names: Vec<&str> = strings(&schema["type"])
        .map(|name| if name == "integer" { "number" } else { name })
        .collect();
    if !names.is_empty() {
        return names.join(" | ");
    }
    match schema["type"].as_str() {
        Some("object") => object(schema, indent),
        Some("array") => match schema.get("items") {
            Some(items) => type_of(items, indent) + "[]",
            None => "Array<any>".to_owned(),
        },
        Some("string") => {
            let choices: Vec<String> = strings(&schema["enum"]).map(quoted).collect();
            if choices.is_empty() { "string".to_owned() } else { choices.join(" | ") }
        }
        Some("integer" | "number") => "number".to_owned(),
        Some("boolean") => "boolean".to_owned(),
        _ => "any".to_owned(),
    }
}

fn object(schema: &Value, indent: &str) -> String {
    let required: HashSet<&str> = strings(&schema["required"]).collect();
    let mut text = notes(description(schema), indent) + "{\n";
    for (name, member) in schema["properties"].as_object().into_iter().flatten() {
        let optional = if required.contains(name.as_str()) { "" } else { "?" };
        text += &property(&format!("{indent}{name}{optional}:"), member, indent);
    }
    text + indent + "}"
}

fn property(label: &str, schema: &Value, indent: &str) -> String {
    let mut text = String::new();
    if let Some(title) = schema["title"].as_str() {
        text += &format!("{indent}// {title}\n{indent}//\n");
    }
    let about = description(schema);
    if schema.get("oneOf").is_none() {
        text += &notes(about, indent);
    }
    if schema["examples"].as_array().is_some_and(|examples| !examples.is_empty()) {
        text += &notes(["Examples:"], indent);
        let examples = strings(&schema["examples"]).map(|text| format!("- {}", quoted(text)));
        text += &notes(examples, indent);
    }
    let default = default_note(schema, bare);
    let Some(variants) = schema["oneOf"].as_array() else {
        let kind = nullable_type(schema, &format!("{indent}    "));
        let note = trailing(None, default.filter(|_| schema.get("oneOf").is_none()));
        return format!("{text}{label} {kind},{note}\n");
    };

    // A description that the first variant repeats is left out of both places.
    let above = about.filter(|_| about != variants.first().and_then(description));
    text += &notes(above, indent);
    text += &notes(default, indent);
    text += label;
    for (index, variant) in variants.iter().enumerate() {
        let shown = description(variant) != about && (index > 0 || above.is_none());
        let own = description(variant).filter(|_| shown);
        text += &variant_line(variant, indent, own, default_note(variant, bare));
    }
    format!("{text}\n{indent},\n")
}

fn variant_line(
    schema: &Value,
    indent: &str,
    about: Option<&str>,
    default: Option<String>,
) -> String {
    let kind = nullable_type(schema, &format!("{indent}   "));
    format!("\n{indent} | {kind}{}", trailing(about, default))
}

fn nullable_type(schema: &Value, indent: &str) -> String {
    let kind = type_of(schema, indent);
    let nullable = schema["nullable"].as_bool() == Some(true);
    if nullable && !kind.contains("null") { kind + " | null" } else { kind }
}

/// The `default: ...` note. A string that is not an enum's is quoted, and `spell` formats the rest.
fn default_note(schema: &Value, spell: fn(&Value) -> String) -> Option<String> {
    let default = schema.get("default")?;
    let is_enum = schema["enum"].as_array().is_some_and(|choices| !choices.is_empty());
    let text = default.as_str().filter(|_| !is_enum).map_or_else(|| spell(default), quoted);
    Some(format!("default: {text}"))
}

fn notes(lines: impl IntoIterator<Item = impl AsRef<str>>, indent: &str) -> String {
    let mut text = String::new();
    for line in lines {
        text.extend([indent, "// ", line.as_ref(), "\n"]);
    }
    text
}

fn trailing(about: Option<&str>, default: Option<String>) -> String {
    let parts: Vec<&str> = about.into_iter().chain(default.as_deref()).collect();
    if parts.is_empty() { String::new() } else { format!(" // {}", parts.join(" ")) }
}

fn description(schema: &Value) -> Option<&str> {
    schema["description"].as_str()
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn quoted(text: &str) -> String {
    format!("\"{text}\"")
}

fn bare(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
