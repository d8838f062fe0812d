//! A searcher's view of a reply's branches, and the imports that fork and prune them.
//!
//! Each public method of [`SearchHandle`] is the import of the same name in `wit/ws-host.wit`. They
//! change only this description; the [`SequenceGroup`](crate::group::SequenceGroup) then makes its
//! sequences match.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use ws_core::policy::{Fault, Message, Tick};
use ws_core::{Token, lock};

use crate::sequence::Draw;
use crate::{ControlHandle, Error, Searcher};

/// Branches that may exist at once, ended and newly forked ones included, for each that may run.
const HELD_PER_WIDTH: usize = 4;
/// A logit bias at or below this bans its token, as in OpenAI's API.
const BAN: f32 = -100.0;

/// A searcher, with the handle that it was started on.
pub struct Search {
    /// The handle.
    pub handle: SearchHandle,
    /// The guest.
    pub searcher: Box<dyn Searcher>,
}

/// Why a branch has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BranchEnd {
    /// A stop token or a stop string.
    Stop,
    /// A limit on tokens.
    Length,
    /// A guest.
    Halt,
}

/// One branch, as a searcher is shown it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Branch {
    /// The first is 0, and no id is used twice.
    pub id: u32,
    /// The tokens that it has taken.
    pub length: u32,
    /// The sum of their logprobs.
    pub logprob: f32,
    /// The token that it takes next, or why it takes no more.
    pub next: Result<Tick, BranchEnd>,
}

/// A token that a branch could take in this step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The token.
    pub token: Token,
    /// The model's own.
    pub logprob: f32,
    /// What the request and its guests add to its logit.
    pub bias: f32,
    /// Whether it is a stop token, or the last that the limit allows.
    pub ends: bool,
}

/// A branch during `explore`.
#[derive(Clone)]
pub(crate) struct Node {
    /// The searcher's handle on it.
    pub control: ControlHandle,
    /// The id of the sequence that it is, or is to be copied from.
    pub source: u32,
    /// None if it has ended, or is to draw again.
    pub draw: Option<Draw>,
    pub has_ended: bool,
    /// What `candidates` last answered.
    pub offered: Vec<Candidate>,
}

impl Node {
    fn goes_on(&self) -> bool {
        !self.has_ended && self.draw.as_ref().is_none_or(|draw| !draw.ends_with(draw.output.token))
    }
}

struct Tree {
    width: usize,
    /// Empty outside `explore`.
    nodes: BTreeMap<u32, Node>,
    last_id: u32,
    focused: ControlHandle,
}

impl Tree {
    fn node(&mut self, import: &str, id: u32) -> Result<&mut Node, Fault> {
        self.nodes.get_mut(&id).ok_or_else(|| Fault(format!("{import}: there is no branch {id}")))
    }

    fn count_running(&self) -> usize {
        self.nodes.values().filter(|node| node.goes_on()).count()
    }
}

/// A handle on all the branches of one reply, shared by the engine and the searcher.
#[derive(Clone)]
pub struct SearchHandle(Arc<Mutex<Tree>>);

impl SearchHandle {
    /// Makes the guest that joined with `control` the reply's searcher.
    pub fn new(control: ControlHandle) -> Self {
        control.state().chain.members[control.member()].is_searcher = true;
        let tree = Tree { width: 1, nodes: BTreeMap::new(), last_id: 0, focused: control };
        Self(Arc::new(Mutex::new(tree)))
    }

    /// The handle that the searcher's other imports go to.
    pub fn focused(&self) -> ControlHandle {
        lock(&self.0).focused.clone()
    }

    pub(crate) fn slots(&self) -> usize {
        lock(&self.0).width
    }

    pub(crate) fn max_tokens(&self) -> usize {
        lock(&self.0).focused.options().max_branch_tokens as usize
    }

    /// Reserves room in the batch for this many running branches.
    pub fn width(&self, count: u32) -> Result<(), Fault> {
        let control = self.focused();
        if control.act("width").started {
            return Err(Fault("width: it can only be called in `start`".into()));
        }
        let limits = [
            (control.options().max_branches as usize, "guests.max_branches"),
            (control.info().options.max_sequences, "server.max_concurrency"),
        ];
        let (most, key) = limits[0].min(limits[1]);
        if !(1..=most).contains(&(count as usize)) {
            return Err(Fault(format!("width: expected 1 to {most} ({key}), found {count}")));
        }
        lock(&self.0).width = count as usize;
        Ok(())
    }

    /// Points the searcher's other imports at a branch.
    pub fn focus(&self, id: u32) -> Result<(), Fault> {
        let tree = &mut *lock(&self.0);
        tree.focused = tree.node("focus", id)?.control.clone();
        Ok(())
    }

