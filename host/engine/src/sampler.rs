//! Decides how a sequence's next token is to be sampled. The backend does the sampling.

use std::collections::VecDeque;
use std::sync::Arc;

use ws_core::policy::Constraint;
use ws_core::{SamplingMetadata, SplitMix64, Token};

use crate::control::Commands;
use crate::logit_bias::LogitBias;
use crate::{ControlHandle, Error, SamplingParams};

/// The request's sampling settings and grammar, and what its controller has set over them.
pub(crate) struct Sampler {
    params: SamplingParams,
    pub constraint: Option<Box<dyn Constraint>>,
    logit_bias: LogitBias,
    /// The controller's mask.
    mask: Option<Arc<[u32]>>,
    mask_words: usize,
    pub forced: VecDeque<Token>,
    /// A rewind does not restore this generator, so a second try gets new noise.
    random: SplitMix64,
}

impl Sampler {
    pub fn new(
        params: SamplingParams,
        constraint: Option<Box<dyn Constraint>>,
        control: &ControlHandle,
    ) -> Self {
        Self {
            params,
            constraint,
            logit_bias: LogitBias::default(),
            mask: None,
            mask_words: control.info().spec.mask_words(),
            forced: VecDeque::new(),
            random: SplitMix64(control.seed()),
        }
    }

    /// Takes the commands that concern sampling.
    pub fn apply(&mut self, commands: &mut Commands) {
        if let Some(bias) = commands.bias.take() {
            self.logit_bias.set_controller_bias(bias);
        }
        if let Some(mask) = commands.mask.take() {
            self.mask = mask;
        }
        self.params.temperature = commands.temperature.unwrap_or(self.params.temperature);
        self.forced.extend(commands.forced.drain(..));
    }

    /// Joins all of the settings for the next token. `controller` is the guest to blame if its
    /// settings conflict with the grammar.
    pub fn next(&mut self, controller: &str) -> Result<SamplingMetadata, Error> {
        let conflict = |cause: String| Error::Guest { name: controller.into(), cause };
        let grammar = match &mut self.constraint {
            Some(constraint) => constraint.mask().map_err(Error::Constraint)?,
            None => None,
        };
        if let Some(token) = self.forced.pop_front() {
            let word = |mask: &[u32]| mask.get(token as usize / 32).copied().unwrap_or(0);
            if grammar.is_some_and(|mask| word(&mask) >> (token % 32) & 1 == 0) {
                return Err(conflict(format!("force: the request's schema forbids token {token}")));
            }
            return Ok(SamplingMetadata { forced: Some(token), ..SamplingMetadata::default() });
        }
        let mut mask = self.mask.clone();
        if let Some(mut words) = grammar {
            words.resize(self.mask_words, 0);
            if words.iter().all(|&word| word == 0) {
                return Err(Error::Constraint("the grammar allows no token".into()));
            }
            let allowed = mask.as_deref().unwrap_or_default();
            words.iter_mut().zip(allowed).for_each(|(word, allowed)| *word &= allowed);
            if words.iter().all(|&word| word == 0) {
                let cause = "allow: the mask forbids every token that the request's schema allows";
                return Err(conflict(cause.into()));
            }
            mask = Some(words.into());
        }
        let SamplingParams { temperature, top_k, top_p, min_p, .. } = self.params;
        Ok(SamplingMetadata {
            forced: None,
            // Dividing by a smaller temperature would overflow, so it counts as greedy.
            temperature: if temperature < 1e-5 { 0.0 } else { temperature },
            top_k,
            top_p,
            min_p,
            noise: self.random.bits(),
            logit_bias: self.logit_bias.sum(&self.params),
            mask,
        })
    }

    /// Shows a sampled token to the penalties and the grammar.
    pub fn accept(&mut self, token: Token, is_stop_token: bool) -> Result<(), Error> {
        self.logit_bias.count(&self.params, token, 1);
        let constraint = self.constraint.as_mut().filter(|_| !is_stop_token);
        constraint.map_or(Ok(()), |constraint| constraint.push(token)).map_err(Error::Constraint)
    }

    /// Takes back `undone`, which leaves `kept` generated tokens.
    pub fn rewind(&mut self, undone: &[Token], kept: usize) -> Result<(), Error> {
        self.forced.clear();
        undone.iter().for_each(|&token| self.logit_bias.count(&self.params, token, -1));
        let constraint = self.constraint.as_mut();
        constraint.map_or(Ok(()), |constraint| constraint.truncate(kept)).map_err(Error::Constraint)
    }
}
