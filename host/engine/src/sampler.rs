//! Decides how a sequence's next token is to be sampled. The backend does the sampling.

use std::collections::VecDeque;

use ws_core::policy::Constraint;
use ws_core::{SamplingMetadata, SplitMix64, Token};

use crate::control::{Commands, Masks};
use crate::logit_bias::LogitBias;
use crate::{ControlHandle, Error, Request, SamplingParams};

/// A grammar that allows more tokens than this is not asked whether it forces any.
const NARROW_MASK: u32 = 32;

fn allows(mask: &[u32], token: Token) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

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
    /// The tokens that spell the text which the grammar has left no choice about.
    spelled: VecDeque<Token>,
    /// The next token's rules, once they have been asked for.
    next: Option<SamplingMetadata>,
}

impl Sampler {
    /// Takes the request's settings and grammar.
    pub fn new(request: &mut Request) -> Self {
        let control = &request.control;
        Self {
            logit_bias: LogitBias::new(request),
            params: std::mem::take(&mut request.sampling),
            constraint: request.constraint.take(),
            masks: Masks::default(),
            mask_words: control.info().spec.mask_words(),
            temperature: None,
            random: SplitMix64(control.seed()),
            spelled: VecDeque::new(),
            next: None,
        }
    }

    pub fn fork(&self) -> Self {
        Self {
            params: self.params.clone(),
            constraint: self.constraint.as_ref().map(|constraint| constraint.fork()),
            logit_bias: self.logit_bias.clone(),
            masks: self.masks.clone(),
            random: self.random.clone(),
            spelled: self.spelled.clone(),
            next: None,
            ..*self
        }
    }

    /// Gives the branch with this id a random stream of its own.
    pub fn reseed(&mut self, seed: u64, branch: u32) {
        (self.random, self.next) = (SplitMix64::new(seed, branch.into()), None);
    }

    /// Takes the commands that concern sampling. True if they change anything.
    pub fn apply(&mut self, commands: &mut Commands) -> bool {
        let mut is_changed = commands.has_forced || self.temperature != commands.temperature;
        if let Some(bias) = commands.bias.take() {
            is_changed |= self.logit_bias.set_controller_bias(bias);
        }
        if let Some(masks) = commands.masks.take() {
            is_changed |= masks.all != self.masks.all;
            self.masks = masks;
        }
        self.temperature = commands.temperature;
        is_changed
    }

    /// Up to `most` of the tokens that a guest, or else the grammar, is known to force next.
    pub fn forced_tokens(&self, control: &ControlHandle, most: usize) -> Vec<Token> {
        let chain = &mut control.state().chain;
        let queue = chain.forcing().map_or(&self.spelled, |member| &member.settings.forced);
        queue.iter().copied().take(most).collect()
    }

    /// The token that a guest forces after `ahead` others. A queue that runs into a required guest's
    /// mask is dropped.
    fn forced_by_guest(
        &mut self,
        control: &ControlHandle,
        ahead: usize,
    ) -> Result<Option<Token>, Error> {
        let chain = &mut control.state().chain;
        let Some(member) = chain.forcing() else { return Ok(None) };
        let Some(&token) = member.settings.forced.get(ahead) else { return Ok(None) };
        let forbids = |mask: &[u32]| !allows(mask, token);
        if !member.is_required && self.masks.required.as_deref().is_some_and(forbids) {
            if ahead == 0 {
                member.settings.forced.clear();
            }
            return Ok(None);
        }
        if self.grammar_mask()?.as_deref().is_some_and(forbids) {
            let which = if member.is_required { "it".into() } else { format!("token {token}") };
            let cause = format!("force: the request's schema forbids {which}");
            return Err(Error::Guest { name: member.name.clone(), cause });
        }
        Ok(Some(token))
    }

    fn grammar_mask(&mut self) -> Result<Option<Vec<u32>>, Error> {
        let constraint = self.constraint.as_mut();
        constraint.map_or(Ok(None), |constraint| constraint.mask()).map_err(Error::Constraint)
    }

