//! Logprobs in the layout of text completions: four lists, with an entry in each for every token.

use serde::Serialize;
use serde_json::{Map, Value};
use ws_core::Token;
use ws_engine::TokenLogprob;
use ws_tokenizer::Tokenizer;

use crate::api::logprobs::{finite, token_text};

/// Writes tokens as a request wants them.
#[derive(Clone, Copy)]
pub struct TokenFormatter<'a> {
    pub tokenizer: &'a Tokenizer,
    /// Whether a token is written as `token_id:N`.
    pub as_ids: bool,
}

impl TokenFormatter<'_> {
    fn token_text(self, token: Token) -> String {
        if self.as_ids {
            format!("token_id:{token}")
        } else {
            token_text(self.tokenizer.bytes(token))
        }
    }

    /// How many characters begin in a token.
    pub fn width(self, token: Token) -> usize {
        self.tokenizer.bytes(token).iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
    }
}

/// A choice's `logprobs`. A prompt's first token has no score, and gets nulls.
#[derive(Default, Serialize)]
pub struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

impl Logprobs {
    /// Adds a token that begins `offset` characters into the choice's text.
    pub fn add(
        &mut self,
        formatter: TokenFormatter<'_>,
        token: Token,
        scored: Option<&TokenLogprob>,
        offset: usize,
    ) {
        self.tokens.push(formatter.token_text(token));
        self.token_logprobs.push(scored.map(|scored| finite(scored.logprob)));
        self.top_logprobs.push(scored.map(|scored| {
            // The token itself is always listed. Of two that are spelt alike, the likelier stays.
            let mut top = Map::new();
            for (token, logprob) in scored.top.iter().copied().chain([(token, scored.logprob)]) {
                top.entry(formatter.token_text(token)).or_insert(Value::from(finite(logprob)));
            }
            top
        }));
        self.text_offset.push(offset);
    }

    /// Adds a prompt that is echoed as `text`. `scores` begin at its second token.
    pub fn add_prompt(
        &mut self,
        formatter: TokenFormatter<'_>,
        tokens: &[Token],
        scores: &[TokenLogprob],
        text: &str,
    ) {
        // The tokenizer may have put a BOS and a space before the text.
        let spelt: usize = tokens.iter().map(|&token| formatter.width(token)).sum();
        let added = spelt.saturating_sub(text.chars().count());
        let mut offset = 0_usize;
        for (index, &token) in tokens.iter().enumerate() {
            let scored = index.checked_sub(1).and_then(|index| scores.get(index));
            self.add(formatter, token, scored, offset.saturating_sub(added));
            offset += formatter.width(token);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_count_characters_of_the_echoed_text() {
        let tokenizer = Tokenizer::of_bytes(&["<s>"], &[], None);
        let formatter = TokenFormatter { tokenizer: &tokenizer, as_ids: false };
        let mut logprobs = Logprobs::default();
        logprobs.add_prompt(formatter, &[256, 0x61, 0xc3, 0xa9, 0x62], &[], "aéb");
        assert_eq!(logprobs.tokens, ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", "b"]);
        assert_eq!(logprobs.text_offset, [0, 0, 1, 2, 2]);
    }
}
