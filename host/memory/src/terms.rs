//! The exact terms of a text: the words and identifiers that an embedding blurs.

use std::collections::BTreeMap;

/// Characters that join the parts of an identifier. The FTS5 table's tokenizer has the same list.
const JOINERS: [char; 6] = ['_', '-', '.', '/', ':', '@'];
const MAX_CHARS: usize = 64;
const WORD: f32 = 1.0;
const IDENTIFIER: f32 = 4.0;

/// English words that say nothing of a subject; sorted.
#[rustfmt::skip]
const STOP_WORDS: &[&str] = &[
    "about", "again", "all", "also", "am", "an", "and", "any", "are", "as", "at", "be", "been",
    "but", "by", "can", "could", "did", "do", "does", "don", "for", "from", "had", "has", "have",
    "he", "her", "here", "him", "his", "how", "if", "in", "into", "is", "it", "its", "just", "ll",
    "me", "my", "no", "not", "now", "of", "on", "or", "our", "out", "please", "re", "she",
    "should", "so", "some", "tell", "than", "that", "the", "their", "them", "then", "there",
    "these", "they", "this", "those", "to", "too", "up", "us", "ve", "very", "was", "we", "were",
    "what", "when", "where", "which", "while", "who", "whom", "whose", "why", "will", "with",
    "would", "yes", "yet", "you", "your", "yours", "yourself", "yourselves",
];

/// Lower-case terms, each with whether it is an identifier.
#[derive(Clone, Debug, Default)]
pub(crate) struct Terms(BTreeMap<String, bool>);

impl Terms {
    /// A joined term, such as `src/main.rs`, counts whole and by its parts.
    pub(crate) fn of(text: &str) -> Self {
        let mut terms = Self::default();
        for run in text.split(|c: char| !c.is_alphanumeric() && !JOINERS.contains(&c)) {
            let whole = run.trim_matches(JOINERS);
            terms.add(whole);
            if whole.contains(JOINERS) {
                for part in whole.split(JOINERS) {
                    terms.add(part);
                }
            }
        }
        terms
    }

    fn add(&mut self, word: &str) {
        let term: String = word.chars().take(MAX_CHARS).flat_map(char::to_lowercase).collect();
        let is_letter = term.len() == 1 && !term.starts_with(|c: char| c.is_ascii_digit());
        if term.is_empty() || is_letter || STOP_WORDS.binary_search(&term.as_str()).is_ok() {
            return;
        }
        *self.0.entry(term).or_default() |= is_identifier(word);
    }

    /// Each term with its weight.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, f32)> {
        self.0.iter().map(|(term, &exact)| (term.as_str(), if exact { IDENTIFIER } else { WORD }))
    }

    /// The share of these terms' weight that `other` holds.
    pub(crate) fn overlap(&self, other: &Self) -> f32 {
        let (mut held, mut all) = (0.0, 0.0);
        for (term, weight) in self.iter() {
            all += weight;
            if other.0.contains_key(term) {
                held += weight;
            }
        }
        held / f32::max(all, WORD)
    }

    /// Whether `other` holds one of these identifiers.
    pub(crate) fn shares_identifier(&self, other: &Self) -> bool {
        self.0.iter().any(|(term, &exact)| exact && other.0.contains_key(term))
    }
}

/// Whether a word looks like a code, a number, a path or a name from a program.
fn is_identifier(word: &str) -> bool {
    let has_digit = word.len() >= 3 && word.contains(|c: char| c.is_ascii_digit());
    // Hyphens and short forms such as `e.g` do not count, because ordinary prose has them.
    let is_joined = word.len() >= 4 && word.contains(['_', '.', '/', ':', '@']);
    let mut pairs = word.chars().zip(word.chars().skip(1));
    has_digit || is_joined || pairs.any(|(a, b)| a.is_lowercase() && b.is_uppercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stop_words_are_sorted_for_their_search() {
        assert!(STOP_WORDS.is_sorted());
    }

    #[test]
    fn identifiers_count_whole_and_by_their_parts() {
        let terms = Terms::of("What's in \"ZX-4821\", or getUser?");
        let expected = [("4821", 4.0), ("getuser", 4.0), ("zx", 1.0), ("zx-4821", 4.0)];
        assert_eq!(terms.iter().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn overlap_is_the_share_of_the_cue_that_is_held() {
        let cue = Terms::of("the status of A100");
        assert_eq!(cue.overlap(&Terms::of("a100 is late")), 0.8);
        assert_eq!(cue.overlap(&Terms::of("status: late")), 0.2);
        assert_eq!(Terms::of("what is it?").overlap(&cue), 0.0);
    }
}
