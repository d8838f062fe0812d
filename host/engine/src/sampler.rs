//! Decides how a sequence's next token is to be sampled. The backend does the sampling.

use ws_core::policy::Constraint;
use ws_core::{SamplingMetadata, SplitMix64, Token};

use crate::control::{Commands, Masks};
use crate::logit_bias::LogitBias;
use crate::{ControlHandle, Error, SamplingParams};

/// The request's sampling settings and grammar, and what its controllers have set over them.
pub(crate) struct Sampler {
    params: SamplingParams,
    pub constraint: Option<Box<dyn Constraint>>,
    logit_bias: LogitBias,
    masks: Masks,
    mask_words: usize,
    /// Replaces the request's.
    temperature: Option<f32>,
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
            masks: Masks::default(),
            mask_words: control.info().spec.mask_words(),
            temperature: None,
            random: SplitMix64(control.seed()),
        }
    }

    pub fn fork(&self) -> Self {
        Self {
            params: self.params.clone(),
            constraint: self.constraint.as_ref().map(|constraint| constraint.fork()),
            logit_bias: self.logit_bias.clone(),
            masks: self.masks.clone(),
            random: self.random.clone(),
            ..*self
        }
    }

    /// Gives the branch with this id a random stream of its own.
    pub fn reseed(&mut self, seed: u64, branch: u32) {
        self.random = SplitMix64::new(seed, branch.into());
    }

    /// Takes the commands that concern sampling.
    pub fn apply(&mut self, commands: &mut Commands) {
        if let Some(bias) = commands.bias.take() {
            self.logit_bias.set_controller_bias(bias);
        }
        if let Some(masks) = commands.masks.take() {
            self.masks = masks;
        }
        self.temperature = commands.temperature;
    }

    /// The next forced token. A queue that runs into a required guest's mask is dropped.
    fn forced(
        &self,
        control: &ControlHandle,
        grammar: Option<&[u32]>,
    ) -> Result<Option<Token>, Error> {
        let chain = &mut control.state().chain;
        let Some(member) = chain.forcing() else { return Ok(None) };
        let token = member.settings.forced[0];
        let forbids = |mask: &[u32]| {
            mask.get(token as usize / 32).is_none_or(|word| word >> (token % 32) & 1 == 0)
        };
        if !member.is_required && self.masks.required.as_deref().is_some_and(forbids) {
            member.settings.forced.clear();
            return Ok(None);
        }
        if grammar.is_some_and(forbids) {
            let which = if member.is_required { "it".into() } else { format!("token {token}") };
            let cause = format!("force: the request's schema forbids {which}");
            return Err(Error::Guest { name: member.name.clone(), cause });
        }
        Ok(Some(token))
    }

    /// Joins all of the settings for the next token.
    pub fn next(&mut self, control: &ControlHandle) -> Result<SamplingMetadata, Error> {
        let grammar = match &mut self.constraint {
            Some(constraint) => constraint.mask().map_err(Error::Constraint)?,
            None => None,
        };
        if let Some(token) = self.forced(control, grammar.as_deref())? {
            return Ok(SamplingMetadata { forced: Some(token), ..SamplingMetadata::default() });
        }
        let is_empty = |mask: &[u32]| mask.iter().all(|&word| word == 0);
        let conflict = |cause: &str| {
            Err(Error::Guest { name: self.masks.names.join("` with `"), cause: cause.into() })
        };
        let mut mask = self.masks.all.clone();
        if mask.as_deref().is_some_and(is_empty) {
            return conflict("allow: their masks have no token in common");
        }
        if let Some(mut words) = grammar {
            words.resize(self.mask_words, 0);
            if is_empty(&words) {
                return Err(Error::Constraint("the grammar allows no token".into()));
            }
            let allowed = mask.as_deref().unwrap_or_default();
            words.iter_mut().zip(allowed).for_each(|(word, allowed)| *word &= allowed);
            if is_empty(&words) {
                return conflict(
                    "allow: the mask forbids every token that the request's schema allows",
                );
            }
            mask = Some(words.into());
        }
        let SamplingParams { top_k, top_p, min_p, .. } = self.params;
        let temperature = self.temperature.unwrap_or(self.params.temperature);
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
        undone.iter().for_each(|&token| self.logit_bias.count(&self.params, token, -1));
        let constraint = self.constraint.as_mut();
        constraint.map_or(Ok(()), |constraint| constraint.truncate(kept)).map_err(Error::Constraint)
    }
}
