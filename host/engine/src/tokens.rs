//! The one owner of a sequence's tokens.

use std::ops::{Deref, Range};

use ws_core::Token;

/// A prompt and then its reply. As a slice, it is the tokens that have a cache index: all of them,
/// less any that a context shift has evicted.
#[derive(Default)]
pub(crate) struct SequenceTokens {
    kept: Vec<Token>,
    /// They stood in front of `kept[evicted_at]`. A guest can still read those that were generated.
    evicted: Vec<Token>,
    evicted_at: usize,
    prompt_length: usize,
}

impl SequenceTokens {
    pub fn new(prompt: Vec<Token>) -> Self {
        Self { prompt_length: prompt.len(), kept: prompt, ..Self::default() }
    }

    pub fn prompt_length(&self) -> usize {
        self.prompt_length
    }

    pub fn num_generated(&self) -> usize {
        self.kept.len() + self.evicted.len() - self.prompt_length
    }

    pub fn generated(&self) -> impl Iterator<Item = Token> {
        let (head, tail) = self.kept.split_at(self.evicted_at);
        head.iter().chain(&self.evicted).chain(tail).copied().skip(self.prompt_length)
    }

    pub fn push(&mut self, token: Token) {
        self.kept.push(token);
    }

    /// Removes and returns the newest `count` tokens, none of which is evicted.
    pub fn rewind(&mut self, count: usize) -> Vec<Token> {
        self.kept.split_off(self.kept.len() - count)
    }

    /// Evicts and returns the tokens at these cache indexes. Every eviction starts at the same one.
    pub fn evict(&mut self, range: Range<usize>) -> Vec<Token> {
        self.evicted_at = range.start;
        let evicted: Vec<Token> = self.kept.drain(range).collect();
        self.evicted.extend(&evicted);
        evicted
    }
}

impl Deref for SequenceTokens {
    type Target = [Token];

    fn deref(&self) -> &[Token] {
        &self.kept
    }
}