    /// The next token of that spelling. If a mask or a bias is against it, the model may find another.
    fn forced_by_grammar(&mut self) -> Option<Token> {
        let token = *self.spelled.front()?;
        let is_allowed = self.masks.all.as_deref().is_none_or(|mask| allows(mask, token));
        if !is_allowed || self.logit_bias.discourages(&self.params, token) {
            self.spelled.clear();
        }
        self.spelled.front().copied()
    }

    /// The rules for the next token. They stand until [`Self::accept`].
    pub fn next(&mut self, control: &ControlHandle) -> Result<&SamplingMetadata, Error> {
        let rules = self.next.take().map_or_else(|| self.rules(control, 0), Ok)?;
        Ok(self.next.insert(rules))
    }

    /// The rules for the token after each of these, if they come and the guests change nothing. The
    /// list stops at the first that cannot come.
    pub fn foresee(&self, control: &ControlHandle, guesses: &[Token]) -> Vec<SamplingMetadata> {
        let (mut future, mut foreseen) = (self.fork(), Vec::new());
        for (index, &guess) in guesses.iter().enumerate() {
            let is_possible = foreseen.last().or(self.next.as_ref()).is_some_and(|rules| {
                rules.forced.is_none_or(|forced| forced == guess)
                    && rules.mask.as_deref().is_none_or(|mask| allows(mask, guess))
            });
            // A failure is reported if the reply does get here.
            let is_taken = is_possible && future.accept(guess, false).is_ok();
            match is_taken.then(|| future.rules(control, index + 1)) {
                Some(Ok(rules)) => foreseen.push(rules),
                _ => break,
            }
        }
        foreseen
    }

    /// Joins all of the settings, `ahead` tokens past what the guests have seen.
    fn rules(&mut self, control: &ControlHandle, ahead: usize) -> Result<SamplingMetadata, Error> {
        let forced = self.forced_by_guest(control, ahead)?.or_else(|| self.forced_by_grammar());
        if let Some(token) = forced {
            return Ok(SamplingMetadata::forced(token));
        }
        let grammar = self.grammar_mask()?;
        if let Some((constraint, words)) = self.constraint.as_ref().zip(grammar.as_ref())
            && words.iter().map(|word| word.count_ones()).sum::<u32>() <= NARROW_MASK
        {
            self.spelled = constraint.forced().into();
            if let Some(token) = self.forced_by_grammar() {
                return Ok(SamplingMetadata::forced(token));
            }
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
        let SamplingParams { top_k, top_p, min_p, repetition_penalty, .. } = self.params;
        let temperature = self.temperature.unwrap_or(self.params.temperature);
        Ok(SamplingMetadata {
            forced: None,
            // Dividing by a smaller temperature would overflow, so it counts as greedy.
            temperature: if temperature < 1e-5 { 0.0 } else { temperature },
            top_k,
            top_p,
            min_p,
            noise: self.random.bits(),
            repetition_penalty,
            seen: self.logit_bias.seen(),
            logit_bias: self.logit_bias.sum(&self.params),
            mask,
        })
    }

    /// Shows a sampled token to the penalties and the grammar.
    pub fn accept(&mut self, token: Token, is_stop_token: bool) -> Result<(), Error> {
        self.next = None;
        if self.spelled.pop_front() != Some(token) {
            self.spelled.clear();
        }
        self.logit_bias.count(&self.params, token, 1);
        let constraint = self.constraint.as_mut().filter(|_| !is_stop_token);
        constraint.map_or(Ok(()), |constraint| constraint.push(token)).map_err(Error::Constraint)
    }

    /// Takes back `undone`, which leaves `kept` generated tokens.
    pub fn rewind(&mut self, undone: &[Token], kept: usize) -> Result<(), Error> {
        self.spelled.clear();
        undone.iter().for_each(|&token| self.logit_bias.count(&self.params, token, -1));
        let constraint = self.constraint.as_mut();
        constraint.map_or(Ok(()), |constraint| constraint.truncate(kept)).map_err(Error::Constraint)
    }
}
