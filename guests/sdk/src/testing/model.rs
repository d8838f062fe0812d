//! The fake host's tokenizer and scripted model.

use crate::Token;

/// Ends the turn. The tokens below it are bytes.
pub const END: Token = 256;

/// The logit of a token that no reply calls for.
const UNSCRIPTED: f32 = -1000.0;

#[derive(Clone, Debug)]
struct Entry {
    bytes: Vec<u8>,
    special: bool,
}

#[derive(Clone, Debug)]
pub struct Model {
    vocabulary: Vec<Entry>,
    replies: Vec<String>,
}

impl Model {
    pub fn new(replies: &[&str]) -> Self {
        let mut model = Self {
            vocabulary: (0..=255).map(|byte| Entry { bytes: vec![byte], special: false }).collect(),
            replies: replies.iter().map(|&reply| reply.to_owned()).collect(),
        };
        model.extend(&["<|endoftext|>"], true);
        model
    }

    pub fn extend(&mut self, texts: &[&str], special: bool) {
        let entries = texts.iter().map(|text| Entry { bytes: text.as_bytes().to_vec(), special });
        self.vocabulary.extend(entries);
    }

    pub fn vocab_size(&self) -> u32 {
        self.vocabulary.len() as u32
    }

    pub fn special(&self, name: &str) -> Option<Token> {
        let named = |entry: &Entry| entry.special && entry.bytes == name.as_bytes();
        self.vocabulary.iter().position(named).map(|token| token as Token)
    }

    pub fn spell(&self, tokens: &[Token]) -> Vec<u8> {
        tokens.iter().flat_map(|&token| &self.vocabulary[token as usize].bytes).copied().collect()
    }

    /// The longest token that `text` starts with, or [`END`] if it is empty.
    fn first_token(&self, text: &[u8], markup: bool) -> Token {
        let fits = |entry: &Entry| (markup || !entry.special) && text.starts_with(&entry.bytes);
        let candidates = self.vocabulary.iter().zip(0..).filter(|(entry, _)| fits(entry));
        candidates.max_by_key(|(entry, _)| entry.bytes.len()).map_or(END, |(_, token)| token)
    }

    pub fn encode(&self, text: &str) -> Vec<Token> {
        let (mut rest, mut tokens) = (text.as_bytes(), Vec::new());
        while !rest.is_empty() {
            let token = self.first_token(rest, false);
            rest = &rest[self.vocabulary[token as usize].bytes.len()..];
            tokens.push(token);
        }
        tokens
    }

    /// The logprob of every token after `tokens`. Each reply is one nat behind the one before it,
    /// starting from the one at `first` and going round.
    pub fn logprobs(&self, tokens: &[Token], first: usize) -> Vec<f32> {
        let text = self.spell(tokens);
        let mut logits = vec![UNSCRIPTED; self.vocabulary.len()];
        logits[END as usize] = UNSCRIPTED / 2.0;
        for rank in (0..self.replies.len()).rev() {
            let reply = &self.replies[(first + rank) % self.replies.len()];
            if let Some(rest) = reply.as_bytes().strip_prefix(text.as_slice()) {
                logits[self.first_token(rest, true) as usize] = -(rank as f32);
            }
        }
        let peak = logits.iter().copied().fold(UNSCRIPTED, f32::max);
        let total = logits.iter().map(|logit| (logit - peak).exp()).sum::<f32>().ln();
        logits.iter().map(|logit| logit - peak - total).collect()
    }
}
