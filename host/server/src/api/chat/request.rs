//! Reads a chat completion request.

use serde_json::Map;
use ws_chat::{Conversation, Message, ResponseFormat, Role, Tool, ToolCall};
use ws_runtime::config::{ReasoningField, ServerConfig};

use crate::api::conversation::{self, Layout, MAX_TOOLS};
use crate::api::error::ApiError;
use crate::api::fields::{Fields, at_most};
use crate::api::pipeline::{Input, Job, MAX_TOP_LOGPROBS, include_usage, token_limit};
use crate::api::structured;

/// What the reply holds besides its messages.
#[derive(Clone, Copy)]
pub struct Options {
    /// The logprobs of the content's tokens.
    pub logprobs: bool,
    /// The ids of the prompt's and the choices' tokens.
    pub token_ids: bool,
    /// In a stream, a chunk with the usage.
    pub include_usage: bool,
    pub reasoning_field: ReasoningField,
}

/// Takes the route's fields from `body`.
pub fn read(body: &mut Fields, limits: &ServerConfig) -> Result<(Job, Options), ApiError> {
    let input = Input::Chat(Box::new(read_conversation(body, limits.max_schema_bytes)?));
    let options = Options {
        logprobs: body.flag("logprobs")?,
        token_ids: body.flag("return_token_ids")?,
        include_usage: include_usage(body)?,
        reasoning_field: limits.reasoning_field,
    };
    let top_logprobs = body.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    if top_logprobs > 0 && !options.logprobs {
        return Err(body.invalid("top_logprobs", "it needs `logprobs: true`"));
    }
    let older_limit = token_limit(body, "max_tokens", 1)?;
    let job = Job {
        n: body.within("n", 1..=limits.max_n)?.unwrap_or(1),
        max_tokens: token_limit(body, "max_completion_tokens", 1)?.or(older_limit),
        top_logprobs,
        ..Job::read(input, body)?
    };
    Ok((job, options))
}

/// Reads the conversation of a request that came from a file.
pub fn parse_conversation(body: &[u8]) -> anyhow::Result<Conversation> {
    let read = Fields::parse(body).and_then(|mut body| read_conversation(&mut body, usize::MAX));
    read.map_err(|error| anyhow::anyhow!("{}", error.message()))
}

/// Takes the fields that make up a prompt from `body`.
pub fn read_conversation(
    body: &mut Fields,
    max_schema_bytes: usize,
) -> Result<Conversation, ApiError> {
    let messages = read_messages(body)?;
    let mut tools = tools(body, max_schema_bytes)?;
    let tool_choice = conversation::tool_choice(body, Layout::Nested, &mut tools)?;
    let template_variables: Map<_, _> = body.take("chat_template_kwargs")?.unwrap_or_default();
    // gpt-oss's template has this variable, and other servers' clients set the effort by it.
    let mut variables = Fields::at("chat_template_kwargs", template_variables.clone().into())?;
    let effort = (conversation::effort(body, "reasoning_effort")?)
        .or(conversation::nested_effort(body)?)
        .or(conversation::effort(&mut variables, "reasoning_effort").unwrap_or_default());
    let continues = body.flag("continue_final_message")?;
    if continues && body.flag("add_generation_prompt")? {
        return Err(
            body.invalid("add_generation_prompt", "expected false, with `continue_final_message`")
        );
    }
    Ok(Conversation {
        recalled_tokens: 0,
        messages,
        tools,
        tool_choice,
        parallel_tool_calls: body.take("parallel_tool_calls")?.unwrap_or(true),
        response_format: response_format(body, max_schema_bytes)?,
        reasoning_effort: effort.unwrap_or_default(),
        continues,
        template_variables,
    })
}

fn tools(body: &mut Fields, max_schema_bytes: usize) -> Result<Vec<Tool>, ApiError> {
    let tools = body.objects("tools")?;
    at_most("tools", tools.len(), MAX_TOOLS, "tools")?;
    let read = |tool| {
        conversation::function(&mut Layout::Nested.function(tool)?, "parameters", max_schema_bytes)
    };
    tools.into_iter().map(read).collect()
}

fn response_format(body: &mut Fields, max_schema_bytes: usize) -> Result<ResponseFormat, ApiError> {
    let format = body.object("response_format")?;
    let format = conversation::response_format(format, Layout::Nested, max_schema_bytes)?;
    match (structured::read(body, max_schema_bytes)?, format) {
        (None, format) => Ok(format),
        (Some(grammar), ResponseFormat::Text) => Ok(ResponseFormat::Grammar(grammar)),
        _ => {
            Err(body
                .invalid("structured_outputs", "expected this or `response_format`, found both"))
        }
    }
}

/// Takes `messages` from `body`.
pub fn read_messages(body: &mut Fields) -> Result<Vec<Message>, ApiError> {
    if body.peek("messages").is_none() {
        return Err(body.missing("messages"));
    }
    body.objects("messages")?.into_iter().map(message).collect()
}

fn message(mut fields: Fields) -> Result<Message, ApiError> {
    let role = conversation::role(&mut fields)?;
    if role == Role::Tool {
        let (name, tool_call_id) = (fields.take("name")?, fields.take("tool_call_id")?);
        return Ok(Message { name, tool_call_id, ..conversation::result(&mut fields, "content")? });
    }
    let content = conversation::text(&mut fields, "content")?;
    let mut message = Message { role, name: fields.take("name")?, ..Message::default() };
    match role {
        Role::Assistant => {
            if let Some(name) =
                ["function_call", "audio"].into_iter().find(|name| fields.peek(name).is_some())
            {
                let problem = "an assistant's message can hold text, reasoning and `tool_calls`";
                return Err(ApiError::unsupported(fields.path(name), problem));
            }
            let reasoning: Option<String> = fields.take("reasoning_content")?;
            message.reasoning =
                reasoning.or(fields.take("reasoning")?).filter(|text| !text.is_empty());
            message.tool_calls =
                fields.objects("tool_calls")?.into_iter().map(call).collect::<Result<_, _>>()?;
        }
        _ if content.is_none() => return Err(fields.missing("content")),
        _ => {}
    }
    message.content = content.or(fields.take("refusal")?).unwrap_or_default();
    Ok(message)
}

fn call(mut fields: Fields) -> Result<ToolCall, ApiError> {
    let id: String = fields.take("id")?.unwrap_or_default();
    let mut function = Layout::Nested.function(fields)?;
    Ok(ToolCall {
        id,
        name: function.require("name")?,
        arguments: conversation::arguments(&mut function),
        is_text: false,
    })
}
