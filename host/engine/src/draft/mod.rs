//! Guesses a reply's next tokens, and says how far each guess can be trusted.
//!
//! Every guess is scored against the token that comes, whether or not a step verified it. So a
//! source that is always wrong soon costs nothing, and one that turns right is noticed.

mod cost;
mod lookup;

use std::collections::VecDeque;

use ws_core::Token;

pub(crate) use self::cost::{StepCost, StepLoad};
pub(crate) use self::lookup::count_predicted;
use self::lookup::{LONG_MATCH, SuffixLookup};

/// Before any evidence: the chance that a match of 3, 4, 8, 16 or 32 tokens goes on.
const MATCH_PRIORS: [f32; 5] = [0.3, 0.55, 0.8, 0.9, 0.95];
const GUEST_PRIOR: f32 = 0.7;

/// How often something has held lately.
#[derive(Clone, Copy)]
pub(crate) struct Rate {
    hits: f32,
    tries: f32,
}

impl Rate {
    const PRIOR_TRIES: f32 = 4.0;
    const DECAY: f32 = 0.97;

    pub fn new(prior: f32) -> Self {
        Self { hits: prior * Self::PRIOR_TRIES, tries: Self::PRIOR_TRIES }
    }

    pub fn observe(&mut self, held: bool) {
        self.hits = self.hits * Self::DECAY + f32::from(held);
        self.tries = self.tries * Self::DECAY + 1.0;
    }

    pub fn get(self) -> f32 {
        self.hits / self.tries
    }
}

fn match_class(length: usize) -> usize {
    length.min(LONG_MATCH).ilog2() as usize - 1
}

pub(crate) struct Drafter {
    lookup: SuffixLookup,
    match_rates: [Rate; MATCH_PRIORS.len()],
    /// What is left of a guest's draft.
    offered: VecDeque<Token>,
    guest_rate: Rate,
    /// Whether a guest has ever made one.
    has_guest: bool,
}

impl Drafter {
    pub fn new(prediction: &[Token], prompt: &[Token]) -> Self {
        Self {
            lookup: SuffixLookup::new(prediction, prompt),
            match_rates: MATCH_PRIORS.map(Rate::new),
            offered: VecDeque::new(),
            guest_rate: Rate::new(GUEST_PRIOR),
            has_guest: false,
        }
    }

    /// Replaces the guest's draft.
    pub fn offer(&mut self, tokens: Vec<Token>) {
        (self.offered, self.has_guest) = (tokens.into(), true);
    }

    /// Whether a guest's drafts are right more often than not.
    pub fn trusts_guest(&self) -> bool {
        self.has_guest && self.guest_rate.get() > 0.5
    }

    /// Takes the reply's next token.
    pub fn push(&mut self, token: Token) {
        if let Some((guess, length)) = self.lookup.guesses().next() {
            self.match_rates[match_class(length)].observe(guess == token);
        }
        self.lookup.push(token);
        if let Some(guess) = self.offered.pop_front() {
            self.guest_rate.observe(guess == token);
            self.offered.truncate(if guess == token { usize::MAX } else { 0 });
        }
    }

    pub fn rewind(&mut self, count: usize) {
        self.lookup.rewind(count);
        self.offered.clear();
    }

    /// The likelier source's guesses, each with its chance if those before it are right.
    pub fn guesses(&self) -> impl Iterator<Item = (Token, f32)> {
        let rated = |(token, length)| (token, self.match_rates[match_class(length)].get());
        let mut found = self.lookup.guesses().map(rated).peekable();
        let chance = self.guest_rate.get();
        let is_guests = !self.offered.is_empty() && found.peek().is_none_or(|it| it.1 <= chance);
        let offered = self.offered.iter().map(move |&token| (token, chance));
        offered.take_while(move |_| is_guests).chain(found.take_while(move |_| !is_guests))
    }
}
