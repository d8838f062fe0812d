//! The sum of a request's logit bias, its penalties and its controllers' bias.

use std::collections::BTreeMap;
use std::sync::Arc;

use ws_core::Token;

use crate::SamplingParams;

/// Keeps one `Arc` for as long as the sum is unchanged, so that a backend uploads it once.
#[derive(Clone, Default)]
pub(crate) struct LogitBias {
    controller: Vec<(Token, f32)>,
    /// How often each token was generated; empty without penalties.
    counts: BTreeMap<Token, u32>,
    sum: Option<Arc<[(Token, f32)]>>,
}

impl LogitBias {
    /// True if that is a change.
    pub fn set_controller_bias(&mut self, mut bias: Vec<(Token, f32)>) -> bool {
        bias.sort_by_key(|&(token, _)| token);
        let is_new = bias != self.controller;
        if is_new {
            (self.controller, self.sum) = (bias, None);
        }
        is_new
    }

    /// Whether the request or a controller biases against a token.
    pub fn discourages(&self, sampling: &SamplingParams, token: Token) -> bool {
        let mut biases = self.controller.iter().chain(&sampling.logit_bias);
        biases.any(|&(biased, offset)| biased == token && offset < 0.0)
    }

    /// Counts a generated token (+1), or takes a rewound one back (-1).
    pub fn count(&mut self, sampling: &SamplingParams, token: Token, change: i32) {
        if sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 {
            let count = self.counts.entry(token).or_default();
            *count = count.saturating_add_signed(change);
            self.sum = None;
        }
    }

    pub fn sum(&mut self, sampling: &SamplingParams) -> Option<Arc<[(Token, f32)]>> {
        let sum = self.sum.get_or_insert_with(|| {
            let penalties =
                self.counts.iter().filter(|&(_, &count)| count > 0).map(|(&token, &count)| {
                    (token, -sampling.presence_penalty - sampling.frequency_penalty * count as f32)
                });
            let biases = self.controller.iter().chain(&sampling.logit_bias).copied();
            let mut all: Vec<_> = biases.chain(penalties).collect();
            all.sort_by_key(|&(token, _)| token);
            all.chunk_by(|a, b| a.0 == b.0)
                .map(|same| (same[0].0, same.iter().map(|entry| entry.1).sum()))
                .collect()
        });
        (!sum.is_empty()).then(|| sum.clone())
    }
}
