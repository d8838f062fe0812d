//! Reads `system` and `messages`, whose content is a string or blocks.

use serde_json::Value;
use ws_chat::{Message, Role, ToolCall};

use crate::api::conversation::unread_part;
use crate::api::error::ApiError;
use crate::api::fields::Fields;

/// Begins a line of Claude Code's that differs between requests, and so would spoil the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header";
const BETWEEN_BLOCKS: &str = "\n\n";

/// A conversation's messages.
#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
}

/// Each block with its type. A string is one block of text.
fn blocks(owner: &mut Fields, name: &str) -> Result<Vec<(String, Fields)>, ApiError> {
    if owner.peek(name).is_some_and(Value::is_string) {
        let block = Value::from_iter([("text", owner.value(name))]);
        return Ok(vec![("text".into(), Fields::at(&owner.path(name), block)?)]);
    }
    owner.objects(name)?.into_iter().map(|mut block| Ok((block.require("type")?, block))).collect()
}

impl History {
    pub fn read(body: &mut Fields) -> Result<Self, ApiError> {
        let mut history = Self::default();
        history.add(Role::System, blocks(body, "system")?)?;
        if body.peek("messages").is_none() {
            return Err(body.missing("messages"));
        }
        for mut message in body.objects("messages")? {
            let name: String = message.require("role")?;
            let role = [Role::User, Role::Assistant, Role::System]
                .into_iter()
                .find(|it| it.name() == name);
            let problem = format!("expected `user`, `assistant` or `system`, found `{name}`");
            let role = role.ok_or_else(|| message.invalid("role", problem))?;
            if message.peek("content").is_none() {
                return Err(message.missing("content"));
            }
            history.add(role, blocks(&mut message, "content")?)?;
        }
        if history.messages.iter().all(|message| message.role == Role::System) {
            return Err(body.invalid("messages", "expected a message from the user, found none"));
        }
        Ok(history)
    }

    /// Adds a message for each result among the blocks, and then one for the rest.
    fn add(&mut self, role: Role, blocks: Vec<(String, Fields)>) -> Result<(), ApiError> {
        let (mut message, mut texts) = (Message::new(role, ""), Vec::<String>::new());
        let before = self.messages.len();
        for (kind, mut block) in blocks {
            match (kind.as_str(), role) {
                ("text", _) => texts.push(block.require("text")?),
                ("thinking", Role::Assistant) => {
                    message
                        .reasoning
                        .get_or_insert_default()
                        .push_str(&block.require::<String>("thinking")?);
                }
                ("redacted_thinking", Role::Assistant) => {}
                ("tool_use", Role::Assistant) => message.tool_calls.push(ToolCall {
                    id: block.require("id")?,
                    name: block.require("name")?,
                    arguments: block.value("input").map_or("{}".into(), |input| input.to_string()),
                    is_text: false,
                }),
                ("tool_result", Role::User) => self.add_result(block)?,
                _ => {
                    let problem = format!(
                        "this server does not read a block of type `{kind}` from the {}",
                        role.name()
                    );
                    return Err(ApiError::unsupported(block.path("type"), problem));
                }
            }
        }
        for text in
            texts.iter_mut().filter(|text| role == Role::System && text.starts_with(BILLING_HEADER))
        {
            *text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).into();
        }
        texts.retain(|text| !text.is_empty());
        message.content = texts.join(BETWEEN_BLOCKS);
        message.reasoning.take_if(|text| text.is_empty());
        let is_needless = role == Role::System || self.messages.len() > before;
        if !(texts.is_empty() && is_needless) {
            self.messages.push(message);
        }
        Ok(())
    }

    fn add_result(&mut self, mut result: Fields) -> Result<(), ApiError> {
        let (mut texts, mut unread_parts) = (Vec::<String>::new(), 0);
        for (kind, mut block) in blocks(&mut result, "content")? {
            unread_parts += usize::from(kind != "text");
            texts.push(if kind == "text" { block.require("text")? } else { unread_part(&kind) });
        }
        let mark = if result.flag("is_error")? { "Error: " } else { "" };
        let message = Message::new(Role::Tool, format!("{mark}{}", texts.join(BETWEEN_BLOCKS)));
        self.messages.push(Message {
            tool_call_id: Some(result.require("tool_use_id")?),
            unread_parts,
            ..message
        });
        Ok(())
    }
}
