//! A compiled grammar, followed token by token.

use llguidance::Matcher;
use ws_engine::Constraint;
use ws_model::Token;

const MAX_CAUSE_CHARS: usize = 400;

#[derive(Clone)]
pub(crate) struct ReplyConstraint {
    matcher: Matcher,
    stop_tokens: Vec<Token>,
    vocab_size: usize,
    /// Tokens taken.
    length: usize,
}

impl ReplyConstraint {
    pub fn new(matcher: Matcher, mut stop_tokens: Vec<Token>, vocab_size: usize) -> Self {
        stop_tokens.retain(|&token| (token as usize) < vocab_size);
        Self { matcher, stop_tokens, vocab_size, length: 0 }
    }
}

impl Constraint for ReplyConstraint {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        let mut words = self.matcher.compute_mask_or_eos().map_err(cause)?.as_slice().to_vec();
        // llguidance keeps a spare bit, which can make a spare word.
        words.resize(self.vocab_size.div_ceil(32), 0);
        let may_end = self.matcher.is_stopped() || self.matcher.is_accepting().map_err(cause)?;
        for &token in &self.stop_tokens {
            let (word, bit) = (&mut words[token as usize / 32], 1u32 << (token % 32));
            *word = if may_end { *word | bit } else { *word & !bit };
        }
        Ok(Some(words))
    }

    fn push(&mut self, token: Token) -> Result<(), String> {
        self.matcher.consume_token(token).map_err(cause)?;
        self.length += 1;
        Ok(())
    }

    fn truncate(&mut self, length: usize) -> Result<(), String> {
        if length < self.length {
            self.matcher.rollback(self.length - length).map_err(cause)?;
            self.matcher.invalidate_bias_cache();
            self.length = length;
        }
        Ok(())
    }
}

/// The first line of an llguidance error; the others are dumps of its state.
pub(super) fn cause(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().chars().take(MAX_CAUSE_CHARS).collect()
}
