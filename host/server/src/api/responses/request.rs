//! Reads a request for a response.

use serde_json::{Map, Value, json};
use ws_chat::{Conversation, Message, Role, ToolCall};
use ws_runtime::config::{Overflow, ServerConfig};

use crate::api::conversation::{self, Layout};
use crate::api::error::ApiError;
use crate::api::fields::Fields;
use crate::api::pipeline::{Input, Job, MAX_TOP_LOGPROBS, token_limit};

/// What the reply holds besides its output.
pub struct Options {
    /// The request's settings, which a response repeats.
    pub settings: Map<String, Value>,
    /// The logprobs of the text's tokens.
    pub logprobs: bool,
}

/// Takes the route's fields from `body`.
pub fn read(body: &mut Fields, limits: &ServerConfig) -> Result<(Job, Options), ApiError> {
    let settings = settings(body);
    body.take::<Map<String, Value>>("metadata")?;
    let input = Input::Chat(Box::new(read_conversation(body, limits.max_schema_bytes)?));
    let include: Vec<String> = body.take("include")?.unwrap_or_default();
    let top_logprobs = body.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let logprobs =
        top_logprobs > 0 || include.iter().any(|name| name == "message.output_text.logprobs");
    let overflow = truncation(body)?;
    let mut job = Job {
        max_tokens: token_limit(body, "max_output_tokens", 1)?,
        top_logprobs,
        ..Job::read(input, body)?
    };
    job.extra.overflow = job.extra.overflow.or(overflow);
    Ok((job, Options { settings, logprobs }))
}

fn truncation(body: &mut Fields) -> Result<Option<Overflow>, ApiError> {
    match body.take::<String>("truncation")?.as_deref() {
        None => Ok(None),
        Some("auto") => Ok(Some(Overflow::Slide)),
        Some("disabled") => Ok(Some(Overflow::Error)),
        Some(other) => {
            Err(body
                .invalid("truncation", format!("expected `auto` or `disabled`, found `{other}`")))
        }
    }
}

fn settings(body: &Fields) -> Map<String, Value> {
    let defaults = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("reasoning", Value::Null),
        ("temperature", Value::Null),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", Value::Null),
    ];
    (defaults.into_iter())
        .map(|(name, default)| (name.to_owned(), body.peek(name).cloned().unwrap_or(default)))
        .collect()
}

fn read_conversation(body: &mut Fields, max_schema_bytes: usize) -> Result<Conversation, ApiError> {
    let messages = messages(body)?;
    let mut tools = conversation::tools(body, Layout::Flat, max_schema_bytes)?;
    let tool_choice = conversation::tool_choice(body, Layout::Flat, &mut tools)?;
    let format = body.object("text")?.map_or(Ok(None), |mut text| text.object("format"))?;
    Ok(Conversation {
        recalled_tokens: 0,
        messages,
        tools,
        tool_choice,
        parallel_tool_calls: body.take("parallel_tool_calls")?.unwrap_or(true),
        response_format: conversation::response_format(format, Layout::Flat, max_schema_bytes)?,
        reasoning_effort: conversation::nested_effort(body)?.unwrap_or_default(),
    })
}

fn messages(body: &mut Fields) -> Result<Vec<Message>, ApiError> {
    let instructions = body.take::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    match body.peek("input").map(Value::is_string) {
        None => return Err(body.missing("input")),
        Some(true) => messages.push(Message::new(Role::User, body.require::<String>("input")?)),
        Some(false) => {
            for item in body.objects("input")? {
                add_item(&mut messages, item)?;
            }
        }
    }
    Ok(messages)
}

/// The items of one turn of the assistant (reasoning, text, calls) make up one message.
fn add_item(messages: &mut Vec<Message>, mut item: Fields) -> Result<(), ApiError> {
    let has_said_nothing =
        |message: &Message| message.content.is_empty() && message.tool_calls.is_empty();
    match item.take::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => {
            let role = conversation::role(&mut item)?;
            match (role, conversation::text(&mut item, "content")?) {
                (Role::Assistant, text) => {
                    assistant(messages, has_said_nothing).content = text.unwrap_or_default()
                }
                (Role::Tool, _) => {
                    return Err(item.invalid("role", "send a `function_call_output` item"));
                }
                (_, Some(text)) => messages.push(Message::new(role, text)),
                (_, None) => return Err(item.missing("content")),
            }
        }
        "reasoning" => {
            let content = conversation::text(&mut item, "content")?.filter(|text| !text.is_empty());
            let summary = conversation::text(&mut item, "summary")?.filter(|text| !text.is_empty());
            if let Some(text) = content.or(summary) {
                assistant(messages, has_said_nothing)
                    .reasoning
                    .get_or_insert_default()
                    .push_str(&text);
            }
        }
        "function_call" => {
            let (id, name) = (item.require("call_id")?, item.require("name")?);
            let call = ToolCall { id, name, arguments: conversation::arguments(&mut item) };
            assistant(messages, |_| true).tool_calls.push(call);
        }
        "function_call_output" => messages.push(Message {
            tool_call_id: Some(item.require("call_id")?),
            ..Message::new(Role::Tool, conversation::text(&mut item, "output")?.unwrap_or_default())
        }),
        other => {
            let expected = "`message`, `reasoning`, `function_call` or `function_call_output`";
            return Err(ApiError::unsupported(
                item.path("type"),
                format!("expected {expected}, found `{other}`"),
            ));
        }
    }
    Ok(())
}

/// The last message if it is the assistant's and has room, or else a new one.
fn assistant(messages: &mut Vec<Message>, has_room: impl Fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && has_room(last)) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_items_of_one_turn_become_one_message() {
        let body = json!({"instructions": "Be brief.", "input": [
            {"role": "user", "content": "Tide at Oban?"},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
            {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": "2.1 m"},
        ]});
        let messages = messages(&mut Fields::parse(body.to_string().as_bytes()).unwrap()).unwrap();
        let roles: Vec<Role> = messages.iter().map(|message| message.role).collect();
        assert_eq!(roles, [Role::System, Role::User, Role::Assistant, Role::Tool]);
        let turn = &messages[2];
        assert_eq!(
            (turn.reasoning.as_deref(), turn.content.as_str()),
            (Some("Look."), "Checking.")
        );
        assert_eq!(turn.tool_calls[0].id, "c1");
    }
}
