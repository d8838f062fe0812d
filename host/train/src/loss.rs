//! Cross-entropy and the divergence from the base model, as one node that includes the head.

use candle_core::{Result, Tensor};
use rayon::prelude::*;
use ws_core::Token;

use crate::decoder::Decoder;
use crate::ops::{tensor, to_floats, unary};

/// How many of the base model's top logprobs are kept. The KL treats the other tokens as one.
pub const TOP_K: usize = 256;
/// Below this, the probability outside the top tokens is lost in rounding.
const MIN_TAIL_MASS: f32 = 1e-6;

/// The base model's prediction at one step.
#[derive(Default)]
pub struct Prediction {
    /// The likeliest tokens and their logprobs, best first.
    pub top: Vec<(Token, f32)>,
    pub entropy: f32,
}

impl Prediction {
    pub fn new(logits: &mut [f32]) -> Self {
        log_softmax(logits);
        let entropy = -logits.iter().map(|logprob| logprob.exp() * logprob).sum::<f32>();
        let mut all: Vec<(Token, f32)> = (0..).zip(logits.iter().copied()).collect();
        let order = |a: &(Token, f32), b: &(Token, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let kept = TOP_K.min(all.len());
        all.select_nth_unstable_by(kept - 1, order);
        let mut top = all[..kept].to_vec();
        top.sort_by(order);
        Self { top, entropy }
    }
}

/// One step's part of the loss.
pub struct LossTerm<'a> {
    pub target: Token,
    pub base: &'a Prediction,
    /// The weight of the target's negative logprob.
    pub ce_weight: f32,
    /// The weight of the divergence.
    pub kl_weight: f32,
}

/// One step's unweighted losses.
pub struct Score {
    /// The target's negative logprob.
    pub loss: f32,
    /// KL(base ‖ hooked).
    pub kl: f32,
    /// Whether no token is likelier than the target.
    pub right: bool,
}

/// The weighted loss of [`Decoder::forward`]'s output, and each term's score.
pub fn compute(
    decoder: &Decoder,
    output: &Tensor,
    terms: &[LossTerm<'_>],
) -> Result<(Tensor, Vec<Score>)> {
    let (vocab, mut logits) = (decoder.spec.vocab_size, decoder.logits(output)?);
    let rows = logits.par_chunks_mut(vocab).zip(terms.par_iter());
    let scores: Vec<Score> = rows.map(|(logits, term)| term.score(logits)).collect();
    let losses = terms
        .iter()
        .zip(&scores)
        .map(|(term, score)| term.ce_weight * score.loss + term.kl_weight * score.kl);
    let (total, head) = (losses.sum::<f32>(), decoder.head.clone());
    let to_logits = tensor(logits, (terms.len(), vocab))?;
    let total = unary(output, vec![total], &[], move |_, gradient| {
        to_floats(&to_logits.matmul(&head)?.broadcast_mul(gradient)?)
    })?;
    Ok((total, scores))
}

impl LossTerm<'_> {
    /// Scores the step, and overwrites the logits with the gradient of this term.
    fn score(&self, logits: &mut [f32]) -> Score {
        log_softmax(logits);
        let (target, top) = (logits[self.target as usize], &self.base.top);
        let right = logits.iter().all(|&logprob| logprob <= target);
        // The base's logprob and ours, for each kept token.
        let pairs: Vec<(f32, f32)> =
            top.iter().map(|&(token, base)| (base, logits[token as usize])).collect();
        let tail = |kept: f32| (1.0 - kept).max(MIN_TAIL_MASS);
        let base_tail = tail(pairs.iter().map(|(base, _)| base.exp()).sum());
        let ratio = base_tail / tail(pairs.iter().map(|(_, ours)| ours.exp()).sum());
        let kl = pairs.iter().map(|(base, ours)| base.exp() * (base - ours)).sum::<f32>();

        let weight = self.ce_weight + self.kl_weight * (1.0 - ratio);
        logits.iter_mut().for_each(|logprob| *logprob = weight * logprob.exp());
        for (&(token, _), (base, ours)) in top.iter().zip(pairs) {
            logits[token as usize] =
                (self.ce_weight + self.kl_weight) * ours.exp() - self.kl_weight * base.exp();
        }
        logits[self.target as usize] -= self.ce_weight;
        Score { loss: -target, kl: kl + base_tail * ratio.ln(), right }
    }
}

pub fn log_softmax(logits: &mut [f32]) {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
    let log_total = total.ln() as f32;
    logits.iter_mut().for_each(|logit| *logit = (*logit - peak) - log_total);
}
