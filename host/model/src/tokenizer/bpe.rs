//! Byte-pair encoding of one word, for a vocabulary from GGUF.
//!
//! The `tokenizers` crate's model allocates every name twice and caches words on each thread. That
//! is a tenth of a small quantised model's size, and this takes a quarter of it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashMap;
use tokenizers::models::bpe::{BPE, Vocab};

use super::vocabulary::Vocabulary;
use crate::Token;

/// Two neighbours, and the token that takes their place.
#[derive(Clone, Copy)]
pub(super) struct Merge {
    pub pair: [Token; 2],
    pub joined: Token,
}

impl Merge {
    /// None unless both names are tokens, and so is the one after the other.
    pub(super) fn of(vocabulary: &Vocabulary, left: &str, right: &str) -> Option<Self> {
        let pair = [vocabulary.token(left)?, vocabulary.token(right)?];
        Some(Self { pair, joined: vocabulary.token(&[left, right].concat())? })
    }
}

/// How a word is spelled before any merge. By default each letter is a token, or is left out.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spelling {
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub whole_words: bool,
    /// A letter that has no token is written in bytes, such as `<0x0A>`.
    pub byte_fallback: bool,
    /// Stands for a run of letters that cannot be written at all.
    pub unknown: Option<Token>,
}

pub(super) struct Bpe {
    pub vocabulary: Vocabulary,
    pub spelling: Spelling,
    /// A pair's rank, and the token that it makes.
    merges: HashMap<[Token; 2], (u32, Token)>,
}

/// A token of a word, linked to the neighbours that remain.
struct Link {
    token: Token,
    previous: Option<usize>,
    /// Also none once the token has been merged into the one before it.
    next: Option<usize>,
}

impl Bpe {
    /// Earlier `merges` are made first.
    pub(super) fn new(vocabulary: Vocabulary, merges: &[Merge], spelling: Spelling) -> Self {
        let merges = merges.iter().enumerate();
        let merges = merges.map(|(rank, merge)| (merge.pair, (rank as u32, merge.joined)));
        Self { vocabulary, spelling, merges: merges.collect() }
    }

    /// Takes `n log n` for a word of `n` letters: to SentencePiece, a whole text is one word.
    pub(super) fn encode(&self, word: &str) -> Vec<Token> {
        if self.spelling.whole_words
            && !word.is_empty()
            && let Some(token) = self.vocabulary.token(word)
        {
            return vec![token];
        }
        let letters = self.spell(word);
        let link = |(at, &token): (usize, _)| Link {
            token,
            previous: at.checked_sub(1),
            next: (at + 1 < letters.len()).then_some(at + 1),
        };
        let mut links: Vec<Link> = letters.iter().enumerate().map(link).collect();
        // The merge that starts at a link. The lowest rank goes first, and then the leftmost.
        let offer = |links: &[Link], at: usize| {
            let next = links[at].next?;
            let &(rank, joined) = self.merges.get(&[links[at].token, links[next].token])?;
            Some(Reverse((rank, at, next, joined)))
        };
        let mut offers: BinaryHeap<_> =
            (0..links.len()).filter_map(|at| offer(&links, at)).collect();
        while let Some(best @ Reverse((_, at, next, joined))) = offers.pop() {
            // A merge of either token since the offer was made has withdrawn it.
            if offer(&links, at) != Some(best) {
                continue;
            }
            let after = links[next].next.take();
            (links[at].token, links[at].next) = (joined, after);
            if let Some(after) = after {
                links[after].previous = Some(at);
            }
            offers.extend(links[at].previous.and_then(|before| offer(&links, before)));
            offers.extend(offer(&links, at));
        }
        let remaining = std::iter::successors(links.first(), |link| Some(&links[link.next?]));
        remaining.map(|link| link.token).collect()
    }

    fn spell(&self, word: &str) -> Vec<Token> {
        let mut tokens = Vec::with_capacity(word.len());
        let mut in_unknown_run = false;
        for letter in word.split_inclusive(|_| true) {
            if let Some(token) = self.vocabulary.token(letter) {
                tokens.push(token);
            } else if let Some(bytes) = self.in_bytes(letter) {
                tokens.extend(bytes);
            } else {
                tokens.extend(self.spelling.unknown.filter(|_| !in_unknown_run));
                in_unknown_run = true;
                continue;
            }
            in_unknown_run = false;
        }
        tokens
    }

