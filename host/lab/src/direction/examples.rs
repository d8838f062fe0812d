//! Files of examples, one a line.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use ws_chat::{Message, Role};
use ws_core::files::json::mend_surrogates;
use ws_runtime::config::{plain_lines, read_text, records};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// What the model reads before it replies.
#[derive(Debug, PartialEq)]
pub enum Prompt {
    /// Rendered in the model's chat format.
    Chat(Vec<Message>),
    /// Read as it stands.
    Text(String),
}

/// One line of a file.
#[derive(Debug)]
pub struct Example {
    /// The file and line, for errors.
    pub location: String,
    pub prompt: Prompt,
    /// The assistant's reply, if the line gives one.
    pub reply: Option<String>,
}

#[derive(Deserialize)]
struct JsonLine {
    messages: Option<Vec<JsonMessage>>,
    text: Option<String>,
}

#[derive(Deserialize)]
struct JsonMessage {
    role: String,
    content: String,
}

/// Reads JSON lines if the file's name or first character says so, and plain text otherwise.
pub fn read(path: &Path) -> Result<Vec<Example>> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    let is_json = path.extension().is_some_and(|end| end == "jsonl" || end == "json")
        || text.trim_start().starts_with('{');
    let mut examples = Vec::new();
    for (location, line) in if is_json { records(path, &text)? } else { plain_lines(path, &text) } {
        let (prompt, reply) = if is_json {
            parse_json(line).with_context(|| location.clone())?
        } else {
            (Prompt::Chat(vec![Message::new(Role::User, line)]), None)
        };
        examples.push(Example { location, prompt, reply });
    }
    ensure!(!examples.is_empty(), "{}: expected one example a line, found none", path.display());
    Ok(examples)
}

fn parse_json(line: &str) -> Result<(Prompt, Option<String>)> {
    let mut messages = match serde_json::from_slice::<JsonLine>(&mend_surrogates(line.as_bytes()))?
    {
        JsonLine { messages: None, text: Some(text) } => return Ok((Prompt::Text(text), None)),
        JsonLine { messages: Some(messages), text: None } => {
            messages.into_iter().map(message).collect::<Result<Vec<_>>>()?
        }
        _ => bail!("expected exactly one of `messages` and `text`"),
    };
    let reply = messages.pop_if(|last| last.role == Role::Assistant).map(|last| last.content);
    ensure!(!messages.is_empty(), "expected a message before the assistant's reply");
    Ok((Prompt::Chat(messages), reply))
}

fn message(JsonMessage { role, content }: JsonMessage) -> Result<Message> {
    let roles = [Role::System, Role::Developer, Role::User, Role::Assistant];
    let Some(known) = roles.into_iter().find(|known| known.name() == role) else {
        bail!("expected the role system, developer, user or assistant, found `{role}`");
    };
    Ok(Message::new(known, content))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_saved(text: &str) -> Result<Vec<Example>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), text).unwrap();
        read(file.path())
    }

    #[test]
    fn a_plain_line_is_a_users_message_whatever_the_editor_added() {
        let examples = read_saved("\u{feff}Hello.\r\n\r\n\tGoodbye.\r\n").unwrap();
        let said = |text: &str| Prompt::Chat(vec![Message::new(Role::User, text)]);
        let prompts: Vec<_> = examples.into_iter().map(|example| example.prompt).collect();
        assert_eq!(prompts, [said("Hello."), said("Goodbye.")]);
    }

    #[test]
    fn a_last_message_from_the_assistant_is_the_reply() {
        let line =
            r#"{"messages":[{"role":"user","content":"a"},{"role":"assistant","content":"b"}]}"#;
        let example = read_saved(line).unwrap().remove(0);
        assert_eq!(example.prompt, Prompt::Chat(vec![Message::new(Role::User, "a")]));
        assert_eq!(example.reply.as_deref(), Some("b"));
    }

    #[test]
    fn a_bad_line_is_reported_by_its_number() {
        let error = read_saved("{\"text\": \"a\"}\n\n{\"prompt\": \"b\"}\n").unwrap_err();
        assert!(format!("{error:#}").contains("line 3: expected exactly one of"), "{error:#}");
    }
}
