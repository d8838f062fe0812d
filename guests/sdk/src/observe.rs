//! The step being handled, pulled on demand. For controllers and gates.
//!
//! In `start` and `finish` there is no step, so [`top`], [`residual`], [`probe`] and [`slots`] are
//! empty.

use crate::{Token, imports};

/// Generated tokens from step `first` on, the one being handled included.
pub fn tokens(first: u32) -> Vec<Token> {
    imports::tokens(first)
}

/// Up to `count` likeliest tokens and their logprobs, best first.
pub fn top(count: u8) -> Vec<(Token, f32)> {
    imports::top(count)
}

/// A scalar by name; `None` if this host lacks it.
///
/// | Name | Meaning |
/// |---|---|
/// | `withheld` | Tokens that can be rewound now |
/// | `rewound` | Tokens undone so far |
/// | `memory-hits` | Episodes that the latest search recalled |
/// | `slot-drift` | How far this step moved the slots |
/// | `virtual-entries` | Entries of virtual KV that this step saw |
/// | `evicted` | Tokens that have left the real KV |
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

/// A hooked layer's probe features: a small projection of its [`residual`].
pub fn probe(layer: u32) -> Vec<f32> {
    imports::probe(layer)
}

/// The workspace's slots, as this step's probes and offers have left them.
pub fn slots() -> Vec<Vec<f32>> {
    imports::slots()
}
