//! Samples a token as a [`SamplingMetadata`] describes.
//!
//! This is Gumbel-max sampling, and top-k and top-p need no sort. If the winner fails a filter, so
//! does every less likely token, so sampling repeats among the likelier ones. The noise is fixed,
//! so the last winner is the best of the tokens that pass.

use std::f32::consts::LN_2;

use ws_core::{SamplingMetadata, Token, gumbel, noise_bits};

use crate::logits::peak;
use crate::simd::{Isa, Kernel, LANES, Simd};

/// Samples from finite logits. [`SamplingMetadata::forced`] is left to the caller.
pub(crate) fn sample(isa: Isa, logits: &[f32], sampling: &SamplingMetadata) -> Token {
    let mut scores = logits.to_vec();
    let penalty = sampling.repetition_penalty;
    for (scores, word) in scores.chunks_mut(32).zip(sampling.seen.as_deref().unwrap_or_default()) {
        for (_, score) in scores.iter_mut().enumerate().filter(|(bit, _)| (word >> bit) & 1 == 1) {
            *score = if *score > 0.0 { *score / penalty } else { *score * penalty };
        }
    }
    for &(token, bias) in sampling.logit_bias.as_deref().unwrap_or_default() {
        scores[token as usize] = (scores[token as usize] + bias).clamp(f32::MIN, f32::MAX);
    }
    for (scores, word) in scores.chunks_mut(32).zip(sampling.mask.as_deref().unwrap_or_default()) {
        for (bit, score) in scores.iter_mut().enumerate() {
            *score = if (word >> bit) & 1 == 1 { *score } else { f32::NEG_INFINITY };
        }
    }
    let peak = peak(isa, &scores);
    let best = scores.iter().position(|&score| score == peak).unwrap_or(0);
    if sampling.temperature <= 0.0 {
        return best as Token;
    }
    for score in &mut scores {
        *score = (*score - peak) / sampling.temperature;
    }

    let weights = if sampling.top_p < 1.0 { isa.run(Exp(&scores)) } else { Vec::new() };
    let mass_above = |floor: f32| -> f64 {
        let above = weights.iter().zip(&scores).filter(|&(_, &score)| score > floor);
        above.map(|(&weight, _)| f64::from(weight)).sum()
    };
    let nucleus = f64::from(sampling.top_p) * mass_above(f32::NEG_INFINITY);
    let count_above = |floor: f32| scores.iter().filter(|&&score| score > floor).count();
    let is_filtered = |score: f32| {
        (sampling.top_k > 0 && count_above(score) >= sampling.top_k as usize)
            || (sampling.top_p < 1.0 && mass_above(score) >= nucleus)
    };

    let mut floor = sampling.min_p.max(0.0).ln();
    loop {
        let winner = gumbel_max(&scores, best, floor, sampling.noise);
        if winner == best || !is_filtered(scores[winner]) {
            return winner as Token;
        }
        floor = scores[winner].next_up();
    }
}

/// The highest score plus noise, among `best` and the tokens that score at least `floor`.
fn gumbel_max(scores: &[f32], best: usize, floor: f32, noise: u64) -> usize {
    let (mut winner, mut highest) = (best, scores[best] + gumbel(noise, best as Token));
    for (token, &score) in scores.iter().enumerate() {
        if score + noise_ceiling(noise, token as Token) > highest && score >= floor {
            let noisy = score + gumbel(noise, token as Token);
            if noisy > highest {
                (winner, highest) = (token, noisy);
            }
        }
    }
    winner
}

/// A bound on [`gumbel`] from the same random bits, without its two logarithms: the noise is below
/// `-ln(uniform)`, and each leading zero halves the uniform.
fn noise_ceiling(noise: u64, token: Token) -> f32 {
    (noise_bits(noise, token).leading_zeros() + 1) as f32 * LN_2 + 1e-3
}

/// The exponential of each score.
struct Exp<'a>(&'a [f32]);