    fn in_bytes(&self, letter: &str) -> Option<Vec<Token>> {
        let tokens = letter.bytes().map(|byte| self.vocabulary.token(&format!("<0x{byte:02X}>")));
        self.spelling.byte_fallback.then(|| tokens.collect())?
    }

    /// These rules as the crate's own model, which can be written to `tokenizer.json`. It differs
    /// only if some byte tokens are missing: it puts a letter's bytes before the unknown token of
    /// the letter before.
    pub(super) fn to_model(&self) -> tokenizers::Result<BPE> {
        let name = |token| self.vocabulary.name(token).unwrap_or_default().to_owned();
        let vocab: Vocab =
            self.vocabulary.entries().map(|(name, token)| (name.to_owned(), token)).collect();
        let mut merges: Vec<_> = self.merges.iter().collect();
        merges.sort_unstable_by_key(|&(_, &(rank, _))| rank);
        let merges = merges.into_iter().map(|(&[left, right], _)| (name(left), name(right)));
        let Spelling { whole_words, byte_fallback, unknown } = self.spelling;
        let mut model = BPE::builder()
            .vocab_and_merges(vocab, merges.collect())
            .ignore_merges(whole_words)
            .byte_fallback(byte_fallback)
            .fuse_unk(unknown.is_some());
        if let Some(unknown) = unknown {
            model = model.unk_token(name(unknown));
        }
        model.build()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use tokenizers::Model;

    use super::*;

    /// Few letters, so that merges overlap and compete. `é` has only byte tokens, and `z` none.
    fn bpe(pairs: &[(String, String)], spelling: Spelling) -> Bpe {
        let mut names = ["<unk>", "<0xC3>", "<0xA9>", "a", "b", "ü"].map(String::from).to_vec();
        for (left, right) in pairs {
            names.extend([left.clone(), right.clone(), format!("{left}{right}")]);
        }
        let names: Vec<_> = names.iter().map(|name| Some(name.as_str())).collect();
        let vocabulary = Vocabulary::new(&names);
        let merges: Vec<_> = pairs
            .iter()
            .map(|(left, right)| Merge::of(&vocabulary, left, right).unwrap())
            .collect();
        Bpe::new(vocabulary, &merges, spelling)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]

        /// No word has `é` straight after `z`, where the two differ: see [`Bpe::to_model`].
        #[test]
        fn words_are_split_as_the_tokenizers_crate_splits_them(
            pairs in vec(("[abü]{1,2}", "[abü]{1,2}"), 0..60),
            words in vec("([abü]{1,12}z{0,2}[ab]é?){0,3}|[abü]{1,4}z?", 8),
            (whole_words, byte_fallback, has_unknown) in any::<(bool, bool, bool)>(),
        ) {
            let unknown = has_unknown.then_some(0);
            let bpe = bpe(&pairs, Spelling { whole_words, byte_fallback, unknown });
            let vocab: Vocab =
                bpe.vocabulary.entries().map(|(name, token)| (name.to_owned(), token)).collect();
            let mut model = BPE::new(vocab, pairs);
            (model.ignore_merges, model.byte_fallback) = (whole_words, byte_fallback);
            (model.unk_token, model.fuse_unk) = (has_unknown.then(|| "<unk>".into()), true);
            let exported = bpe.to_model().unwrap();
            for word in &words {
                let expected = model.tokenize(word).unwrap();
                let ids: Vec<Token> = expected.iter().map(|token| token.id).collect();
                prop_assert_eq!(bpe.encode(word), ids, "{}", word);
                prop_assert_eq!(exported.tokenize(word).unwrap(), expected);
            }
        }
    }

    #[test]
    fn unknown_letters_keep_their_place_among_bytes() {
        let bpe = bpe(&[], Spelling { whole_words: false, byte_fallback: true, unknown: Some(0) });
        assert_eq!(bpe.encode("zzéza"), [0, 1, 2, 0, 3]);
    }
}
