//! The control markers of a vocabulary.

use std::collections::{BTreeSet, HashMap};

use ws_core::Token;

use super::Part;

pub(super) struct Special {
    pub(super) name: String,
    pub(super) token: Token,
    /// Whether it swallows the whitespace before it.
    pub(super) strips_before: bool,
    /// Whether it swallows the whitespace after it.
    pub(super) strips_after: bool,
}

/// Whether an added token that is not flagged as special is a marker all the same, as
/// `<tool_call>` and `[INST]` are. Others, such as runs of spaces, are ordinary words.
pub(super) fn looks_like_markup(name: &str) -> bool {
    matches!(name.as_bytes(), [b'<', _, .., b'>'] | [b'[', _, .., b']'])
}

/// Marks Gemma's vocabulary. Its markers are all special, and its other added tokens in brackets
/// are HTML tags, which are text.
pub(super) const GEMMA_MARKER: &str = "<start_of_turn>";

#[derive(Default)]
pub(super) struct Specials {
    pub(super) list: Vec<(String, Token)>,
    by_name: HashMap<String, Token>,
    by_token: HashMap<Token, Special>,
    /// The lengths of the names that begin with each character.
    lengths: HashMap<char, BTreeSet<usize>>,
}

impl Specials {
    pub(super) fn new(members: impl Iterator<Item = Special>) -> Self {
        let mut specials = Self::default();
        for special in members {
            let Some(first) = special.name.chars().next() else { continue };
            specials.lengths.entry(first).or_default().insert(special.name.len());
            specials.list.push((special.name.clone(), special.token));
            specials.by_name.insert(special.name.clone(), special.token);
            specials.by_token.insert(special.token, special);
        }
        specials.list.sort_by_key(|entry| entry.1);
        specials
    }

    pub(super) fn named(&self, name: &str) -> Option<Token> {
        self.by_name.get(name).copied()
    }

    pub(super) fn contains(&self, token: Token) -> bool {
        self.by_token.contains_key(&token)
    }

    /// Cuts a text at each name: the leftmost first, and there the longest.
    pub(super) fn split<'a>(&self, text: &'a str) -> Vec<Part<'a>> {
        let mut parts = Vec::new();
        let mut done = 0;
        for (start, first) in text.char_indices() {
            if start >= done
                && let Some(lengths) = self.lengths.get(&first)
                && let Some((len, token)) = lengths
                    .iter()
                    .rev()
                    .find_map(|&len| Some((len, self.named(text.get(start..start + len)?)?)))
            {
                parts.extend([Part::Text(&text[done..start]), Part::Token(token)]);
                done = start + len;
            }
        }
        parts.push(Part::Text(&text[done..]));
        parts
    }

    /// Trims the whitespace that the special tokens on either side of a text strip.
    pub(super) fn trim<'a>(
        &self,
        before: Option<Token>,
        mut text: &'a str,
        after: Option<Token>,
    ) -> &'a str {
        let special = |token: Option<Token>| self.by_token.get(&token?);
        if special(before).is_some_and(|special| special.strips_after) {
            text = text.trim_start();
        }
        if special(after).is_some_and(|special| special.strips_before) {
            text = text.trim_end();
        }
        text
    }
}
