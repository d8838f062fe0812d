//! `ignore_eos`: end-of-turn tokens are hidden from the readers that would end the reply at them.

use ws_core::Token;
use ws_core::policy::{Message, Transcript};

/// A transcript that never sees some tokens.
pub struct Skipping {
    inner: Box<dyn Transcript>,
    hidden: Vec<Token>,
    length: usize,
    /// The places of the tokens that were skipped, ascending.
    skipped: Vec<usize>,
}

impl Skipping {
    /// Hides these tokens from `inner`.
    pub fn new(inner: Box<dyn Transcript>, hidden: Vec<Token>) -> Self {
        Self { inner, hidden, length: 0, skipped: Vec::new() }
    }
}

impl Transcript for Skipping {
    fn push(&mut self, token: Token) -> bool {
        self.length += 1;
        if self.hidden.contains(&token) {
            self.skipped.push(self.length - 1);
            return false;
        }
        self.inner.push(token)
    }

    fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
        self.skipped.retain(|&place| place < length);
        self.inner.truncate(self.length - self.skipped.len());
    }

    fn reply(&mut self) -> Message {
        self.inner.reply()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Digits(String);

    impl Transcript for Digits {
        fn push(&mut self, token: Token) -> bool {
            self.0.push_str(&token.to_string());
            false
        }

        fn truncate(&mut self, length: usize) {
            self.0.truncate(length);
        }

        fn reply(&mut self) -> Message {
            Message { text: self.0.clone(), ..Message::default() }
        }
    }

    #[test]
    fn a_rewind_counts_the_hidden_tokens() {
        let mut transcript = Skipping::new(Box::new(Digits(String::new())), vec![0]);
        for token in [1, 0, 2, 3, 0] {
            transcript.push(token);
        }
        assert_eq!(transcript.reply().text, "123");
        transcript.truncate(3);
        assert_eq!(transcript.reply().text, "12");
    }
}
