//! The step being handled, pulled on demand. For controllers and gates.
//!
//! In `start` and `finish` there is no step, so [`top`] and [`residual`] are empty.

use crate::{Token, imports};

/// Generated tokens from step `first` on, the one being handled included.
pub fn tokens(first: u32) -> Vec<Token> {
    imports::tokens(first)
}

/// Up to `count` likeliest tokens and their logprobs, best first.
pub fn top(count: u8) -> Vec<(Token, f32)> {
    imports::top(count)
}

/// A scalar by name: `withheld` (tokens that can be rewound now) or `rewound` (tokens undone so
/// far). `None` if this host lacks it.
pub fn signal(name: &str) -> Option<f32> {
    imports::signal(name)
}

/// The layers that can be read and steered.
pub fn hooked_layers() -> Vec<u32> {
    imports::hooked_layers()
}

/// Width of the residual stream.
pub fn hidden_size() -> u32 {
    imports::hidden_size()
}

/// A hooked layer's post-attention residual, before any write, in the pass that chose the token.
pub fn residual(layer: u32) -> Vec<f32> {
    imports::residual(layer)
}
