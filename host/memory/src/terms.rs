//! The terms of a text, which lexical search matches: stems, identifiers, and pairs of letters in
//! scripts that have no spaces.

use std::collections::{BTreeMap, BTreeSet};

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;
use unicode_script::{Script, UnicodeScript};

use crate::text::sentences;

/// Characters that join the parts of an identifier. The FTS5 table's tokenizer has the same list.
const JOINERS: [char; 6] = ['_', '-', '.', '/', ':', '@'];
const MAX_CHARS: usize = 64;

/// A text's terms.
#[derive(Clone, Debug, Default)]
pub(crate) struct Terms {
    /// How often each occurs.
    pub counts: BTreeMap<String, u32>,
    /// Those that look like a code, a number, a path or a name from a program.
    pub identifiers: BTreeSet<String>,
    /// The identifiers, and words with a capital that does not start their sentence.
    pub names: BTreeSet<String>,
}

impl Terms {
    /// A joined term, such as `src/main.rs`, counts whole and by its parts.
    pub fn of(text: &str) -> Self {
        let mut terms = Self::default();
        let text: String = text.nfkc().collect();
        let is_break =
            |c: char| !(c.is_alphanumeric() || is_combining_mark(c) || JOINERS.contains(&c));
        for sentence in sentences(&text) {
            for (index, run) in sentence.split(is_break).filter(|run| !run.is_empty()).enumerate() {
                run.split(is_unspaced).for_each(|word| terms.add_joined(word, index == 0));
                run.split(|c| !is_unspaced(c)).for_each(|letters| terms.add_unspaced(letters));
            }
        }
        terms
    }

    fn add_joined(&mut self, word: &str, is_first: bool) {
        let whole = word.trim_matches(JOINERS);
        if whole.contains(JOINERS) && is_identifier(whole) {
            self.add_word(whole, is_first);
        }
        for part in whole.split(JOINERS).filter(|part| !part.is_empty()) {
            self.add_word(part, is_first);
        }
    }

    fn add_word(&mut self, word: &str, is_first: bool) {
        let (is_exact, lower) = (is_identifier(word), fold(word));
        let term = if is_exact { lower } else { stem(lower) };
        if is_exact {
            self.identifiers.insert(term.clone());
        }
        if is_exact || (!is_first && word.len() > 1 && word.starts_with(char::is_uppercase)) {
            self.names.insert(term.clone());
        }
        *self.counts.entry(term).or_default() += 1;
    }

    /// Most words there have one or two letters. In Chinese, one letter means something alone.
    fn add_unspaced(&mut self, run: &str) {
        let letters: Vec<char> = run.chars().collect();
        let alone =
            letters.iter().filter(|letter| letters.len() == 1 || letter.script() == Script::Han);
        for term in alone.map(char::to_string).chain(letters.windows(2).map(String::from_iter)) {
            *self.counts.entry(term).or_default() += 1;
        }
    }

    pub fn holds(&self, term: &str) -> bool {
        self.counts.contains_key(term)
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.counts.keys().map(String::as_str)
    }

    /// The number of terms, with their repeats.
    pub fn length(&self) -> u32 {
        self.counts.values().sum()
    }

    /// Whether `other` holds one of these names or identifiers.
    pub fn shares_name(&self, other: &Self) -> bool {
        self.names.iter().any(|name| other.holds(name))
    }
}

/// Korean has spaces, but joins its particles to their words.
fn is_unspaced(letter: char) -> bool {
    use Script::{Han, Hangul, Hiragana, Katakana, Khmer, Lao, Myanmar, Thai, Tibetan};
    letter == 'ー'
        || !letter.is_ascii()
            && matches!(
                letter.script(),
                Han | Hiragana | Katakana | Hangul | Thai | Lao | Khmer | Myanmar | Tibetan
            )
}

/// In lower case, and without the accents of Latin letters, which people often leave out.
pub(crate) fn fold(word: &str) -> String {
    let lower = word.chars().take(MAX_CHARS).flat_map(char::to_lowercase);
    match word.chars().next() {
        Some(first) if !word.is_ascii() && first.script() == Script::Latin => {
            lower.nfd().filter(|&letter| !is_combining_mark(letter)).collect()
        }
        _ => lower.collect(),
    }
}

/// The script picks the language, so all Latin text is stemmed as English.
fn stem(word: String) -> String {
    let algorithm = match word.chars().next().map(|first| first.script()) {
        Some(Script::Latin) => Algorithm::English,
        Some(Script::Cyrillic) => Algorithm::Russian,
        Some(Script::Greek) => Algorithm::Greek,
        Some(Script::Arabic) => Algorithm::Arabic,
        _ => return word,
    };
    let stem = Stemmer::create(algorithm).stem(&word).into_owned();
    if stem.is_empty() { word } else { stem }
}

fn is_identifier(word: &str) -> bool {
    let digits = word.chars().filter(char::is_ascii_digit).count();
    // One or two digits alone are more often a count than a name.
    let is_code = digits > 0 && (word.len() > digits || digits >= 3);
    // Hyphens and short forms such as `e.g` do not count, because ordinary prose has them.
    let is_joined = word.len() >= 4 && word.contains(['_', '.', '/', ':', '@']);
    let mut pairs = word.chars().zip(word.chars().skip(1));
    is_code || is_joined || pairs.any(|(a, b)| a.is_lowercase() && b.is_uppercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn terms(text: &str) -> Vec<String> {
        Terms::of(text).counts.into_keys().collect()
    }

    #[test]
    fn identifiers_count_whole_and_by_their_parts() {
        let text = "Is \"ZX-4821\" in getUser, Ada?";
        assert_eq!(terms(text), ["4821", "ada", "getuser", "in", "is", "zx", "zx-4821"]);
        assert_eq!(Vec::from_iter(Terms::of(text).identifiers), ["4821", "getuser", "zx-4821"]);
        assert!(Terms::of(text).names.contains("ada") && !Terms::of(text).names.contains("is"));
    }

    #[test]
    fn forms_and_spellings_of_a_word_are_one_term() {
        for (one, other) in [
            ("diabetic", "Diabetes"),
            ("caf\u{e9}", "cafe\u{301}"),
            ("Zoë", "zoe"),
            ("４８２１", "4821"),
            ("кошка", "кошки"),
        ] {
            assert_eq!(terms(one), terms(other));
        }
    }

    #[test]
    fn a_script_without_spaces_is_cut_into_pairs() {
        assert_eq!(terms("花生K7。"), ["k7", "生", "花", "花生"]);
        assert_eq!(terms("แมว"), ["มว", "แม"]);
    }
}
