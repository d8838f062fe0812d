//! The tokens of a step, in the order of their activations.

use ws_core::{BatchEntry, WorkspaceInput};

use crate::ops::gather;

/// Token `index` of a batch entry.
#[derive(Clone, Copy)]
pub(crate) struct BatchToken<'a> {
    pub seq: &'a BatchEntry<'a>,
    pub index: usize,
}

impl<'a> BatchToken<'a> {
    pub fn all(batch: &'a [BatchEntry<'a>]) -> Vec<Self> {
        batch
            .iter()
            .flat_map(|seq| (0..seq.tokens.len()).map(move |index| Self { seq, index }))
            .collect()
    }

    fn is_last(&self) -> bool {
        self.index + 1 == self.seq.tokens.len()
    }

    pub fn has_output(&self) -> bool {
        self.index < self.seq.targets.len() || (self.is_last() && self.seq.samples)
    }

    /// The direction that steers this token at a hook.
    pub fn direction(&self, hook: usize) -> Option<&'a [f32]> {
        self.seq.steering.get(hook)?.as_deref().filter(|_| self.index >= self.seq.steered_from)
    }

    /// The workspace's part in this token's pass.
    pub fn workspace(&self) -> Option<&'a WorkspaceInput<'a>> {
        self.seq.workspace.as_ref().filter(|_| self.is_last())
    }
}

/// The part of `[tokens, width]` that belongs to tokens with an output.
pub(crate) fn outputs_of(tokens: &[BatchToken<'_>], values: &[f32], width: usize) -> Vec<f32> {
    gather(values, width, (0..tokens.len()).filter(|&index| tokens[index].has_output()))
}
