//! The sum of a request's logit bias, its penalties and its controllers' bias.

use std::collections::BTreeMap;
use std::sync::Arc;

use ws_core::Token;

use crate::{Request, SamplingParams};

/// Puts a stop token below any token that a bias has discouraged.
const TOO_EARLY: f32 = -1e9;

/// Keeps one `Arc` for as long as the sum is unchanged, so that a backend uploads it once.
#[derive(Clone, Default)]
pub(crate) struct LogitBias {
    controller: Vec<(Token, f32)>,
    /// How often each token was generated; empty without penalties.
    counts: BTreeMap<Token, u32>,
    generated: usize,
    /// Those that `min_tokens` holds back.
    stop_tokens: Arc<[Token]>,
    sum: Option<Arc<[(Token, f32)]>>,
    /// Under a repetition penalty, a bit for each token of the prompt.
    prompt: Option<Arc<[u32]>>,
    /// The same with the reply's tokens.
    seen: Option<Arc<[u32]>>,
}

fn with_bits(mut words: Vec<u32>, tokens: impl Iterator<Item = Token>) -> Arc<[u32]> {
    tokens.for_each(|token| words[token as usize / 32] |= 1 << (token % 32));
    words.into()
}

impl LogitBias {
    pub fn new(request: &Request) -> Self {
        let spec = &request.control.info().spec;
        let stop_tokens = request.stop_tokens.iter().copied();
        let in_prompt = || with_bits(vec![0; spec.mask_words()], request.prompt.iter().copied());
        Self {
            stop_tokens: stop_tokens.filter(|&token| (token as usize) < spec.vocab_size).collect(),
            prompt: (request.sampling.repetition_penalty != 1.0).then(in_prompt),
            ..Self::default()
        }
    }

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
        let was_early = self.generated < sampling.min_tokens;
        self.generated = self.generated.saturating_add_signed(change as isize);
        let is_additive = sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0;
        if is_additive || was_early != (self.generated < sampling.min_tokens) {
            self.sum = None;
        }
        if is_additive || self.prompt.is_some() {
            let count = self.counts.entry(token).or_default();
            let was_seen = *count > 0;
            *count = count.saturating_add_signed(change);
            self.seen.take_if(|_| was_seen != (*count > 0));
        }
    }

    /// The tokens that the repetition penalty applies to.
    pub fn seen(&mut self) -> Option<Arc<[u32]>> {
        let prompt = self.prompt.as_ref()?;
        let generated = self.counts.iter().filter(|entry| *entry.1 > 0).map(|entry| *entry.0);
        Some(self.seen.get_or_insert_with(|| with_bits(prompt.to_vec(), generated)).clone())
    }

    pub fn sum(&mut self, sampling: &SamplingParams) -> Option<Arc<[(Token, f32)]>> {
        let sum = self.sum.get_or_insert_with(|| {
            let penalties =
                self.counts.iter().filter(|&(_, &count)| count > 0).map(|(&token, &count)| {
                    (token, -sampling.presence_penalty - sampling.frequency_penalty * count as f32)
                });
            let biases = self.controller.iter().chain(&sampling.logit_bias).copied();
            let early = self.stop_tokens.iter().filter(|_| self.generated < sampling.min_tokens);
            let penalties = penalties.filter(|penalty| penalty.1 != 0.0);
            let mut all: Vec<_> =
                biases.chain(penalties).chain(early.map(|&token| (token, TOO_EARLY))).collect();
            all.sort_by_key(|&(token, _)| token);
            all.chunk_by(|a, b| a.0 == b.0)
                .map(|same| (same[0].0, same.iter().map(|entry| entry.1).sum()))
                .collect()
        });
        (!sum.is_empty()).then(|| sum.clone())
    }
}