    /// The best `count` tokens that a branch may take in this step, by logprob plus bias.
    pub fn candidates(&self, id: u32, count: u8) -> Result<Vec<Candidate>, Fault> {
        let tree = &mut *lock(&self.0);
        let node = tree.node("candidates", id)?;
        let Some(draw) = &node.draw else { return Ok(Vec::new()) };
        let (drawn, sampling) = (draw.output, &draw.sampling);
        let (mask, biases) = (sampling.mask.as_deref(), sampling.logit_bias.as_deref());
        let mut top = match sampling.forced {
            Some(_) => Vec::new(),
            None if mask.is_none() && biases.is_none() => node.control.top(count)?,
            None => node.control.top(u8::MAX)?,
        };
        let bias_of = |token: Token| {
            let biases = biases.unwrap_or_default();
            biases.binary_search_by_key(&token, |entry| entry.0).map_or(0.0, |at| biases[at].1)
        };
        top.retain(|&(token, logprob)| {
            let is_allowed = |mask: &[u32]| mask[token as usize / 32] >> (token % 32) & 1 == 1;
            mask.is_none_or(is_allowed) && bias_of(token) > BAN && logprob.is_finite()
        });
        if top.iter().all(|entry| entry.0 != drawn.token) {
            top.push((drawn.token, drawn.logprob));
        }
        let describe = |(token, logprob)| Candidate {
            token,
            logprob,
            bias: bias_of(token),
            ends: draw.ends_with(token),
        };
        let mut candidates: Vec<Candidate> = top.into_iter().map(describe).collect();
        candidates.sort_by(|a, b| (b.logprob + b.bias).total_cmp(&(a.logprob + a.bias)));
        candidates.truncate(count.into());
        node.offered.clone_from(&candidates);
        Ok(candidates)
    }

    /// Makes a branch that takes `token` in place of the one that branch `id` drew, or else draws
    /// its own in the next step. Returns its id.
    pub fn fork(&self, id: u32, token: Option<Token>) -> Result<u32, Fault> {
        let tree = &mut *lock(&self.0);
        let most = HELD_PER_WIDTH * tree.width;
        if tree.nodes.len() >= most {
            return Err(Fault(format!(
                "fork: expected at most {most} branches, {HELD_PER_WIDTH} times the width; prune some"
            )));
        }
        let parent = tree.node("fork", id)?;
        let Some(draw) = &parent.draw else {
            return Err(Fault(format!("fork: branch {id} has drawn no token in this step")));
        };
        let replace = |token: Token| {
            let offered = parent.offered.iter().find(|candidate| candidate.token == token);
            let drawn = (draw.output.token == token).then_some(draw.output.logprob);
            let logprob =
                drawn.or(offered.map(|candidate| candidate.logprob)).ok_or_else(|| {
                    Fault(format!("fork: token {token} is not among branch {id}'s `candidates`"))
                })?;
            Ok(draw.with(token, logprob))
        };
        let draw = token.map(replace).transpose()?;
        let child = Node { control: parent.control.fork(), draw, ..parent.clone() };
        drop(child.control.act("fork"));
        tree.last_id += 1;
        tree.nodes.insert(tree.last_id, child);
        Ok(tree.last_id)
    }

    /// Drops a branch.
    pub fn prune(&self, id: u32) -> Result<(), Fault> {
        let tree = &mut *lock(&self.0);
        tree.node("prune", id)?;
        tree.nodes.remove(&id);
        Ok(())
    }

    /// Drops every other branch, and focuses this one.
    pub fn choose(&self, id: u32) -> Result<(), Fault> {
        let tree = &mut *lock(&self.0);
        tree.focused = tree.node("choose", id)?.control.clone();
        tree.nodes.retain(|&other, _| other == id);
        Ok(())
    }
}

impl Search {
    /// Shows the searcher these branches, and returns those that it leaves, by id.
    pub(crate) fn explore(
        &mut self,
        branches: &[Branch],
        nodes: BTreeMap<u32, Node>,
    ) -> Result<BTreeMap<u32, Node>, Error> {
        let mut tree = lock(&self.handle.0);
        if let Some(first) = nodes.values().find(|node| !node.has_ended).or(nodes.values().next()) {
            tree.focused = first.control.clone();
        }
        // A branch that was to end may have been rewound, which is not the searcher's doing.
        let allowed = tree.width.max(nodes.values().filter(|node| !node.has_ended).count());
        tree.nodes = nodes;
        drop(tree);

        let outcome = self.searcher.explore(branches);
        let tree = &mut *lock(&self.handle.0);
        let (running, width) = (tree.count_running(), tree.width);
        let nodes = std::mem::take(&mut tree.nodes);
        let checked = outcome.and_then(|()| match () {
            () if nodes.is_empty() => Err(Fault("it pruned every branch".into())),
            () if running > allowed => Err(Fault(format!(
                "it left {running} branches running, and its `width` is {width}"
            ))),
            () => Ok(nodes),
        });
        checked.map_err(|fault| tree.focused.blame(self.searcher.name(), fault))
    }

    /// Makes the searcher's last call, on the branch that is the reply.
    pub(crate) fn finish(
        &mut self,
        branch: &ControlHandle,
        reason: &str,
        reply: &Message,
    ) -> Result<(), Error> {
        let control = self.handle.focused().on(branch);
        lock(&self.handle.0).focused = control.clone();
        let outcome = self.searcher.finish(reason, reply);
        outcome.map_err(|fault| control.blame(self.searcher.name(), fault))
    }
}
