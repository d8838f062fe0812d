//! Which of a conversation's passages a sequence has lost from its real context.

use std::ops::Range;

use ws_core::Token;
use ws_memory::{Episode, text};
use ws_tokenizer::Tokenizer;

/// A template may respell a message, and then a search for it reads all the rest of the prompt.
/// After this many such searches, later ones look only `NEAR_BYTES` ahead.
const MAX_MISSES: usize = 64;
const NEAR_BYTES: usize = 4096;

/// A prompt, and the one run of tokens that the engine has evicted. That run begins in the prompt
/// or after it, and may go on into the reply.
#[derive(Clone, Default)]
pub struct EvictionMap {
    prompt: Vec<Token>,
    /// For each passage, whether it was left out of the prompt. Missing entries mean that it was
    /// not.
    absent: Vec<bool>,
    evicted: Vec<Token>,
    /// The first index of the prompt at which `evicted` fits.
    start: usize,
    /// Each passage's bytes in the prompt's text, found at the first eviction.
    spans: Vec<Range<usize>>,
    /// The evicted bytes of that text.
    lost: Range<usize>,
}

impl EvictionMap {
    pub fn new(prompt: Vec<Token>, absent: Vec<bool>) -> Self {
        Self { prompt, absent, ..Self::default() }
    }

    /// Takes the next evicted tokens, and returns those of them that are not the prompt's.
    pub fn evict(
        &mut self,
        tokens: &[Token],
        passages: &[Episode],
        tokenizer: &Tokenizer,
    ) -> &[Token] {
        if self.evicted.is_empty() {
            self.spans = locate(passages, &self.absent, &tokenizer.decode(&self.prompt));
        }
        let earlier = self.evicted.len();
        self.evicted.extend_from_slice(tokens);
        let fits = |&at: &usize| self.prompt[at..].iter().zip(&self.evicted).all(|(a, b)| a == b);
        self.start = (self.start..self.prompt.len()).find(fits).unwrap_or(self.prompt.len());

        let end = self.prompt.len().min(self.start + self.evicted.len());
        let offset = |index: usize| tokenizer.decode(&self.prompt[..index]).len();
        self.lost = offset(self.start)..offset(end);
        &self.evicted[earlier.max(end - self.start)..]
    }

    /// Whether any part of the passage with this index was evicted.
    pub fn is_lost(&self, passage: usize) -> bool {
        let overlaps =
            |span: &Range<usize>| span.start < self.lost.end && self.lost.start < span.end;
        self.absent.get(passage) == Some(&true) || self.spans.get(passage).is_some_and(overlaps)
    }
}

/// Finds each passage after the one before. One that is not found is placed where that one ends.
fn locate(passages: &[Episode], absent: &[bool], prompt: &str) -> Vec<Range<usize>> {
    let (mut end, mut misses) = (0, 0);
    let span = |(index, passage): (usize, &Episode)| {
        if absent.get(index) == Some(&true) {
            return end..end;
        }
        let reach = if misses < MAX_MISSES { prompt.len() } else { NEAR_BYTES };
        let Some(gap) = text::head(&prompt[end..], reach).find(&passage.outcome) else {
            misses += 1;
            return end..end;
        };
        let start = end + gap;
        end = start + passage.outcome.len();
        start..end
    };
    passages.iter().enumerate().map(span).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passages_are_lost_in_turn_and_then_the_reply() {
        let tokenizer = Tokenizer::of_bytes(&[], &[], None);
        let tokens = |text: &str| tokenizer.encode(text).unwrap();
        let passages =
            ["one", "two", "one", "six"].map(|text| Episode::said_by(ws_memory::Role::User, text));
        let lost = |layout: &EvictionMap| [0, 1, 2, 3].map(|passage| layout.is_lost(passage));

        let mut layout = EvictionMap::new(tokens("one two one six"), Vec::new());
        assert_eq!(lost(&layout), [false; 4]);
        assert!(layout.evict(&tokens("two o"), &passages, &tokenizer).is_empty());
        assert_eq!(lost(&layout), [false, true, true, false]);
        assert_eq!(layout.evict(&tokens("ne six ten"), &passages, &tokenizer), tokens(" ten"));
        assert_eq!(layout.evict(&tokens(" more"), &passages, &tokenizer), tokens(" more"));
        assert_eq!(lost(&layout), [false, true, true, true]);
    }
}
