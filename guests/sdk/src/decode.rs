//! Power over the text. For controllers.
//!
//! Settings hold until replaced. An argument that is out of range or not finite ends the request.

use crate::{Token, imports, request};

/// An offset for [`bias`] that rules a token out. Infinity is not allowed.
pub const NEVER: f32 = -1e9;

/// Replaces the offsets that are added to logits. Those of a repeated token add up.
pub fn bias(offsets: &[(Token, f32)]) {
    imports::bias(offsets);
}

/// Replaces the mask: token i may be sampled if bit i % 32 of word i / 32 is set. Words missing at
/// the end allow nothing, and `None` lifts the mask.
pub fn allow(mask: Option<&[u32]>) {
    imports::allow(mask);
}

/// Replaces the mask with one that allows just these tokens.
///
/// # Panics
///
/// If a token is outside the vocabulary.
pub fn allow_only(tokens: &[Token]) {
    let vocab = request::vocab_size();
    let mut mask = vec![0; vocab.div_ceil(32) as usize];
    for &token in tokens {
        assert!(token < vocab, "allow_only: expected a token below {vocab}, found {token}");
        mask[token as usize / 32] |= 1 << (token % 32);
    }
    allow(Some(&mask));
}

/// Replaces the request's temperature with one from 0 to 100.
pub fn temperature(value: f32) {
    imports::temperature(value);
}

/// Emits these next, behind any already forced, whatever the mask says. Each still gets its tick.
pub fn force(tokens: &[Token]) {
    imports::force(tokens);
}

/// Guesses the tokens that come next, in place of any earlier guess. A right guess saves time, and
/// none changes the reply or the ticks. It lapses at the first token that differs.
pub fn draft(tokens: &[Token]) {
    imports::draft(tokens);
}

/// Keeps the newest `count` tokens from the client, so that they can be rewound together with the
/// one being handled. Only in `start`.
pub fn withhold(count: u32) {
    imports::withhold(count);
}

/// Undoes up to `count` tokens that the client has not seen, the one being handled first, and
/// returns how many. `Tick::step` goes back with them and queued [`force`] is dropped; other
/// settings carry on. The host bounds the total undone.
pub fn rewind(count: u32) -> u32 {
    imports::rewind(count)
}

/// Like [`halt`], and adds a question for the user to the reply's content.
pub fn ask(question: &str) {
    imports::ask(question);
}

/// Ends the turn; the token being handled is its last. The reply's `extra` carries the reason.
/// If that leaves a required format unmet, the turn ends with `length` in place of `stop`.
pub fn halt(reason: &str) {
    imports::halt(reason);
}
