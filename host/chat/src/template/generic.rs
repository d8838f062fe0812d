//! Tools for a template that has none: they become system, user and assistant text.

use super::pyjson::Style;
use super::{call_json, function_json};
use crate::reply::{CALL_CLOSE, CALL_OPEN, text_call_head};
use crate::{Conversation, Message, Role, Tool};

const HOW_TO_CALL: &str = r#"You can call functions.
To call one, write its name and arguments as JSON between <tool_call> and </tool_call>, then stop.
Its result comes back between <tool_response> and </tool_response>; use that to answer.
If no function helps, answer directly.

Two examples, with functions that you do not have:

User: What is 12 plus 30?
Assistant: <tool_call>
{"name": "add", "arguments": {"a": 12, "b": 30}}
</tool_call>
User: <tool_response>
42
</tool_response>
Assistant: 12 plus 30 is 42.

User: Who wrote Emma?
Assistant: <tool_call>
{"name": "find_book", "arguments": {"title": "Emma"}}
</tool_call>
User: <tool_response>
{"author": "Jane Austen"}
</tool_response>
Assistant: Jane Austen wrote Emma."#;

/// The messages with no tool role and no calls. The tools are described in the system message, or
/// in the first user message if the template does not show one.
pub(super) fn rewrite(conversation: &Conversation, supports_system: bool) -> Vec<Message> {
    let mut messages: Vec<Message> = Vec::new();
    let mut after_result = false;
    for message in &conversation.messages {
        if message.role == Role::Tool {
            let result = result_text(message);
            match messages.last_mut() {
                Some(last) if after_result => append(&mut last.content, "\n", &result),
                _ => messages.push(Message::new(Role::User, result)),
            }
        } else {
            let content = with_calls(message);
            messages.push(Message { content, tool_calls: Vec::new(), ..message.clone() });
        }
        after_result = message.role == Role::Tool;
    }

    if conversation.offered_tools().is_empty() {
        return messages;
    }
    let tool_prompt = tool_prompt(conversation.offered_tools());
    let first_user = messages.iter().position(|message| message.role == Role::User);
    if let Some(index) = first_user.filter(|_| !supports_system) {
        messages[index].content.insert_str(0, &format!("{tool_prompt}\n\n"));
    } else if let Some(Message { role: Role::System | Role::Developer, content, .. }) =
        messages.first_mut()
    {
        append(content, "\n\n", &tool_prompt);
    } else {
        messages.insert(0, Message::new(Role::System, tool_prompt));
    }
    messages
}

pub(super) fn result_text(result: &Message) -> String {
    format!("<tool_response>\n{}\n</tool_response>", result.content)
}

/// A message's content, and then its calls as the model would write them.
pub(super) fn with_calls(message: &Message) -> String {
    let mut content = message.content.clone();
    for call in &message.tool_calls {
        let body = match call.is_text {
            true => text_call_head(&call.name) + &call.arguments,
            false => format!("\n{}\n", Style::default().dump(&call_json(call))),
        };
        append(&mut content, "\n", &format!("{CALL_OPEN}{body}{CALL_CLOSE}"));
    }
    content
}

fn tool_prompt(tools: &[Tool]) -> String {
    let lines: Vec<String> =
        tools.iter().map(|tool| Style::default().dump(&function_json(tool))).collect();
    let list = lines.join("\n");
    format!("{HOW_TO_CALL}\n\nThe functions that you have:\n<tools>\n{list}\n</tools>")
}

pub(super) fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() {
        text.push_str(separator);
    }
    text.push_str(more);
}
