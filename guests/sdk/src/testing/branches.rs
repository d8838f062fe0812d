//! The fake host's branches. The one in focus is this thread's [`Turn`], and the rest wait here.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::Run;
use super::imports::import;
use super::model::END;
use super::turn::{Turn, World, fault, with_turn};
use crate::branches::{Branch, Candidate, Ending, Id};
use crate::{Searcher, Tick, Token};

const MAX_BRANCHES: u32 = 16;
const HELD_PER_WIDTH: usize = 4;
const BAN: f32 = -100.0;

#[derive(Clone)]
struct Node {
    turn: Turn,
    logprob: f32,
    drawn: Option<Tick>,
    /// The drawn token, if it was forced.
    forced: Option<Token>,
    /// The tokens that it could take in this step, and then how many of them `candidates` last gave.
    allowed: Vec<Candidate>,
    offered: usize,
}

impl Node {
    fn has_ended(&self) -> bool {
        !self.turn.run.finish_reason.is_empty()
    }

    fn ends_with(&self, token: Token) -> bool {
        token == END || self.turn.run.tokens.len() + 1 == self.turn.host.max_tokens
    }

    /// Takes the token that it drew, if any, and draws the next.
    fn advance(&mut self) {
        if let Some(taken) = self.drawn.take() {
            self.turn.run.tokens.push(taken.token);
            self.logprob += taken.logprob;
        }
        self.forced = self.turn.forced.front().copied();
        self.drawn = if self.has_ended() { None } else { self.turn.draw() };
        (self.allowed, self.offered) = (Vec::new(), 0);
        let Some((drawn, logprobs)) = self.drawn.zip(self.turn.logprobs.as_ref()) else { return };
        let mut allowed = self.turn.allowed(logprobs);
        allowed.retain(|&(token, bias)| token == drawn.token || bias > BAN);
        if self.forced.is_some() {
            allowed = vec![(drawn.token, 0.0)];
        }
        let describe = |(token, bias): (Token, f32)| Candidate {
            token,
            logprob: logprobs[token as usize],
            bias,
            ends: self.ends_with(token),
        };
        self.allowed = allowed.into_iter().map(describe).collect();
    }

    fn describe(&self, id: u32) -> Branch {
        let Run { tokens, finish_reason, halted, asked, .. } = &self.turn.run;
        let ended = self.has_ended().then_some(match finish_reason.as_str() {
            _ if halted.is_some() || asked.is_some() => Ending::Halt,
            "length" => Ending::Length,
            _ => Ending::Stop,
        });
        let length = tokens.len() as u32;
        Branch { id: Id(id), length, logprob: self.logprob, drawn: self.drawn, ended }
    }
}

#[derive(Default)]
struct Tree {
    /// The turn of the one in focus is stale.
    nodes: BTreeMap<u32, Node>,
    focused: u32,
    width: usize,
    last_id: u32,
    resampled: usize,
}

thread_local! {
    static TREE: RefCell<Tree> = RefCell::default();
}

impl Tree {
    fn node(&mut self, id: u32) -> Result<&mut Node, String> {
        self.nodes.get_mut(&id).ok_or_else(|| format!("there is no branch {id}"))
    }

    fn save(&mut self, turn: &Turn) {
        self.nodes.entry(self.focused).and_modify(|node| node.turn = turn.clone());
    }

    fn focus(&mut self, turn: &mut Turn, id: u32) -> Result<(), String> {
        *turn = self.node(id)?.turn.clone();
        self.focused = id;
        Ok(())
    }
}

fn with_tree<R>(name: &str, call: impl FnOnce(&mut Tree, &mut Turn) -> Result<R, String>) -> R {
    import(name, World::Searcher, |turn| {
        TREE.with_borrow_mut(|tree| {
            tree.save(turn);
            call(tree, turn)
        })
    })
}

