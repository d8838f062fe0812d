//! A compiled grammar, followed token by token.

use llguidance::Matcher;
use ws_core::Token;
use ws_core::policy::Constraint;

use super::vocabulary::spell_prefix;

const MAX_LINE_BYTES: usize = 400;
/// llguidance messages that a client could not act on, each with its replacement.
const REWORDED: [(&str, &str); 3] = [
    ("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "Use anyOf"),
    (
        "consider making your grammar left-recursive if it's right-recursive",
        "the schema allows too many alternatives here",
    ),
    ("NoExtensionBias", "nothing fits it"),
];

#[derive(Clone)]
pub(crate) struct ReplyConstraint {
    matcher: Matcher,
    stop_tokens: Vec<Token>,
    vocab_size: usize,
    /// Whether the reply's content may be any text.
    free_text: bool,
    /// The number of tokens consumed.
    length: usize,
}

impl ReplyConstraint {
    pub fn new(
        matcher: Matcher,
        mut stop_tokens: Vec<Token>,
        vocab_size: usize,
        free_text: bool,
    ) -> Self {
        stop_tokens.retain(|&token| (token as usize) < vocab_size);
        Self { matcher, stop_tokens, vocab_size, free_text, length: 0 }
    }

    fn may_end(&mut self) -> Result<bool, String> {
        Ok(self.matcher.is_stopped() || self.matcher.is_accepting().map_err(cause)?)
    }
}

impl Constraint for ReplyConstraint {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        let mut words = self.matcher.compute_mask_or_eos().map_err(cause)?.as_slice().to_vec();
        // llguidance keeps a spare bit, which can make a spare word.
        words.resize(self.vocab_size.div_ceil(32), 0);
        let may_end = self.may_end()?;
        for &token in &self.stop_tokens {
            let (word, bit) = (&mut words[token as usize / 32], 1u32 << (token % 32));
            *word = if may_end { *word | bit } else { *word & !bit };
        }
        Ok(Some(words))
    }

    fn forced(&self) -> Vec<Token> {
        // Asking changes a matcher, and the masks that it then gives.
        let mut matcher = self.matcher.clone();
        let (bytes, Ok(vocabulary)) = (matcher.compute_ff_bytes(), matcher.tok_env()) else {
            return Vec::new();
        };
        let tokens = spell_prefix(&*vocabulary, &bytes).into_iter();
        let mut tokens: Vec<_> = tokens.take_while(|it| !self.stop_tokens.contains(it)).collect();
        tokens.truncate(self.matcher.clone().try_consume_tokens(&tokens).unwrap_or(0));
        tokens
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

    fn is_satisfied(&mut self, more_text: bool, has_calls: bool) -> bool {
        // Free text is valid wherever it stops, even inside the markup of its message.
        (self.free_text && !has_calls)
            || ((self.free_text || !more_text) && self.may_end() == Ok(true))
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

/// An llguidance error as one line, without the dumps that follow it in tags. A regex's error has
/// its cause in the last line, below the pattern and a row of carets.
pub(super) fn cause(error: impl ToString) -> String {
    let text = error.to_string();
    let lines = text.lines().take_while(|line| !line.starts_with('<')).map(str::trim);
    let lines: Vec<&str> = lines.filter(|line| line.contains(|c| !"^~ ".contains(c))).collect();
    let (first, last) = lines.split_at(lines.len().min(2));
    let kept = first.iter().chain(&last[last.len().saturating_sub(2)..]);
    let kept = kept.map(|line| &line[..line.floor_char_boundary(MAX_LINE_BYTES)]);
    let joined = kept.collect::<Vec<_>>().join(" ");
    REWORDED.iter().fold(joined, |text, (theirs, ours)| text.replace(theirs, ours))
}
