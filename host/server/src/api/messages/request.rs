//! Reads a request for a message.

use ws_chat::{Conversation, ReasoningEffort, Role, Tool, ToolChoice};
use ws_runtime::config::ServerConfig;

use super::history::History;
use crate::api::conversation::{self, Layout, MAX_TOOLS};
use crate::api::error::ApiError;
use crate::api::fields::{Fields, at_most};
use crate::api::pipeline::{Input, Job, stops, token_limit};

/// What the reply holds besides its text and calls.
pub struct Options {
    /// The reasoning. A client that has not asked for it expects the first block to be text.
    pub thinking: bool,
}

/// Takes the route's fields from `body`.
pub fn read(body: &mut Fields, limits: &ServerConfig) -> Result<(Job, Options), ApiError> {
    let (conversation, options) = conversation(body, limits)?;
    if !body.objects("mcp_servers")?.is_empty() {
        return Err(ApiError::unsupported("mcp_servers", "this server has no built-in tools"));
    }
    if body.peek("output_format").is_some() {
        return Err(ApiError::unsupported("output_format", "use `output_config.format`"));
    }
    let mut job = Job::read(Input::Chat(conversation.into()), body)?;
    job.max_tokens = token_limit(body, "max_tokens", 1)?;
    job.stops.extend(stops(body, "stop_sequences")?);
    Ok((job, options))
}

/// Takes the fields that make up a prompt from `body`.
pub fn conversation(
    body: &mut Fields,
    limits: &ServerConfig,
) -> Result<(Conversation, Options), ApiError> {
    let History { messages } = History::read(body)?;
    let last = messages.iter().rfind(|message| message.role != Role::System);
    let continues = last.is_some_and(|message| message.role == Role::Assistant);
    let tools = body.objects("tools")?;
    at_most("tools", tools.len(), MAX_TOOLS, "tools")?;
    let tools = tools.into_iter().map(|fields| tool(fields, limits.max_schema_bytes));
    let (tool_choice, parallel_tool_calls) = tool_choice(body)?;
    let (thinking, implied_effort) = thinking(body)?;
    let (effort, format) = match body.object("output_config")? {
        Some(mut config) => {
            (conversation::effort(&mut config, "effort")?, config.object("format")?)
        }
        None => (None, None),
    };
    let conversation = Conversation {
        messages,
        tools: tools.collect::<Result<_, _>>()?,
        tool_choice,
        parallel_tool_calls,
        response_format: conversation::response_format(
            format,
            Layout::Flat,
            limits.max_schema_bytes,
        )?,
        reasoning_effort: effort
            .filter(|_| implied_effort != ReasoningEffort::Off)
            .unwrap_or(implied_effort),
        continues,
        ..Conversation::default()
    };
    Ok((conversation, Options { thinking }))
}

fn tool(mut fields: Fields, max_schema_bytes: usize) -> Result<Tool, ApiError> {
    if let Some(kind) = fields.take::<String>("type")?.filter(|kind| kind != "custom") {
        let problem = format!("this server has no built-in tools, such as `{kind}`");
        return Err(ApiError::unsupported(fields.path("type"), problem));
    }
    conversation::function(&mut fields, "input_schema", max_schema_bytes)
}

/// The choice, and whether a reply may hold several calls.
fn tool_choice(body: &mut Fields) -> Result<(ToolChoice, bool), ApiError> {
    let Some(mut fields) = body.object("tool_choice")? else { return Ok((ToolChoice::Auto, true)) };
    let choice = match fields.require::<String>("type")?.as_str() {
        "auto" => ToolChoice::Auto,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Function(fields.require("name")?),
        "none" => ToolChoice::None,
        other => {
            let problem = format!("expected `auto`, `any`, `tool` or `none`, found `{other}`");
            return Err(fields.invalid("type", problem));
        }
    };
    Ok((choice, !fields.flag("disable_parallel_tool_use")?))
}

/// Whether reasoning is shown, and the effort that comes nearest to what is asked.
fn thinking(body: &mut Fields) -> Result<(bool, ReasoningEffort), ApiError> {
    let Some(mut fields) = body.object("thinking")? else {
        return Ok((false, ReasoningEffort::Unset));
    };
    let is_shown = fields.take::<String>("display")?.is_none_or(|display| display != "omitted");
    match fields.require::<String>("type")?.as_str() {
        "disabled" => Ok((false, ReasoningEffort::Off)),
        "enabled" | "adaptive" => Ok(match fields.take::<u64>("budget_tokens")? {
            Some(..4096) => (is_shown, ReasoningEffort::Low),
            Some(4096..16_384) | None => (is_shown, ReasoningEffort::Medium),
            Some(_) => (is_shown, ReasoningEffort::High),
        }),
        other => {
            let problem = format!("expected `enabled`, `adaptive` or `disabled`, found `{other}`");
            Err(fields.invalid("type", problem))
        }
    }
}
