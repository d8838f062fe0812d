//! Reads a request for a response.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use ws_chat::{Conversation, Message, Role, ToolCall};
use ws_runtime::config::Overflow;

use super::stored::{Keeper, earlier_items};
use super::tools::{Callee, Tools};
use crate::api::conversation::{self, Layout};
use crate::api::error::ApiError;
use crate::api::fields::{Fields, decode};
use crate::api::pipeline::{Input, Job, MAX_TOP_LOGPROBS, RequestContext, token_limit};

/// What the reply holds besides its output.
pub struct Options {
    /// The request's settings, which a response repeats.
    pub settings: Map<String, Value>,
    /// The logprobs of the text's tokens.
    pub logprobs: bool,
    /// The tools, by the names that the model knows.
    pub callees: HashMap<String, Callee>,
    /// None unless the response is to be stored.
    pub keeper: Option<Keeper>,
}

/// Takes the route's fields from `body`. It blocks.
pub fn read(body: &mut Fields, context: &RequestContext) -> Result<(Job, Options), ApiError> {
    let (limits, mut settings) = (&context.config.server, settings(body));
    body.take::<Map<String, Value>>("metadata")?;
    let previous = body.take::<String>("previous_response_id")?.filter(|id| !id.is_empty());
    let mut items = previous.map_or(Ok(Vec::new()), |id| earlier_items(context, &id))?;
    let earlier = items.len();
    match body.value("input").ok_or_else(|| body.missing("input"))? {
        Value::String(text) => items.push(json!({"role": "user", "content": text})),
        other => items.extend(decode::<Vec<Value>>("input", other)?),
    }
    let wants_store = body.take("store")?.unwrap_or(limits.store_responses);
    // Many clients ask for this and never come back for the response, so they are only warned.
    let unstored = context.caller.check_store().err().filter(|_| wants_store);
    let keeper =
        (wants_store && unstored.is_none()).then(|| Keeper::new(context, &items)).transpose()?;
    settings.insert("store".into(), keeper.is_some().into());
    let (conversation, tools) = read_conversation(body, items, earlier, limits.max_schema_bytes)?;
    let input = Input::Chat(conversation.into());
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
    job.warnings.extend(tools.warning());
    job.warnings
        .extend(unstored.map(|error| json!({"code": error.code(), "message": error.message()})));
    Ok((job, Options { settings, logprobs, callees: tools.callees, keeper }))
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
        ("previous_response_id", Value::Null),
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

/// The first `earlier` items are those of stored responses.
fn read_conversation(
    body: &mut Fields,
    items: Vec<Value>,
    earlier: usize,
    max_schema_bytes: usize,
) -> Result<(Conversation, Tools), ApiError> {
    let instructions = body.take::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    let mut tools = Tools::default();
    tools.read(body, max_schema_bytes)?;
    for (index, item) in items.into_iter().enumerate() {
        let path = index
            .checked_sub(earlier)
            .map_or("previous_response_id".into(), |at| format!("input[{at}]"));
        let mut item = Fields::at(&path, item)?;
        match item.peek("type").is_some_and(|kind| kind == "additional_tools") {
            true => tools.read(&mut item, max_schema_bytes)?,
            false => add_item(&mut messages, item)?,
        }
    }
    let format = body.object("text")?.map_or(Ok(None), |mut text| text.object("format"))?;
    let conversation = Conversation {
        messages,
        tool_choice: conversation::tool_choice(body, Layout::Flat, &mut tools.offered)?,
        tools: std::mem::take(&mut tools.offered),
        parallel_tool_calls: body.take("parallel_tool_calls")?.unwrap_or(true),
        response_format: conversation::response_format(format, Layout::Flat, max_schema_bytes)?,
        reasoning_effort: conversation::nested_effort(body)?.unwrap_or_default(),
        ..Conversation::default()
    };
    Ok((conversation, tools))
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
        kind @ ("function_call" | "custom_tool_call") => {
            let (id, name) = (item.require("call_id")?, conversation::tool_name(&mut item)?);
            let is_text = kind == "custom_tool_call";
            let arguments =
                if is_text { item.require("input")? } else { conversation::arguments(&mut item) };
            assistant(messages, |_| true).tool_calls.push(ToolCall {
                id,
                name,
                arguments,
                is_text,
            });
        }
        "function_call_output" | "custom_tool_call_output" => messages.push(Message {
            tool_call_id: Some(item.require("call_id")?),
            ..conversation::result(&mut item, "output")?
        }),
        other => {
            let expected = "`message`, `reasoning`, `additional_tools`, or a function's or a custom tool's call or output";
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
        let items = vec![
            json!({"role": "user", "content": "Tide at Oban?"}),
            json!({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look."}]}),
            json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]}),
            json!({"type": "function_call", "call_id": "c1", "name": "tide", "arguments": "{}"}),
            json!({"type": "function_call_output", "call_id": "c1", "output": "2.1 m"}),
        ];
        let mut body = Fields::parse(br#"{"instructions": "Be brief."}"#).unwrap();
        let messages = read_conversation(&mut body, items, 0, 0).unwrap().0.messages;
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
