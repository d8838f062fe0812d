//! What the host searches for at the start of a turn.

use ws_core::policy::Message;

use super::passages::{TOOL, USER, call_answered};
use super::text;

/// A cue is kept short, because the embedder's input is limited and more text dilutes each word.
const REQUEST_BYTES: usize = 400;
const RESULT_BYTES: usize = 240;

/// The last user turn. In an agent loop the latest call and result follow it, because they name
/// what the next call is about. It is empty if there is neither.
pub fn of_turn(messages: &[Message]) -> String {
    let turns = || messages.iter().rev().filter(|message| [USER, TOOL].contains(&&*message.role));
    let mut parts = Vec::new();
    if let Some(request) = turns().find(|message| message.role == USER) {
        parts.push(gist(request.text.trim()).to_owned());
    }
    if let Some(result) = turns().next().filter(|message| message.role == TOOL) {
        parts.push(call_answered(result));
        parts.push(text::head(result.text.trim(), RESULT_BYTES).to_owned());
    }
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

/// The part of a message to search for. A long one is mostly pasted text, with its question at the
/// start or the end.
fn gist(request: &str) -> &str {
    if request.len() <= REQUEST_BYTES {
        return request;
    }
    match text::stated_and_asked(request).1 {
        "" => text::opening_question(request).unwrap_or(text::tail(request, REQUEST_BYTES)),
        asked => text::tail(asked, REQUEST_BYTES),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recall::passages::tests::{message, result};

    #[test]
    fn an_agent_loop_is_cued_by_its_request_and_its_latest_result() {
        let mut messages = vec![message(USER, "Plan it."), result("05:00"), result("06:00")];
        assert_eq!(of_turn(&messages), "Plan it.\ntide({\"port\":\"Oban\"})\n06:00");
        messages.push(message(USER, "And the wind?"));
        assert_eq!(of_turn(&messages), "And the wind?");
    }

    #[test]
    fn a_long_message_is_cued_by_its_question() {
        let notes = "The sea was calm. ".repeat(50);
        for text in [format!("{notes}Who steered?"), format!("Who steered? {notes}")] {
            assert_eq!(of_turn(&[message(USER, &text)]), "Who steered?");
        }
    }
}
