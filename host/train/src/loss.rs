//! Cross-entropy and the divergence from the base model, as one node that includes the head.

use candle_core::{Result, Tensor};
use rayon::prelude::*;
use ws_core::Token;

use crate::decoder::Decoder;
use crate::ops::{numbers, tensor, unary};

/// Tokens whose logprobs are kept. The divergence treats all the others as one.
pub const KEPT: usize = 256;
/// Below this, the others' probability is lost in rounding.
const LEAST_REST: f32 = 1e-6;

/// The base model's prediction at one step.
#[derive(Default)]
pub struct Belief {
    /// The likeliest tokens and their logprobs, best first.
    pub top: Vec<(Token, f32)>,
    pub entropy: f32,
}

impl Belief {
    pub fn new(logits: &mut [f32]) -> Self {
        log_softmax(logits);
        let entropy = -logits.iter().map(|logprob| logprob.exp() * logprob).sum::<f32>();
        let mut all: Vec<(Token, f32)> = (0..).zip(logits.iter().copied()).collect();
        let order = |a: &(Token, f32), b: &(Token, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let kept = KEPT.min(all.len());
        all.select_nth_unstable_by(kept - 1, order);
        let mut top = all[..kept].to_vec();
        top.sort_by(order);
        Self { top, entropy }
    }
}

/// What one step should predict.
pub struct Goal<'a> {
    pub target: Token,
    pub base: &'a Belief,
    /// The weight of the target's negative logprob.
    pub fit: f32,
    /// The weight of the divergence.
    pub keep: f32,
}

/// How one step did.
pub struct Score {
    /// The target's negative logprob.
    pub loss: f32,
    /// KL(base ‖ hooked).
    pub kl: f32,
    /// Whether no token is likelier than the target.
    pub right: bool,
}

/// The weighted sum of the goals' terms for [`Decoder::forward`]'s output, and each goal's score.
pub fn judge(
    decoder: &Decoder,
    output: &Tensor,
    goals: &[Goal<'_>],
) -> Result<(Tensor, Vec<Score>)> {
    let (vocab, mut logits) = (decoder.spec.vocab_size, decoder.logits(output)?);
    let rows = logits.par_chunks_mut(vocab).zip(goals.par_iter());
    let scores: Vec<Score> = rows.map(|(logits, goal)| goal.score(logits)).collect();
    let terms =
        goals.iter().zip(&scores).map(|(goal, score)| goal.fit * score.loss + goal.keep * score.kl);
    let (total, head) = (terms.sum::<f32>(), decoder.head.clone());
    let to_logits = tensor(logits, (goals.len(), vocab))?;
    let total = unary(output, vec![total], &[], move |_, gradient| {
        numbers(&to_logits.matmul(&head)?.broadcast_mul(gradient)?)
    })?;
    Ok((total, scores))
}

impl Goal<'_> {
    /// Leaves the gradient of this goal's terms in place of the logits.
    fn score(&self, logits: &mut [f32]) -> Score {
        log_softmax(logits);
        let (target, top) = (logits[self.target as usize], &self.base.top);
        let right = logits.iter().all(|&logprob| logprob <= target);
        // The base's logprob and ours, for each kept token.
        let pairs: Vec<(f32, f32)> =
            top.iter().map(|&(token, base)| (base, logits[token as usize])).collect();
        let rest = |kept: f32| (1.0 - kept).max(LEAST_REST);
        let base_rest = rest(pairs.iter().map(|(base, _)| base.exp()).sum());
        let ratio = base_rest / rest(pairs.iter().map(|(_, ours)| ours.exp()).sum());
        let kl = pairs.iter().map(|(base, ours)| base.exp() * (base - ours)).sum::<f32>();

        let weight = self.fit + self.keep * (1.0 - ratio);
        logits.iter_mut().for_each(|logprob| *logprob = weight * logprob.exp());
        for (&(token, _), (base, ours)) in top.iter().zip(pairs) {
            logits[token as usize] = (self.fit + self.keep) * ours.exp() - self.keep * base.exp();
        }
        logits[self.target as usize] -= self.fit;
        Score { loss: -target, kl: kl + base_rest * ratio.ln(), right }
    }
}

pub fn log_softmax(logits: &mut [f32]) {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
    let log_total = total.ln() as f32;
    logits.iter_mut().for_each(|logit| *logit = (*logit - peak) - log_total);
}
