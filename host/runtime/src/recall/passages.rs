//! Messages, cut into the passages that memory deals in.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use ws_core::Token;
use ws_core::policy::Message;
use ws_memory::{Episode, Role, text};
use ws_tokenizer::Tokenizer;

/// The most that is kept of a call's arguments, or of a question that a passage answers.
const LEAD_BYTES: usize = 200;
/// The most of a call's arguments that tell it from another call.
const HASHED_BYTES: usize = 16 << 10;
const NAME_BYTES: usize = 64;
/// A shorter message says little without the question that it answers.
const BRIEF_BYTES: usize = 24;

/// Where a passage was said.
pub struct Origin {
    /// The message's index.
    pub message: usize,
    /// Counted from the end of that message's text.
    pub bytes: Range<usize>,
}

/// Passages in the order that they were said. Each one's outcome is a stretch of one message.
/// Those of instructions have no role.
pub fn passages(messages: &[Message], time: i64) -> Vec<(Episode, Origin)> {
    let mut passages = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let name = message.name.as_deref().map(|name| text::head(name, NAME_BYTES).trim());
        let name = name.filter(|name| !name.is_empty()).map(str::to_owned);
        let blank = match Role::named(&message.role) {
            Some(Role::Tool) => {
                Episode { decision: call_answered(message), ..Episode::said_by(Role::Tool, "") }
            }
            Some(role) => {
                let question = question_answered(message, messages[..index].last());
                Episode {
                    name,
                    goal: question.unwrap_or_default().into(),
                    ..Episode::said_by(role, "")
                }
            }
            None => Episode::default(),
        };
        for (part, chunk) in text::chunks(&message.text).into_iter().enumerate() {
            // A chunk is a slice of the message's text.
            let from_end =
                message.text.as_bytes().as_ptr_range().end.addr() - chunk.as_ptr().addr();
            let origin = Origin { message: index, bytes: from_end - chunk.len()..from_end };
            passages.push((
                Episode { time, outcome: chunk.into(), continues: part > 0, ..blank.clone() },
                origin,
            ));
        }
    }
    passages
}

/// The passages of a text that this server's model wrote.
pub fn generated(reply: &str, time: i64) -> Vec<Episode> {
    let passage = |(part, chunk)| Episode {
        time,
        generated: true,
        continues: part > 0,
        ..Episode::said_by(Role::Assistant, chunk)
    };
    text::chunks(reply).into_iter().enumerate().map(passage).collect()
}

/// The call that a tool's result answers, as `name(arguments)`; empty if it is not known.
pub fn call_answered(result: &Message) -> String {
    let Some((name, arguments)) = result.calls.last() else {
        return result.name.as_deref().map_or("", |name| text::head(name, LEAD_BYTES)).into();
    };
    // Cut before it is trimmed, since many results may answer one call that is mostly blank.
    let start = text::head(arguments, HASHED_BYTES).trim();
    let (name, kept) = (text::head(name, LEAD_BYTES), text::head(start, LEAD_BYTES));
    if kept.len() == start.len() && arguments.len() <= HASHED_BYTES {
        return format!("{name}({kept})");
    }
    // Two calls that begin alike must not pass for the same call.
    let mut hasher = DefaultHasher::new();
    (start, text::tail(arguments, HASHED_BYTES), arguments.len()).hash(&mut hasher);
    format!("{name}({kept}… #{:08x})", hasher.finish() as u32)
}

/// A user's brief statement is kept with the assistant's question before it.
fn question_answered<'a>(message: &Message, previous: Option<&'a Message>) -> Option<&'a str> {
    let said = message.text.trim();
    let is_brief =
        message.role == Role::User.name() && said.len() < BRIEF_BYTES && !text::asks(said);
    let previous =
        previous.filter(|previous| is_brief && previous.role == Role::Assistant.name())?;
    text::closing_question(previous.text.trim_end())
        .map(|question| text::tail(question, LEAD_BYTES))
}

/// The text between control markers, as messages. A stretch whose first line names a role has that
/// role, and so has the one after a stretch that only names it.
pub fn between_markers(tokenizer: &Tokenizer, tokens: &[Token]) -> Vec<Message> {
    let (mut messages, mut role) = (Vec::new(), Role::User.name());
    for stretch in tokens.split(|&token| tokenizer.is_special(token)) {
        let stretch = tokenizer.decode(stretch);
        let (first, rest) = stretch.trim().split_once('\n').unwrap_or((stretch.trim(), ""));
        let named = ["system", "developer", "user", "assistant", "tool"]
            .into_iter()
            .find(|&name| name == first);
        role = named.unwrap_or(role);
        let text = if named.is_some() { rest } else { stretch.trim() };
        // One short word alone is markup too, such as a channel's name.
        let is_label = named.is_none()
            && text.len() < BRIEF_BYTES
            && text.chars().all(|letter| letter.is_ascii_lowercase());
        if !text.is_empty() && !is_label {
            messages.push(Message { role: role.into(), text: text.into(), ..Message::default() });
        }
    }
    messages
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn message(role: &str, text: &str) -> Message {
        Message { role: role.into(), text: text.into(), ..Message::default() }
    }

    pub fn result(text: &str) -> Message {
        Message {
            calls: vec![("tide".into(), r#"{"port":"Oban"}"#.into())],
            ..message("tool", text)
        }
    }

    #[test]
    fn brief_answers_and_results_are_kept_with_what_they_answer() {
        let messages = [
            message("assistant", "Good. From which port?"),
            message("user", "Oban"),
            result("06:00"),
        ];
        let texts: Vec<String> =
            passages(&messages, 0).iter().map(|(passage, _)| passage.text()).collect();
        assert_eq!(texts[1..], ["From which port?\nOban", "tide({\"port\":\"Oban\"})\n06:00"]);
    }

    #[test]
    fn long_calls_that_begin_alike_stay_apart() {
        let call = |end: &str| {
            let arguments = format!("{}{end}", "x".repeat(500));
            call_answered(&Message { calls: vec![("run".into(), arguments.into())], ..result("") })
        };
        assert!(call("a") != call("b") && call("a") == call("a") && call("a").len() < 250);
    }

    #[test]
    fn a_raw_prompts_roles_are_read_from_its_markup() {
        let tokenizer = Tokenizer::of_bytes(&["<s>", "</s>"], &[], None);
        let tokens = tokenizer.encode_markup(
            "<s>system\nBe brief.</s>\n<s>user</s>\n\nHello there.</s><s>assistant\n",
        );
        let expected = [message("system", "Be brief."), message("user", "Hello there.")];
        assert_eq!(between_markers(&tokenizer, &tokens.unwrap()), expected);
    }
}
