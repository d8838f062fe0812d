//! Cuts text into sentences and chunks, and tells what it states from what it asks.

use std::ops::Range;

/// A text up to this long stays whole.
const WHOLE_BYTES: usize = 480;
/// The longest chunk of a longer one. Small models answer worse among many facts than from one.
const CHUNK_BYTES: usize = 320;

/// How English sentences begin that ask for something without a question mark.
const REQUESTS: [&str; 14] = [
    "answer",
    "explain",
    "find",
    "give me",
    "how do",
    "look up",
    "reply with",
    "respond with",
    "show me",
    "tell me",
    "what is",
    "what's",
    "where is",
    "who is",
];
/// A question that holds one of these states something too.
const STATEMENTS: [&str; 3] = ["remember that", "note that", "know that"];

/// The byte ranges of the sentences and lines, without white space at their ends.
fn sentences(text: &str) -> Vec<Range<usize>> {
    let mut ends = Vec::new();
    for (at, character) in text.char_indices() {
        let end = at + character.len_utf8();
        let is_end = match character {
            '\n' | '。' | '！' | '？' => true,
            '.' | '!' | '?' => text[end..].starts_with(char::is_whitespace),
            _ => false,
        };
        ends.extend(is_end.then_some(end));
    }
    ends.push(text.len());
    let mut start = 0;
    let ranges = ends.into_iter().map(|end| trimmed(text, std::mem::replace(&mut start, end)..end));
    ranges.filter(|range| !range.is_empty()).collect()
}

fn trimmed(text: &str, range: Range<usize>) -> Range<usize> {
    let rest = text[range.clone()].trim_start();
    let start = range.end - rest.len();
    start..start + rest.trim_end().len()
}

fn asks(sentence: &str) -> bool {
    let lower = sentence.to_lowercase();
    let opening = lower.strip_prefix("please ").unwrap_or(&lower);
    let requests = REQUESTS.iter().any(|words| {
        opening.strip_prefix(words).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
    });
    (requests || lower.ends_with(['?', '？']))
        && !STATEMENTS.iter().any(|words| lower.contains(words))
}

/// Splits a message into what it states and the questions that it ends on. Either may be empty.
pub fn stated_and_asked(text: &str) -> (&str, &str) {
    let ranges = sentences(text);
    let questions = ranges.iter().rev().take_while(|&range| asks(&text[range.clone()]));
    let (stated, asked) = text.split_at(questions.last().map_or(text.len(), |range| range.start));
    (stated.trim(), asked.trim())
}

/// The first sentence, if it asks for something.
pub fn opening_question(text: &str) -> Option<&str> {
    let opening = head(text, WHOLE_BYTES);
    sentences(opening).into_iter().next().map(|range| &opening[range]).filter(|first| asks(first))
}

/// Consecutive parts that hold all of the text but the white space between them. They end at
/// paragraphs and sentences where they can.
pub fn chunks(text: &str) -> Vec<&str> {
    let text = text.trim();
    if text.len() <= WHOLE_BYTES {
        return if text.is_empty() { Vec::new() } else { vec![text] };
    }
    let mut packed: Vec<Range<usize>> = Vec::new();
    for part in sentences(text).into_iter().flat_map(|sentence| clauses(text, sentence)) {
        match packed.last_mut() {
            Some(last)
                if part.end - last.start <= CHUNK_BYTES
                    && !text[last.end..part.start].contains("\n\n") =>
            {
                last.end = part.end;
            }
            _ => packed.push(part),
        }
    }
    packed.into_iter().map(|range| &text[range]).collect()
}

/// Cuts a sentence that is longer than a chunk after a record, a clause or a word, in that order
/// of choice.
fn clauses(text: &str, mut rest: Range<usize>) -> Vec<Range<usize>> {
    let mut parts = Vec::new();
    while rest.len() > CHUNK_BYTES {
        let window = head(&text[rest.clone()], CHUNK_BYTES);
        let length = ["},", "; ", ", ", ",", " "]
            .iter()
            .filter_map(|mark| Some(window.rfind(mark)? + mark.len()))
            .find(|&length| length >= CHUNK_BYTES / 4)
            .unwrap_or(window.len());
        parts.push(trimmed(text, rest.start..rest.start + length));
        rest = trimmed(text, rest.start + length..rest.end);
    }
    parts.push(rest);
    parts
}

/// At most the first `bytes` bytes.
pub fn head(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// At most the last `bytes` bytes.
pub fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_questions_that_a_message_ends_on_are_not_statements() {
        for (message, stated) in [
            ("What is my port?", ""),
            ("Please tell me the port. Answer briefly.", ""),
            ("My port is 80.1. Is that free?", "My port is 80.1."),
            ("Is 80 free? I use it.", "Is 80 free? I use it."),
            ("Findings are due on Friday.", "Findings are due on Friday."),
            ("Can you remember that I use vim?", "Can you remember that I use vim?"),
        ] {
            assert_eq!(stated_and_asked(message).0, stated);
        }
    }

    #[test]
    fn chunks_are_short_and_lose_only_white_space() {
        let visible = |text: &str| text.split_whitespace().collect::<String>();
        for unit in ["The tide turns at six. ", "é", r#"{"id":7,"ok":true},"#, "word \n\n", "a   "]
        {
            let text = unit.repeat(400);
            let parts = chunks(&text);
            assert!(parts.iter().all(|part| (1..=CHUNK_BYTES).contains(&part.len())), "{unit}");
            assert_eq!(visible(&parts.concat()), visible(&text));
        }
    }

    #[test]
    fn chunks_end_with_sentences() {
        let text = "The tide turns at six. ".repeat(40);
        assert!(chunks(&text).iter().all(|part| part.starts_with("The") && part.ends_with("six.")));
    }
}
