//! Tokens with their logprobs, as chat completions and responses report them.

use serde::Serialize;
use ws_core::Token;
use ws_engine::TokenLogprob;
use ws_tokenizer::Tokenizer;

/// What OpenAI reports for a token of no probability, since JSON has no infinity.
const LOWEST_LOGPROB: f32 = -9999.0;

/// A logprob that JSON can hold. As an F64 it is printed alike in streams and in whole replies.
pub fn finite(logprob: f32) -> f64 {
    f64::from(logprob.max(LOWEST_LOGPROB))
}

/// A token's text; if it is not whole characters, its bytes, as in `bytes:\xf0\x9f`.
pub fn token_text(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", bytes.escape_ascii()),
    }
}

#[derive(Clone, Serialize)]
struct Candidate {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
}

/// A generated token and its alternatives.
#[derive(Clone, Serialize)]
pub struct LogprobEntry {
    #[serde(flatten)]
    chosen: Candidate,
    top_logprobs: Vec<Candidate>,
}

impl LogprobEntry {
    /// Adds each token's text and bytes to its logprob.
    pub fn new(tokenizer: &Tokenizer, scored: &TokenLogprob) -> Self {
        let candidate = |(token, logprob): (Token, f32)| {
            let bytes = tokenizer.bytes(token);
            Candidate { token: token_text(bytes), logprob: finite(logprob), bytes: bytes.to_vec() }
        };
        Self {
            chosen: candidate((scored.token, scored.logprob)),
            top_logprobs: scored.top.iter().copied().map(candidate).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_of_a_character_is_spelt_as_its_bytes() {
        assert_eq!(token_text(&"🦀".as_bytes()[..2]), r"bytes:\xf0\x9f");
        assert_eq!(token_text("🦀".as_bytes()), "🦀");
    }
}
