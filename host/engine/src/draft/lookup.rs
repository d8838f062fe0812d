//! Suffix lookup: guesses that a reply goes on as its last tokens did somewhere earlier.

use ws_core::Token;

/// The shortest suffix that is looked up.
const MIN_MATCH: usize = 3;
/// Matches are compared, and trusted, up to this length.
pub(super) const LONG_MATCH: usize = 32;
/// The most places that one lookup tries.
const MAX_CANDIDATES: usize = 32;
/// Ends the prediction, and equals no token.
const SEPARATOR: Token = Token::MAX;

/// A place where the text's end has occurred before.
#[derive(Clone, Copy)]
struct Match {
    /// The index of the token that followed there.
    next: usize,
    length: usize,
}

/// The text, indexed by hash chains as in LZ77. An entry is the index after a run of [`MIN_MATCH`]
/// tokens, or 0 for none.
pub(super) struct SuffixLookup {
    /// The prediction, the prompt, and then the reply.
    text: Vec<Token>,
    /// The newest run with each hash.
    heads: Vec<u32>,
    /// For each token, the run before the one that it ends, with the same hash.
    links: Vec<u32>,
    current: Option<Match>,
}

impl SuffixLookup {
    pub fn new(prediction: &[Token], prompt: &[Token]) -> Self {
        let buckets = (prediction.len() + prompt.len()).next_power_of_two().max(1 << 12);
        let (text, links) = Default::default();
        let mut lookup = Self { text, heads: vec![0; buckets], links, current: None };
        for &token in prediction.iter().chain(&[SEPARATOR]).chain(prompt) {
            lookup.text.push(token);
            lookup.link_last();
        }
        let opening = Match { next: 0, length: MIN_MATCH + 1 };
        lookup.current = (!prediction.is_empty()).then_some(opening);
        lookup
    }

    /// The chain of the run that ends the text.
    fn bucket(&self) -> Option<usize> {
        let mix = |hash: u64, &token: &Token| {
            (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let hash = self.text.last_chunk::<MIN_MATCH>()?.iter().fold(0, mix);
        Some((hash >> 32) as usize % self.heads.len())
    }

    fn link_last(&mut self) {
        let end = self.text.len() as u32;
        let earlier = self.bucket().map(|bucket| std::mem::replace(&mut self.heads[bucket], end));
        self.links.push(earlier.unwrap_or(0));
    }

    /// The longest match, and among equals the newest.
    fn search(&self) -> Option<Match> {
        let head = self.heads[self.bucket()?] as usize;
        let earlier = |&end: &usize| Some(self.links[end - 1] as usize).filter(|&end| end > 0);
        let ends = std::iter::successors(Some(head).filter(|&end| end > 0), earlier);
        let candidates = ends.filter(|&end| end < self.text.len()).take(MAX_CANDIDATES);
        let found = candidates.map(|next| {
            let pairs = self.text[..next].iter().rev().zip(self.text.iter().rev());
            Match { next, length: pairs.take(LONG_MATCH).take_while(|(a, b)| a == b).count() }
        });
        found.filter(|it| it.length >= MIN_MATCH).min_by_key(|it| LONG_MATCH - it.length)
    }

    /// Adds a token that later ones are not looked up in.
    fn follow(&mut self, token: Token) {
        self.text.push(token);
        let held = self.current.filter(|it| self.text[it.next] == token);
        let longer = held.map(|it| Match { next: it.next + 1, length: it.length + 1 });
        self.current = longer.or_else(|| self.search());
    }

    pub fn push(&mut self, token: Token) {
        self.follow(token);
        self.link_last();
    }

    /// Takes back the newest `count` tokens of the reply.
    pub fn rewind(&mut self, count: usize) {
        for _ in 0..count {
            if let Some((bucket, earlier)) = self.bucket().zip(self.links.pop()) {
                self.heads[bucket] = earlier;
            }
            self.text.pop();
        }
        self.current = self.search();
    }

    /// The guessed tokens, each with the length of the match that it would extend. A match that runs
    /// into the text's end repeats.
    pub fn guesses(&self) -> impl Iterator<Item = (Token, usize)> {
        let Match { next, length } =
            self.current.unwrap_or(Match { next: self.text.len(), length: 0 });
        let tokens = self.text[next..].iter().copied().cycle();
        tokens.take_while(|&token| token != SEPARATOR).zip(length..)
    }
}

/// How many of a prediction's tokens the reply holds: at its start, or in a run long enough to find.
pub(crate) fn count_predicted(prediction: &[Token], reply: &[Token]) -> usize {
    let mut lookup = SuffixLookup::new(prediction, &[]);
    let mut is_used = vec![false; prediction.len()];
    for &token in reply {
        lookup.follow(token);
        if let Some(Match { next, length }) = lookup.current {
            is_used[next.saturating_sub(length.min(LONG_MATCH))..next].fill(true);
        }
    }
    is_used.into_iter().filter(|&is_used| is_used).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guesses(lookup: &SuffixLookup, count: usize) -> Vec<Token> {
        lookup.guesses().take(count).map(|(token, _)| token).collect()
    }

    #[test]
    fn the_longest_match_wins_and_a_rewind_forgets_what_it_undoes() {
        let mut lookup = SuffixLookup::new(&[], &[9, 1, 2, 3, 4, 5, 8, 1, 2, 3, 6, 7]);
        [9, 1, 2].into_iter().for_each(|token| lookup.push(token));
        assert_eq!(guesses(&lookup, 3), [3, 4, 5]);
        [0, 0, 0, 0].into_iter().for_each(|token| lookup.push(token));
        assert_eq!(guesses(&lookup, 3), [0, 0, 0]);
        lookup.rewind(4);
        assert_eq!(guesses(&lookup, 3), [3, 4, 5]);
    }

    #[test]
    fn a_prediction_is_followed_from_its_start_and_found_again_after_an_edit() {
        let prediction: Vec<Token> = (0..20).collect();
        assert_eq!(guesses(&SuffixLookup::new(&prediction, &[50]), 99), prediction);
        let edited = [&prediction[..5], &[70, 71, 72], &prediction[7..]].concat();
        assert_eq!(count_predicted(&prediction, &edited), 18);
        assert_eq!(count_predicted(&prediction, &[7, 9, 8]), 0);
    }
}
