//! The one owner of a sequence's tokens.

use std::ops::{Deref, Range};

use ws_core::Token;

/// A prompt and then its reply. As a slice, it is the tokens that have a cache index: all of them,
/// less any that a context shift has evicted.
#[derive(Clone, Default)]
pub(crate) struct SequenceTokens {
    kept: Vec<Token>,
    /// They stood in front of `kept[evicted_at]`. A guest can still read those that were generated.
    evicted: Vec<Token>,
    evicted_at: usize,
    /// With the recalled tokens.
    prompt_length: usize,
    /// The cache indexes of recalled text that was put among the prompt's tokens.
    recalled: Range<usize>,
    /// The same, before any of it was evicted.
    inserted: Range<usize>,
}

impl SequenceTokens {
    pub fn new(prompt: Vec<Token>) -> Self {
        Self { prompt_length: prompt.len(), kept: prompt, ..Self::default() }
    }

    pub fn prompt_length(&self) -> usize {
        self.prompt_length
    }

    /// Puts recalled text in front of a prompt token, after any that was put there before.
    pub fn insert(&mut self, at: usize, text: &[Token]) {
        if self.inserted.is_empty() {
            (self.recalled, self.inserted) = (at..at, at..at);
        }
        self.kept.splice(at..at, text.iter().copied());
        self.prompt_length += text.len();
        self.recalled.end += text.len();
        self.inserted.end += text.len();
    }

    /// The cache indexes that recalled text was given.
    pub fn inserted(&self) -> Range<usize> {
        self.inserted.clone()
    }

    /// How much of that text is not evicted.
    pub fn num_recalled(&self) -> usize {
        self.recalled.len()
    }

    pub fn num_generated(&self) -> usize {
        self.kept.len() + self.evicted.len() - self.prompt_length
    }

    pub fn generated(&self) -> impl Iterator<Item = Token> {
        let (head, tail) = self.kept.split_at(self.evicted_at);
        head.iter().chain(&self.evicted).chain(tail).copied().skip(self.prompt_length)
    }

    /// The prompt's length without recalled text.
    pub fn real_prompt_length(&self) -> usize {
        self.prompt_length - self.inserted.len()
    }

    /// How many tokens come before the one at a cache index, with evicted ones and without recalled
    /// text. None for a token of such text.
    pub fn position(&self, index: usize) -> Option<usize> {
        let recalled = index.saturating_sub(self.recalled.start).min(self.recalled.len());
        let evicted = if index < self.evicted_at { 0 } else { self.num_evicted() };
        (!self.recalled.contains(&index)).then(|| index - recalled + evicted)
    }

    /// How many tokens of any kind come before the one at a cache index.
    pub fn ordinal(&self, index: usize) -> usize {
        index + if index < self.evicted_at { 0 } else { self.evicted.len() }
    }

    /// The ordinal of the reply's first token.
    pub fn prompt_end(&self) -> usize {
        self.prompt_length
    }

    /// Evicted tokens that were not recalled text.
    pub fn num_evicted(&self) -> usize {
        self.evicted.len() + self.recalled.len() - self.inserted.len()
    }

    /// The prompt's tokens that are kept, with or without recalled text.
    pub fn prompt(&self, with_recalled: bool) -> impl Iterator<Item = Token> {
        let is_prompt = move |&index: &usize| {
            self.ordinal(index) < self.prompt_length
                && (with_recalled || !self.recalled.contains(&index))
        };
        (0..self.kept.len()).filter(is_prompt).map(|index| self.kept[index])
    }

    pub fn push(&mut self, token: Token) {
        self.kept.push(token);
    }

    /// Removes and returns the newest `count` tokens, none of which is evicted.
    pub fn rewind(&mut self, count: usize) -> Vec<Token> {
        self.kept.split_off(self.kept.len() - count)
    }

    /// Evicts the tokens at these cache indexes, and returns those that are not recalled text.
    /// Every eviction starts at the same index.
    pub fn evict(&mut self, range: Range<usize>) -> Vec<Token> {
        self.evicted_at = range.start;
        let real = range.clone().filter(|index| !self.recalled.contains(index));
        let real = real.map(|index| self.kept[index]).collect();
        let shifted = |index: usize| index - index.saturating_sub(range.start).min(range.len());
        self.recalled = shifted(self.recalled.start)..shifted(self.recalled.end);
        self.evicted.extend(self.kept.drain(range));
        real
    }
}

impl Deref for SequenceTokens {
    type Target = [Token];

    fn deref(&self) -> &[Token] {
        &self.kept
    }
}
