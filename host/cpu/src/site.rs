//! The tokens of a step, in the order of their activations.

use ws_core::{BatchEntry, WorkspaceInput};

use crate::ops::gather;

/// Token `index` of a row.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub row: &'a BatchEntry<'a>,
    pub index: usize,
}

impl<'a> Site<'a> {
    pub fn all(rows: &'a [BatchEntry<'a>]) -> Vec<Self> {
        rows.iter()
            .flat_map(|row| (0..row.tokens.len()).map(move |index| Self { row, index }))
            .collect()
    }

    fn is_last(&self) -> bool {
        self.index + 1 == self.row.tokens.len()
    }

    pub fn has_output(&self) -> bool {
        self.index < self.row.targets.len() || (self.is_last() && self.row.sampling.is_some())
    }

    /// The direction that steers this token at a hook.
    pub fn direction(&self, hook: usize) -> Option<&'a [f32]> {
        self.row.steering.get(hook)?.as_deref().filter(|_| self.index >= self.row.steered_from)
    }

    /// The workspace's part in this token's pass.
    pub fn workspace(&self) -> Option<&'a WorkspaceInput<'a>> {
        self.row.workspace.as_ref().filter(|_| self.is_last())
    }
}

/// The part of `[sites, width]` that belongs to sites with an output.
pub(crate) fn outputs_of(sites: &[Site<'_>], values: &[f32], width: usize) -> Vec<f32> {
    gather(values, width, (0..sites.len()).filter(|&token| sites[token].has_output()))
}
