//! Slow reference implementations of sampling and expert routing.

use ws_core::{SamplingMetadata, Token, gumbel};
use ws_model::Weights;

/// The token that must be sampled, given every token's logprob.
pub fn pick(sampling: &SamplingMetadata, logprobs: &[(Token, f32)]) -> Option<Token> {
    let allowed = |token: Token| {
        sampling.mask.as_ref().is_none_or(|mask| mask[token as usize / 32] >> (token % 32) & 1 == 1)
    };
    let logit_bias = sampling.logit_bias.as_deref().unwrap_or_default();
    let offset = |token| {
        logit_bias.binary_search_by_key(&token, |entry| entry.0).map_or(0.0, |at| logit_bias[at].1)
    };
    let candidates = logprobs.iter().filter(|entry| allowed(entry.0));
    let mut scores: Vec<_> =
        candidates.map(|&(token, logprob)| (token, f64::from(logprob + offset(token)))).collect();
    scores.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let &(best, peak) = scores.first()?;
    if sampling.forced.is_some() || sampling.temperature == 0.0 {
        return sampling.forced.or(Some(best));
    }

    let tempered = |score: f64| (score - peak) / f64::from(sampling.temperature);
    let total: f64 = scores.iter().map(|entry| tempered(entry.1).exp()).sum();
    let mut above = 0.0;
    let survivors = scores.iter().enumerate().take_while(|&(rank, entry)| {
        let share = tempered(entry.1).exp();
        let survives = (sampling.top_k == 0 || rank < sampling.top_k as usize)
            && (sampling.top_p >= 1.0 || above < f64::from(sampling.top_p) * total)
            && share >= f64::from(sampling.min_p);
        above += share;
        survives
    });
    let noisy = survivors.map(|(_, &(token, score))| {
        (token, tempered(score) + f64::from(gumbel(sampling.noise, token)))
    });
    noisy.max_by(|a, b| a.1.total_cmp(&b.1)).map(|entry| entry.0)
}

/// Whether this token may be sampled. Logprobs are rounded to F32, so a token within that rounding
/// of the `min_p` cut may fall on either side of it.
pub fn allows(sampling: &SamplingMetadata, logprobs: &[(Token, f32)], token: Token) -> bool {
    /// The step between logprobs of -8 to -16 is 1e-6, and the cut compares two of them.
    const ROUNDING: f32 = 2e-6;
    [1.0, 1.0 - ROUNDING, 1.0 + ROUNDING].into_iter().any(|factor| {
        pick(&SamplingMetadata { min_p: sampling.min_p * factor, ..sampling.clone() }, logprobs)
            == Some(token)
    })
}

/// By how much the last layer's weakest chosen expert beats the best one left out, given that
/// layer's post-attention residual.
pub fn routing_margin(weights: &Weights, residual: &[f32]) -> f32 {
    let (spec, layer) = (&weights.spec, &weights.layers[weights.layers.len() - 1]);
    let Some(router) = &layer.router else { return f32::INFINITY };
    let mean_square =
        residual.iter().map(|value| value * value).sum::<f32>() / residual.len() as f32;
    let mut row = vec![0.0; residual.len()];
    let gains = layer.dense_branch.as_ref().map_or(&layer.expert_norm, |own| &own.router_norm);
    let mut logits: Vec<f32> = (0..spec.experts)
        .map(|expert| {
            router.weight.dequantize_row(expert, &mut row);
            let sum: f32 = row
                .iter()
                .zip(residual)
                .zip(gains)
                .map(|((weight, value), gain)| weight * value * gain)
                .sum();
            sum / (mean_square + spec.norm_eps).sqrt()
                + router.bias.as_ref().map_or(0.0, |bias| bias[expert])
        })
        .collect();
    logits.sort_by(|a, b| b.total_cmp(a));
    logits
        .get(spec.active_experts)
        .map_or(f32::INFINITY, |left_out| logits[spec.active_experts - 1] - left_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_token_within_rounding_of_the_min_p_cut_may_go_either_way() {
        // With this noise, token 1 wins if it survives.
        let noise = (0..).find(|&noise| gumbel(noise, 1) > gumbel(noise, 0) + 4.0).unwrap();
        let sampling = SamplingMetadata {
            temperature: 1.0,
            min_p: 0.05,
            noise,
            ..SamplingMetadata::default()
        };
        let allowed = |above_cut: f32| {
            let logprobs = [(0, -5.0), (1, -5.0 + sampling.min_p.ln() + above_cut)];
            [0, 1].map(|token| allows(&sampling, &logprobs, token))
        };
        assert_eq!(allowed(0.0), [true, true]);
        assert_eq!(allowed(1e-5), [false, true]);
        assert_eq!(allowed(-1e-5), [true, false]);
    }
}
