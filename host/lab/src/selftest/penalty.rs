//! Checks the repetition penalty. It acts on logits, which the other checks of sampling never see.

use std::sync::Arc;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use ws_core::{Backend, BatchEntry, Op, Point, SamplingMetadata, Site, StatePages, Tap, Token};

use super::oracle;

/// How far the lens's logits may be from the step's own.
const ROUNDING: f32 = 0.01;

/// Returns a fault for each draw that the penalised logits do not allow.
pub fn check(backend: &mut dyn Backend) -> Result<Vec<String>> {
    let (spec, mut random) = (backend.info().spec.clone(), StdRng::seed_from_u64(4));
    let point = Point { layer: spec.layers.len() - 1, site: Site::ResidPost };
    let taps = [Tap { point, tokens: 0..1, op: Op::Capture }];
    let mut faults = Vec::new();
    for round in 0..8 {
        let seen: Arc<[u32]> = (0..spec.mask_words()).map(|_| random.random()).collect();
        // With only a few tokens allowed, the best can have a negative logit.
        let few = (0..spec.mask_words()).map(|word| if word == round { 0b111 } else { 0 });
        let rules = SamplingMetadata {
            temperature: [0.0, 0.8][round % 2],
            noise: random.random(),
            mask: (round >= 3).then(|| few.collect()),
            seen: Some(seen.clone()),
            repetition_penalty: [4.0, 0.3, 1.5][round % 3],
            ..SamplingMetadata::default()
        };
        backend.forward(&[BatchEntry {
            tokens: &[round as Token],
            full_pages: &[0],
            window_pages: &[0],
            state: Some(StatePages { from: None, to: 0 }),
            taps: &taps,
            samples: true,
            ..BatchEntry::default()
        }])?;
        let drawn = backend.sample(std::slice::from_ref(&rules))?[0].token;
        let (logprobs, residual) = (backend.top(0, spec.vocab_size)?, backend.reading(0)?.to_vec());
        let offset = backend.unembed(&residual)?[logprobs[0].0 as usize] - logprobs[0].1;
        let pick = |offset: f32| {
            let penalised = logprobs.iter().map(|&(token, logprob)| {
                let is_seen = seen[token as usize / 32] >> (token % 32) & 1 == 1;
                let penalty = if is_seen { rules.repetition_penalty } else { 1.0 };
                let logit = logprob + offset;
                (token, if logit > 0.0 { logit / penalty } else { logit * penalty })
            });
            oracle::pick(&rules, &penalised.collect::<Vec<_>>())
        };
        if ![offset, offset - ROUNDING, offset + ROUNDING].map(pick).contains(&Some(drawn)) {
            let expected = pick(offset);
            faults.push(format!("under a repetition penalty: drew {drawn}, expected {expected:?}"));
        }
    }
    Ok(faults)
}
