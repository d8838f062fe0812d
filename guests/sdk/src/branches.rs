//! Power over the branches of a reply. For a [`Searcher`](crate::Searcher).
//!
//! Branches share their KV and run in the same step. The client gets a token once every branch has
//! it, so pruning early lets the reply stream.

use crate::{Tick, Token, imports};

/// Names a branch. The first is 0, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

/// Why a branch takes no more tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// A stop token or a stop string.
    Stop,
    /// A limit on tokens.
    Length,
    /// A guest.
    Halt,
}

/// One way that the reply could go. It has either `drawn` a token or `ended`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Branch {
    /// What forks and prunes it.
    pub id: Id,
    /// The tokens that it has taken.
    pub length: u32,
    /// The sum of their logprobs.
    pub logprob: f32,
    /// The token that it takes next, unless it is pruned.
    pub drawn: Option<Tick>,
    /// Why it has ended.
    pub ended: Option<Ending>,
}

impl Branch {
    /// The mean logprob of its tokens, with the drawn one.
    pub fn mean_logprob(&self) -> f32 {
        let (count, drawn) = self.drawn.map_or((0, 0.0), |drawn| (1, drawn.logprob));
        (self.logprob + drawn) / (self.length + count).max(1) as f32
    }
}

/// A token that a branch could take in place of the one that it drew.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The token.
    pub token: Token,
    /// The model's own, in nats.
    pub logprob: f32,
    /// What the request and its guests add to its logit.
    pub bias: f32,
    /// True for a stop token, and in the last step that the request allows.
    pub ends: bool,
}

/// Sets the most branches that go on after a call of `explore`, which is 1 otherwise. Four times as
/// many may exist at once. Only in `start`.
pub fn width(count: u32) {
    imports::width(count);
}

impl Id {
    /// The best tokens by logprob plus bias that the schema and the masks allow in this step. They
    /// come from the model's 255 likeliest and the drawn token. An ended branch has none.
    pub fn candidates(self, count: u8) -> Vec<Candidate> {
        imports::candidates(self.0, count)
    }

    /// Makes a copy that takes `token`: the drawn one, or one of the last [`Self::candidates`].
    pub fn fork(self, token: Token) -> Self {
        Self(imports::fork(self.0, Some(token)))
    }

    /// Makes a copy that draws a token of its own, one step later.
    pub fn resample(self) -> Self {
        Self(imports::fork(self.0, None))
    }

    /// Drops the branch.
    pub fn prune(self) {
        imports::prune(self.0);
    }

    /// Drops every other branch, and focuses this one.
    pub fn choose(self) {
        imports::choose(self.0);
    }

    /// Points every other module at this branch, so as to read it, steer it or halt it. Each
    /// `explore` begins at the first branch that has not ended.
    pub fn focus(self) {
        imports::focus(self.0);
    }
}