/// Runs a search from the turn that `start` leaves, and puts the reply's branch in focus.
pub fn search<S: Searcher>(start: impl FnOnce() -> Result<S, String>) -> Result<S, String> {
    TREE.set(Tree { width: 1, ..Tree::default() });
    let mut searcher = start()?;
    let turn = with_turn(|turn| turn.clone());
    let (forced, allowed) = Default::default();
    let root = Node { turn, logprob: 0.0, drawn: None, forced, allowed, offered: 0 };
    TREE.with_borrow_mut(|tree| tree.nodes.insert(0, root));
    let mut generated = 0;
    loop {
        let branches = with_tree("explore", |tree, turn| {
            tree.nodes.values_mut().for_each(Node::advance);
            let all: Vec<Branch> = tree.nodes.iter().map(|(&id, node)| node.describe(id)).collect();
            let first = all.iter().find(|branch| branch.ended.is_none()).unwrap_or(&all[0]);
            tree.focus(turn, first.id.0).map(|()| all)
        });
        let drawn = branches.iter().filter(|branch| branch.drawn.is_some()).count();
        generated += drawn;
        searcher.explore(&branches);
        let (first, running, width) = with_tree("explore", |tree, _| {
            let goes_on = |node: &&Node| {
                !node.has_ended() && node.drawn.is_none_or(|drawn| !node.ends_with(drawn.token))
            };
            let running = tree.nodes.values().filter(goes_on).count();
            Ok((tree.nodes.keys().next().copied(), running, tree.width))
        });
        let Some(first) = first else { fault("it pruned every branch".into()) };
        if running > width {
            fault(format!("it left {running} branches running, and its `width` is {width}"));
        }
        if drawn == 0 {
            focus(first);
            with_turn(|turn| turn.run.discarded = (generated - turn.run.tokens.len()) as u32);
            return Ok(searcher);
        }
    }
}

pub fn width(count: u32) {
    with_tree("width", |tree, turn| {
        if turn.started {
            return Err("it can only be called in `start`".into());
        }
        if !(1..=MAX_BRANCHES).contains(&count) {
            return Err(format!(
                "expected 1 to {MAX_BRANCHES} (guests.max_branches), found {count}"
            ));
        }
        tree.width = count as usize;
        Ok(())
    });
}

pub fn candidates(id: u32, count: u8) -> Vec<Candidate> {
    with_tree("candidates", |tree, _| {
        let node = tree.node(id)?;
        node.offered = node.allowed.len().min(count.into());
        Ok(node.allowed[..node.offered].to_vec())
    })
}

pub fn fork(id: u32, token: Option<Token>) -> u32 {
    with_tree("fork", |tree, _| {
        let most = HELD_PER_WIDTH * tree.width;
        if tree.nodes.len() >= most {
            return Err(format!(
                "expected at most {most} branches, {HELD_PER_WIDTH} times the width; prune some"
            ));
        }
        let mut child = tree.node(id)?.clone();
        let drawn =
            child.drawn.ok_or_else(|| format!("branch {id} has drawn no token in this step"))?;
        match token {
            Some(token) if token == drawn.token => {}
            Some(token) => {
                let mut offered = child.allowed[..child.offered].iter();
                let found = offered.find(|candidate| candidate.token == token);
                let found = found.ok_or_else(|| {
                    format!("token {token} is not among branch {id}'s `candidates`")
                })?;
                child.drawn = Some(Tick { token, logprob: found.logprob, ..drawn });
            }
            None => {
                tree.resampled += 1;
                (child.drawn, child.turn.favourite) = (None, tree.resampled);
                child.forced.into_iter().for_each(|token| child.turn.forced.push_front(token));
                (child.allowed, child.offered) = (Vec::new(), 0);
            }
        }
        tree.last_id += 1;
        tree.nodes.insert(tree.last_id, child);
        Ok(tree.last_id)
    })
}

pub fn prune(id: u32) {
    with_tree("prune", |tree, _| {
        tree.node(id)?;
        tree.nodes.remove(&id);
        Ok(())
    });
}

pub fn choose(id: u32) {
    with_tree("choose", |tree, turn| {
        tree.focus(turn, id)?;
        tree.nodes.retain(|&other, _| other == id);
        Ok(())
    });
}

pub fn focus(id: u32) {
    with_tree("focus", |tree, turn| tree.focus(turn, id));
}
