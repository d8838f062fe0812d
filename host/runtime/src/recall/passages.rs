//! A conversation, cut into the passages that memory deals in.

use std::collections::HashMap;
use std::ops::Range;

use ws_core::Token;
use ws_core::policy::Message;
use ws_memory::{Draft, Episode, Key};
use ws_tokenizer::Tokenizer;

use super::text;

/// The role, and the tag, of what a user stated.
pub const USER: &str = "user";
/// The same for what a tool returned.
pub const TOOL: &str = "tool";
/// The same for what the model wrote.
pub const ASSISTANT: &str = "assistant";

/// The most that is kept of a call's arguments, or of a question that a passage answers.
const LEAD_BYTES: usize = 200;
/// A shorter text says little on its own: it may be a bare answer, or be in another by chance.
const BRIEF_BYTES: usize = 24;

/// Where a passage was said.
pub struct Origin {
    /// The message's index.
    pub message: usize,
    /// Counted from the end of that message's text.
    pub bytes: Range<usize>,
}

/// Passages in the order that they were said. A draft's outcome is a stretch of one message, and
/// its tag is that message's role. Those that are to be stored have a key.
pub fn passages(messages: &[Message]) -> Vec<(Draft, Origin)> {
    let mut passages = Vec::new();
    let mut repeats: HashMap<Key, usize> = HashMap::new();
    for (index, message) in messages.iter().enumerate() {
        let role = message.role.as_str();
        let (goal, decision, said) = match role {
            USER => {
                let stated = text::stated_and_asked(&message.text).0;
                let question = question_answered(stated, messages[..index].last());
                if question.is_empty() && is_one_word(stated) {
                    continue;
                }
                (question, String::new(), stated)
            }
            TOOL => ("", call_answered(message), message.text.as_str()),
            _ => ("", String::new(), message.text.as_str()),
        };
        for chunk in text::chunks(said) {
            let key = matches!(role, USER | TOOL).then(|| {
                let parts = [role, goal, decision.as_str(), chunk];
                let repeat = repeats.entry(Key::new(&parts, 0)).or_default();
                *repeat += 1;
                Key::new(&parts, *repeat - 1)
            });
            let (goal, decision) = (goal.to_owned(), decision.clone());
            // A chunk is a slice of the message's text.
            let from_end =
                message.text.as_bytes().as_ptr_range().end.addr() - chunk.as_ptr().addr();
            let origin = Origin { message: index, bytes: from_end - chunk.len()..from_end };
            passages.push((Draft { goal, decision, key, ..said_by(role, chunk) }, origin));
        }
    }
    passages
}

/// A passage that is text alone.
pub fn said_by(role: &str, text: &str) -> Draft {
    Draft { outcome: text.into(), tags: vec![role.into()], ..Draft::default() }
}

/// The call that a tool's result answers, as `name(arguments)`; empty if it is not known.
pub fn call_answered(result: &Message) -> String {
    result.calls.last().map_or_else(String::new, |(name, arguments)| {
        // Cut before it is trimmed, since many results may answer one call that is mostly blank.
        let arguments = text::head(arguments, 8 * LEAD_BYTES).trim();
        format!("{}({})", text::head(name, LEAD_BYTES), text::head(arguments, LEAD_BYTES))
    })
}

/// A brief statement is kept with the assistant's question before it.
fn question_answered<'a>(stated: &str, previous: Option<&'a Message>) -> &'a str {
    previous
        .filter(|previous| previous.role == ASSISTANT && stated.len() < BRIEF_BYTES)
        .map_or("", |previous| text::tail(text::stated_and_asked(&previous.text).1, LEAD_BYTES))
}

/// Whether a text is one short word, such as a greeting or a role's name between control markers.
fn is_one_word(text: &str) -> bool {
    let word = text.trim_end_matches(['.', '!']);
    word.len() < BRIEF_BYTES && word.chars().all(|character| character.is_ascii_alphabetic())
}

/// Whether `passage` already says all that `episode` does.
pub fn covers(passage: &Draft, episode: &Episode) -> bool {
    let Episode { goal, decision, outcome, .. } = episode;
    if goal.is_empty() && decision.is_empty() && outcome.len() >= BRIEF_BYTES {
        return passage.outcome.contains(outcome.as_str());
    }
    passage.outcome == *outcome && passage.decision == *decision && passage.goal == *goal
}

/// The text of each stretch between control markers that is more than a word.
pub fn between_markers(tokenizer: &Tokenizer, tokens: &[Token]) -> Vec<String> {
    let stretches = tokens.split(|&token| tokenizer.is_special(token));
    stretches
        .map(|tokens| tokenizer.decode(tokens))
        .filter(|text| !is_one_word(text.trim()))
        .collect()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn message(role: &str, text: &str) -> Message {
        Message { role: role.into(), text: text.into(), ..Message::default() }
    }

    pub fn result(text: &str) -> Message {
        Message { calls: vec![("tide".into(), r#"{"port":"Oban"}"#.into())], ..message(TOOL, text) }
    }

    fn stored(messages: &[Message]) -> Vec<Draft> {
        let drafts = passages(messages).into_iter().map(|(draft, _)| draft);
        drafts.filter(|passage| passage.key.is_some()).collect()
    }

    #[test]
    fn statements_and_results_are_stored_with_what_they_answer() {
        let messages = [
            message("system", "You plan crossings."),
            message(USER, "Hello!"),
            message(USER, "I sail on Friday. When is high water?"),
            message(ASSISTANT, "Good. From which port?"),
            message(USER, "Oban"),
            result("06:00"),
        ];
        let texts: Vec<String> =
            stored(&messages).into_iter().map(|draft| Episode::from(draft).text()).collect();
        let expected =
            ["I sail on Friday.", "From which port?\nOban", "tide({\"port\":\"Oban\"})\n06:00"];
        assert_eq!(texts, expected);
    }

    #[test]
    fn a_resent_history_keeps_its_keys_and_words_said_again_get_a_new_one() {
        let messages = ["I use vim.", "I use nano.", "I use vim."].map(|text| message(USER, text));
        let (earlier, later) = (stored(&messages[..2]), stored(&messages));
        assert_eq!(earlier, later[..2]);
        assert_ne!(later[2].key, later[0].key);
    }
}
