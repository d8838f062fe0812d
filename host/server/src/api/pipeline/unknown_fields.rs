//! The rule for top-level fields that a route does not read.
//!
//! One that would change the meaning of the reply is refused, unless its value asks for nothing.
//! Any other is ignored, and listed in the reply.

use serde_json::{Map, Value};

use crate::api::error::ApiError;
use crate::api::fields::Fields;

/// The most names that a reply lists.
const MAX_LISTED: usize = 64;

/// Why this field cannot be ignored with this value.
fn objection(name: &str, value: &Value) -> Option<&'static str> {
    let asks_nothing = match name {
        "n" | "best_of" | "repeat_penalty" | "typical_p" => value.as_f64() == Some(1.0),
        "modalities" => {
            value.as_array().is_some_and(|kinds| kinds.iter().all(|kind| kind == "text"))
        }
        "function_call" => value == "none",
        "hooks" => value.as_bool() == Some(true),
        "response_format" => value["type"] == "text",
        "extra_body" => value.as_object().is_some_and(Map::is_empty),
        _ => {
            value.as_bool() == Some(false)
                || value == ""
                || value.as_array().is_some_and(Vec::is_empty)
        }
    };
    if asks_nothing {
        return None;
    }
    Some(match name {
        "controller" | "gate" | "memory_policy" | "hooks" | "memory" | "overflow" | "trace"
        | "record" => "this field belongs inside `extra`",
        "extra_body" => "only the Python SDK unpacks this; put its fields at the top level",
        "functions" | "function_call" => "use `tools` and `tool_choice`",
        "audio" | "modalities" => "this server writes only text",
        "web_search_options" => "this server has no built-in tools",
        "conversation" | "background" => "use `store` and `previous_response_id` in /v1/responses",
        "guided_json" | "guided_regex" | "guided_choice" | "guided_grammar" | "grammar"
        | "json_schema" => "use `structured_outputs` in a completion or a chat completion",
        "repeat_penalty" => "use `repetition_penalty`",
        "n"
        | "echo"
        | "tools"
        | "response_format"
        | "prompt"
        | "messages"
        | "max_tokens"
        | "previous_response_id"
        | "structured_outputs"
        | "continue_final_message"
        | "max_completion_tokens"
        | "max_output_tokens" => "this route does not take it",
        "best_of" | "suffix" | "typical_p" | "use_beam_search" => "this server does not support it",
        _ => return None,
    })
}

/// Applies the rule, and returns the names of the ignored fields.
pub fn ignored(body: Fields) -> Result<Vec<String>, ApiError> {
    let mut names = Vec::new();
    for (name, value) in body.into_unread() {
        if let Some(reason) = objection(&name, &value) {
            return Err(ApiError::unsupported(name, reason));
        }
        if names.len() < MAX_LISTED {
            names.push(name);
        }
    }
    names.sort_unstable();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(body: &str) -> Result<Vec<String>, ApiError> {
        ignored(Fields::parse(body.as_bytes()).unwrap())
    }

    #[test]
    fn harmless_and_neutral_fields_are_ignored_and_listed() {
        let names = judge(r#"{"user": "u", "best_of": 1, "suffix": "", "audio": null}"#).unwrap();
        assert_eq!(names, ["best_of", "suffix", "user"]);
    }

    #[test]
    fn a_field_that_would_change_the_reply_is_refused() {
        assert_eq!(judge(r#"{"best_of": 3}"#).unwrap_err().param(), Some("best_of"));
        assert_eq!(judge(r#"{"controller": "steer"}"#).unwrap_err().param(), Some("controller"));
    }
}
