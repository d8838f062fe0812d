//! Cuts text into sentences and chunks.

use std::ops::Range;

/// A text up to this long stays whole.
const WHOLE_BYTES: usize = 480;
/// The longest chunk of a longer one. Small models answer worse among many facts than from one.
const CHUNK_BYTES: usize = 320;

/// The byte ranges of the sentences and lines, without white space at their ends.
fn sentence_ranges(text: &str) -> Vec<Range<usize>> {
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

/// The sentences and lines, without white space at their ends.
pub fn sentences(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    sentence_ranges(text).into_iter().map(|range| &text[range])
}

/// Whether a text ends with a question mark.
pub fn asks(text: &str) -> bool {
    text.ends_with(['?', '？', '؟'])
}

/// The last sentence, if it is a question.
pub fn closing_question(text: &str) -> Option<&str> {
    sentences(tail(text, CHUNK_BYTES)).next_back().filter(|last| asks(last))
}

/// Consecutive parts that hold all of the text but the white space between them. They end at
/// paragraphs and sentences where they can.
pub fn chunks(text: &str) -> Vec<&str> {
    let text = text.trim();
    if text.len() <= WHOLE_BYTES {
        return if text.is_empty() { Vec::new() } else { vec![text] };
    }
    let mut packed: Vec<Range<usize>> = Vec::new();
    for part in sentence_ranges(text).into_iter().flat_map(|sentence| clauses(text, sentence)) {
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
