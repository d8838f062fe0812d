//! Words, identifiers and sentences.

/// Words that tell no two facts apart.
const FILLERS: &[&str] = &[
    "a", "an", "the", "of", "for", "s", "that", "this", "please", "remember", "note", "hi",
    "hello", "thanks",
];

pub fn listed(list: &[&str], word: &str) -> bool {
    list.contains(&word)
}

/// In lower case. `K-7`, `get_order` and `10.0.0.1` are one word each.
pub fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|letter: char| !letter.is_alphanumeric() && !"-_.@".contains(letter))
        .map(|word| word.trim_end_matches(['-', '_', '.', '@']).to_lowercase())
        .filter(|word| !word.is_empty())
}

/// The [`words`] that are no fillers.
pub fn terms(text: &str) -> Vec<String> {
    words(text).filter(|word| !listed(FILLERS, word)).collect()
}

/// Whether a word is a number, a code or an address, which only an exact match stands for.
pub fn is_identifier(word: &str) -> bool {
    word.contains(|letter: char| letter.is_ascii_digit() || letter == '@')
}

/// Each with the mark that ends it, unless that is a full stop or a line's end.
pub fn sentences(text: &str) -> impl Iterator<Item = &str> {
    let parts = text.lines().flat_map(|line| line.split(". "));
    let parts = parts.flat_map(|part| part.split_inclusive(['!', '?', '？']));
    parts.map(str::trim).filter(|part| !part.is_empty())
}

/// Whether a text only asks. "Can you remember that …?" states something too.
pub fn only_asks(text: &str) -> bool {
    let lower = text.to_lowercase();
    let asks = |sentence: &str| sentence.ends_with(['?', '？']) || terms(sentence).is_empty();
    let states = ["remember that", "note that", "know that"].iter().any(|cue| lower.contains(cue));
    !states && sentences(text).all(asks)
}
