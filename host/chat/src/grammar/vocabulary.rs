//! A model's tokens, as llguidance takes them.

use std::sync::Arc;

use llguidance::toktrie::{AnythingGoes, INVALID_TOKEN, TokRxInfo, TokTrie, TokenizerEnv};
use ws_core::Token;
use ws_tokenizer::Tokenizer;

/// The trie cannot hold a longer token.
const MAX_TOKEN_BYTES: usize = 1000;

pub(super) struct Vocabulary {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl Vocabulary {
    pub fn new(tokenizer: Arc<Tokenizer>, stop_tokens: &[Token]) -> Self {
        let size = tokenizer.vocab_size() as u32;
        let words: Vec<Vec<u8>> = (0..size)
            .map(|token| match tokenizer.bytes(token) {
                bytes if bytes.len() > MAX_TOKEN_BYTES => Vec::new(),
                // The prefix keeps a control token from matching text.
                bytes if tokenizer.is_special(token) || stop_tokens.contains(&token) => {
                    [&[TokTrie::SPECIAL_TOKEN_MARKER][..], bytes].concat()
                }
                bytes => bytes.to_vec(),
            })
            .collect();
        let end = stop_tokens.iter().copied().find(|&token| token < size).unwrap_or(INVALID_TOKEN);
        Self { trie: TokTrie::from(&TokRxInfo::new(size, end), &words), tokenizer }
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Part of a character, or text that the tokenizer would change, gets its longest tokens.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        let usual = str::from_utf8(bytes).ok().and_then(|text| self.tokenizer.encode(text).ok());
        let is_exact = |tokens: &Vec<Token>| self.trie.decode_raw(tokens) == bytes;
        usual.filter(is_exact).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }

    /// Masks must allow every spelling, since a guest may force or ban any token.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// The usual tokens for the start of some text, without the last ones if more text could change them.
pub(super) fn spell_prefix(vocabulary: &dyn TokenizerEnv, bytes: &[u8]) -> Vec<Token> {
    let (mut tokens, fixed) = vocabulary.tokenize_bytes_marker(bytes);
    let (unsettled, _) = vocabulary.tok_trie().chop_tokens(&mut AnythingGoes, &tokens[fixed..]);
    tokens.truncate(tokens.len() - unsettled);
    tokens
}
