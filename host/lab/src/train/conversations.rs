//! Files of conversations, one a line, each in the shape of a chat completion request.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use ws_chat::{Conversation, Role};
use ws_runtime::config::{read_text, records};
use ws_server::parse_conversation;

const MAX_FILE_BYTES: u64 = 64 << 20;

/// One line of a file.
#[derive(Debug)]
pub struct Line {
    /// The file and line, for errors.
    pub location: String,
    /// It has an assistant's turn after its first message.
    pub conversation: Conversation,
}

/// Reads every line that is not blank, or every item of an array.
pub fn read(path: &Path) -> Result<Vec<Line>> {
    let mut lines = Vec::new();
    for (location, line) in records(path, &read_text(path, MAX_FILE_BYTES)?)? {
        let conversation = parse_conversation(line.as_bytes()).map_err(|error| {
            anyhow!("{location}: {}", error.to_string().replace(" line 1 column", " column"))
        })?;
        ensure!(
            conversation.messages.iter().skip(1).any(|message| message.role == Role::Assistant),
            "{location}: expected a message and then an assistant's turn to learn, found none"
        );
        lines.push(Line { location, conversation });
    }
    ensure!(!lines.is_empty(), "{}: expected one conversation a line, found none", path.display());
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str =
        r#"{"messages":[{"role":"user","content":"a"},{"role":"assistant","content":"b"}]}"#;

    fn read_saved(text: &str) -> Result<Vec<Line>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), text).unwrap();
        read(file.path())
    }

    #[test]
    fn a_bom_crlf_and_blank_lines_are_fine() {
        let lines = read_saved(&format!("\u{feff}{GOOD}\r\n\r\n  \r\n{GOOD}\r\n")).unwrap();
        assert_eq!(lines.len(), 2);
        assert!(lines[1].location.ends_with("line 4"));
    }

    #[test]
    fn a_bad_line_is_reported_by_its_number() {
        for (bad, cause) in [
            ("{", "not valid JSON"),
            (r#"{"messages":[{"role":"robot","content":"a"}]}"#, "robot"),
            (r#"{"messages":[{"role":"user","content":"a"}]}"#, "an assistant's turn"),
        ] {
            let error = format!("{:#}", read_saved(&format!("{GOOD}\n\n{bad}\n")).unwrap_err());
            assert!(error.contains("line 3") && error.contains(cause), "{error}");
        }
    }
}