impl Kernel for Exp<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Vec<f32> {
        let mut weights = self.0.to_vec();
        for part in weights.chunks_mut(LANES) {
            let exponentials = simd.exp(simd.load_part(part, 0.0));
            simd.store_part(exponentials, part);
        }
        weights
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const PROBS: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn warm() -> SamplingMetadata {
        SamplingMetadata { temperature: 1.0, ..SamplingMetadata::default() }
    }

    /// Checks that tokens are picked in these proportions, and those with none never.
    fn assert_proportions(sampling: SamplingMetadata, proportions: [f32; 5]) {
        const SAMPLES: usize = 20_000;
        let (isa, logits) = (Isa::best(), PROBS.map(f32::ln));
        let mut random = StdRng::seed_from_u64(1);
        let mut counts = [0usize; 5];
        for _ in 0..SAMPLES {
            let sampling = SamplingMetadata { noise: random.random(), ..sampling.clone() };
            counts[sample(isa, &logits, &sampling) as usize] += 1;
        }
        let total: f32 = proportions.iter().sum();
        for (count, proportion) in counts.into_iter().zip(proportions) {
            let error = (count as f32 / SAMPLES as f32 - proportion / total).abs();
            assert!(
                error < 0.015 && (count == 0) == (proportion == 0.0),
                "{counts:?}, {sampling:?}"
            );
        }
    }

    #[test]
    fn tokens_are_picked_as_often_as_the_tempered_distribution_says() {
        assert_proportions(warm(), PROBS);
        assert_proportions(SamplingMetadata { temperature: 0.5, ..warm() }, PROBS.map(|p| p * p));
    }

    #[test]
    fn each_filter_is_judged_on_the_whole_distribution() {
        assert_proportions(SamplingMetadata { top_k: 2, ..warm() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_proportions(SamplingMetadata { top_p: 0.75, ..warm() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_proportions(SamplingMetadata { top_p: 0.0, ..warm() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_proportions(SamplingMetadata { min_p: 0.2, ..warm() }, [0.1, 0.4, 0.0, 0.3, 0.15]);
        assert_proportions(
            SamplingMetadata { top_k: 2, top_p: 0.5, ..warm() },
            [0.0, 0.4, 0.0, 0.3, 0.0],
        );
    }

    #[test]
    fn the_logit_bias_and_the_mask_come_before_the_filters() {
        let logit_bias = Some(Arc::from(vec![(2, 4.0f32.ln())]));
        let sampling = SamplingMetadata {
            logit_bias,
            mask: Some(Arc::from(vec![0b11101])),
            top_k: 2,
            ..warm()
        };
        assert_proportions(sampling, [0.0, 0.0, 0.2, 0.3, 0.0]);
    }

    #[test]
    fn greedy_sampling_picks_the_lowest_id_among_the_best() {
        assert_eq!(sample(Isa::best(), &[0.0, 2.0, 1.0, 2.0], &SamplingMetadata::default()), 1);
    }

    #[test]
    fn the_pick_is_the_survivor_with_the_highest_noisy_score() {
        let mut random = StdRng::seed_from_u64(2);
        let logits: Vec<f32> = (0..3000).map(|_| random.random_range(-4.0..4.0)).collect();
        let survivors = crate::logits::top(&logits, 40);
        for _ in 0..100 {
            let noise: u64 = random.random();
            let noisy = |&(token, logit): &(Token, f32)| logit + gumbel(noise, token);
            let expected = survivors.iter().max_by(|a, b| noisy(a).total_cmp(&noisy(b))).unwrap();
            assert_eq!(
                sample(Isa::best(), &logits, &SamplingMetadata { top_k: 40, noise, ..warm() }),
                expected.0
            );
        }
    }

    #[test]
    fn no_noise_is_above_its_ceiling() {
        for noise in [0, 0x0123_4567_89ab_cdef, u64::MAX] {
            assert!((0..200_000).all(|token| gumbel(noise, token) < noise_ceiling(noise, token)));
        }
    }
}
