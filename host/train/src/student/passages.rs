//! Cuts a stream of tokens into batches. A batch depends only on its number and the seed.

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use ws_core::Token;

use super::math::Shape;

/// Passages of one length, one after another.
pub struct Batch {
    pub shape: Shape,
    pub inputs: Vec<Token>,
    /// The successor of each input.
    pub targets: Vec<Token>,
}

/// A stream as passages of `len` tokens; there must be one.
#[derive(Clone, Copy)]
pub struct Passages<'a> {
    pub stream: &'a [Token],
    pub len: usize,
    /// The first input of every passage. A model parks attention on its first token and gives it
    /// an outsized residual, so that token should not be one from the middle of a text.
    pub lead: Token,
}

impl Passages<'_> {
    fn count(self) -> usize {
        self.stream.len() / self.len
    }

    pub fn batch(self, chosen: &[usize]) -> Batch {
        let (mut inputs, mut targets) = (Vec::new(), Vec::new());
        for index in chosen {
            let passage = &self.stream[index * self.len..][..self.len];
            inputs.push(self.lead);
            inputs.extend_from_slice(&passage[..self.len - 1]);
            targets.extend_from_slice(passage);
        }
        Batch { shape: Shape { sequences: chosen.len(), len: self.len }, inputs, targets }
    }

    /// Part of an endless order, in which each round holds every passage once.
    pub fn shuffled(self, seed: u64, turns: std::ops::Range<usize>) -> Vec<usize> {
        let (count, mut chosen) = (self.count(), Vec::new());
        for round in turns.start / count..turns.end.div_ceil(count) {
            let mut order: Vec<usize> = (0..count).collect();
            order.shuffle(&mut SmallRng::seed_from_u64(seed ^ ((round as u64) << 32)));
            let first = round * count;
            chosen.extend_from_slice(
                &order[turns.start.saturating_sub(first)..count.min(turns.end - first)],
            );
        }
        chosen
    }

    /// Evenly spaced passages that hold at most `tokens`, but at least one.
    pub fn spread(self, tokens: usize) -> Vec<usize> {
        let wanted = (tokens / self.len).clamp(1, self.count());
        (0..wanted).map(|index| index * self.count() / wanted).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_round_has_every_passage_once_however_it_is_cut_into_batches() {
        let passages = Passages { stream: &[0; 23], len: 3, lead: 1 };
        let whole = passages.shuffled(5, 0..21);
        let pieces = (0..7).flat_map(|step| passages.shuffled(5, 3 * step..3 * step + 3));
        assert_eq!(pieces.collect::<Vec<_>>(), whole);
        assert_ne!(whole[..7], whole[7..14]);
        for round in whole.chunks(7) {
            assert!((0..7).all(|passage| round.contains(&passage)), "{round:?}");
        }
    }
}
