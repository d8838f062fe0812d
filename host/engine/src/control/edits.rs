//! The import that edits activations, at any point and position.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use ws_core::policy::Fault;
use ws_core::{Op, Point};

use super::{ControlHandle, check_magnitude, fault};

/// The most edits of all a sequence's guests together, where each listed position counts as one.
const MAX_EDITS: usize = 1024;

/// The tokens whose passes an edit is part of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Positions {
    /// The prompt's last token and the reply's: the passes that choose the reply.
    Reply,
    /// Every token, recalled text included.
    All,
    /// These, counted from the prompt's first token on into the reply. -1 is the prompt's last.
    Only(Arc<[i32]>),
}

impl Positions {
    /// The listed positions, counted from the start of a prompt of this length.
    pub(crate) fn listed(&self, prompt: usize) -> impl Iterator<Item = i64> {
        let listed = if let Self::Only(listed) = self { &listed[..] } else { &[] };
        listed.iter().map(move |&at| i64::from(at) + if at < 0 { prompt as i64 } else { 0 })
    }
}

/// One change to a sequence's activations.
#[derive(Clone, Debug, PartialEq)]
pub struct Edit {
    /// Where in the model.
    pub point: Point,
    /// At which tokens.
    pub positions: Positions,
    /// One of the operations that write.
    pub op: Op,
}

impl Edit {
    fn weight(&self) -> usize {
        self.positions.listed(0).count().max(1)
    }
}

impl ControlHandle {
    /// Replaces this guest's edits.
    pub fn edit(&self, edits: Vec<Edit>) -> Result<(), Fault> {
        for Edit { point, op, .. } in &edits {
            self.check_point("set-edits", *point)?;
            op.vectors()
                .into_iter()
                .flatten()
                .try_for_each(|it| self.check_vector("set-edits", it))?;
            if let Op::Clamp(clamp) = op {
                check_magnitude("set-edits", clamp.value)?;
            }
        }
        let chain = &mut self.act("edit").chain;
        chain.members[self.member].settings.edits = edits.into();
        chain.stale.edits = true;
        let found: usize = chain.edits().map(Edit::weight).sum();
        if found > MAX_EDITS {
            return fault(format!(
                "set-edits: expected at most {MAX_EDITS} edits and positions in a request, found {found}"
            ));
        }
        Ok(())
    }
}
