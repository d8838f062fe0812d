//! Logprobs, entropy and the likeliest tokens, from one output's raw logits.

use ws_core::{Output, Token};

use crate::simd::{Isa, Kernel, LANES, Simd};

/// What turns logits into logprobs. If any logit is not finite, `log_total` is NaN.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Softmax {
    peak: f32,
    /// The logarithm of the sum of `exp(logit - peak)`.
    log_total: f32,
    entropy: f32,
}

impl Softmax {
    pub fn of(isa: Isa, logits: &[f32]) -> Self {
        isa.run(Summarise { logits, peak: peak(isa, logits) })
    }

    pub fn is_finite(&self) -> bool {
        self.log_total.is_finite()
    }

    pub fn logprob(&self, logit: f32) -> f32 {
        logit - self.peak - self.log_total
    }

    pub fn output(&self, logits: &[f32], token: Token) -> Output {
        Output { token, logprob: self.logprob(logits[token as usize]), entropy: self.entropy }
    }
}

/// The largest value.
pub(crate) fn peak(isa: Isa, values: &[f32]) -> f32 {
    isa.run(Peak(values))
}

/// The `count` highest logits, best first; among equals, the lowest id first.
pub(crate) fn top(logits: &[f32], count: usize) -> Vec<(Token, f32)> {
    let count = count.min(logits.len());
    if count == 0 {
        return Vec::new();
    }
    // The sort is stable, and tokens arrive in the order of their ids.
    let prune = |kept: &mut Vec<(Token, f32)>| {
        kept.sort_by(|a, b| b.1.total_cmp(&a.1));
        kept.truncate(count);
    };
    let (mut kept, mut floor) = (Vec::new(), None::<f32>);
    for (token, &logit) in logits.iter().enumerate() {
        if floor.is_none_or(|floor| logit > floor) {
            kept.push((token as Token, logit));
            if kept.len() == 2 * count {
                prune(&mut kept);
                floor = Some(kept[count - 1].1);
            }
        }
    }
    prune(&mut kept);
    kept
}

struct Peak<'a>(&'a [f32]);

impl Kernel for Peak<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f32 {
        let mut peaks = simd.splat(f32::NEG_INFINITY);
        for part in self.0.chunks(LANES) {
            peaks = simd.max(simd.load_part(part, f32::NEG_INFINITY), peaks);
        }
        simd.largest(peaks)
    }
}

struct Summarise<'a> {
    logits: &'a [f32],
    peak: f32,
}

impl Kernel for Summarise<'_> {
    type Output = Softmax;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Softmax {
        let (mut total, mut moment) = (0.0f64, 0.0f64);
        // Over a whole vocabulary an F32 sum would lose the long tail.
        for block in self.logits.chunks(64 * LANES) {
            let (mut totals, mut moments) = (simd.splat(0.0), simd.splat(0.0));
            for part in block.chunks(LANES) {
                let gaps = simd.sub(simd.load_part(part, -1e30), simd.splat(self.peak));
                let weights = simd.exp(gaps);
                totals = simd.add(totals, weights);
                moments = simd.mul_add(weights, gaps, moments);
            }
            total += f64::from(simd.sum(totals));
            moment += f64::from(simd.sum(moments));
        }
        let log_total = if moment.is_finite() { total.ln() } else { f64::NAN };
        let entropy = (log_total - moment / total) as f32;
        Softmax { peak: self.peak, log_total: log_total as f32, entropy }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logprob_and_entropy_match_f64_over_a_large_vocabulary() {
        let logits: Vec<f32> = (0..200_003u32).map(|i| (i * 7919 % 3001) as f32 / 100.0).collect();
        let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let logprobs = logits.iter().map(|&logit| f64::from(logit) - log_total);
        let entropy: f64 = logprobs.map(|logprob| -logprob * logprob.exp()).sum();
        for isa in Isa::available() {
            let output = Softmax::of(isa, &logits).output(&logits, 5);
            assert!((f64::from(output.logprob - logits[5]) + log_total).abs() < 1e-4, "{isa:?}");
            assert!((f64::from(output.entropy) - entropy).abs() < 1e-4, "{isa:?}");
        }
    }

    #[test]
    fn one_logit_that_is_not_finite_spoils_every_logprob() {
        for isa in Isa::available() {
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let softmax = Softmax::of(isa, &[1.0, bad, 2.0]);
                assert!(!softmax.logprob(1.0).is_finite(), "{bad} on {isa:?}");
            }
        }
    }

    #[test]
    fn top_puts_the_lowest_id_first_among_equals() {
        let logits = [1.0, 3.0, 2.0, 3.0, 0.0, 2.0, 2.0, 4.0, 3.0];
        assert_eq!(top(&logits, 3), [(7, 4.0), (1, 3.0), (3, 3.0)]);
        assert_eq!(top(&logits, usize::MAX).len(), logits.len());
        assert!(top(&logits, 0).is_empty());
    }
}
