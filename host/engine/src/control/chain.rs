//! What each guest of a sequence has set, and how those settings are merged.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::sync::Arc;

use ws_core::{Steering, Token};

use crate::{Edit, Finish, Proposal};

/// A required guest's logit offset at or below this forbids the token, as a mask does. It is the
/// SDK's `decode::NEVER`.
const NEVER: f32 = -1e9;

/// What one guest has set. Another guest's rewind restores an earlier copy.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub bias: Arc<[(Token, f32)]>,
    pub mask: Option<Arc<[u32]>>,
    /// With the [`Chain::clock`] at which it was set.
    pub temperature: Option<(u64, f32)>,
    pub forced: VecDeque<Token>,
    /// By the index of the hook.
    pub steering: BTreeMap<usize, Arc<[f32]>>,
    pub edits: Arc<[Edit]>,
    pub gains: BTreeMap<usize, f32>,
    pub ttl_steps: Option<u32>,
    pub proposals: Vec<Arc<Proposal>>,
}

#[derive(Clone, Default)]
pub(crate) struct Member {
    pub name: String,
    pub is_required: bool,
    pub settings: Settings,
    pub withheld: usize,
    /// Tokens that it has undone in this turn.
    pub rewound: u32,
    /// How it has just ended the turn.
    pub finish: Option<Finish>,
    /// Whether it reviews each call before the client gets any of it.
    pub reviews_calls: bool,
    /// The index of the call that it has refused.
    pub refused_call: Option<usize>,
    /// Whether it drives a search. It then outlives any rewind, and so do its settings.
    pub is_searcher: bool,
}

/// The merged settings that are out of date.
#[derive(Clone, Default)]
pub(crate) struct Stale {
    pub bias: bool,
    pub masks: bool,
    pub steering: bool,
    pub edits: bool,
    pub forced: bool,
    /// Anything else that a pass takes from the workspace.
    pub workspace: bool,
}

/// The guests' masks, each with a bit for every token.
#[derive(Clone, Default)]
pub(crate) struct Masks {
    /// What every guest allows. It may be nothing.
    pub all: Option<Arc<[u32]>>,
    /// What the required guests allow.
    pub required: Option<Arc<[u32]>>,
    /// The guests that have a mask.
    pub names: Vec<String>,
}

/// What the guests have asked for since the last commands were applied. None leaves a setting as it
/// is.
pub(crate) struct Commands {
    /// Tokens to undo.
    pub rewind: usize,
    pub bias: Option<Vec<(Token, f32)>>,
    pub masks: Option<Masks>,
    /// None is the request's own.
    pub temperature: Option<f32>,
    pub withhold: usize,
    pub steering: Option<Steering>,
    pub edits: Option<Vec<Edit>>,
    pub draft: Option<Vec<Token>>,
    /// Whether more tokens were forced.
    pub has_forced: bool,
    /// Whether the next pass gets another strength, gain, lifetime, offer or text.
    pub changes_workspace: bool,
    /// How the turn ends, and the member that ends it.
    pub finish: Option<(usize, Finish)>,
}

#[derive(Clone)]
pub(crate) struct Chain {
    /// The host's own handle, then each guest in the order in which it joined.
    pub members: Vec<Member>,
    pub stale: Stale,
    /// Counts the temperatures that were set.
    pub clock: u64,
    /// Tokens undone in the current step.
    pub rewind: usize,
    /// The newest draft since the last commands.
    pub draft: Option<Vec<Token>>,
    /// With several controllers: all settings from before each token that can be rewound.
    checkpoints: VecDeque<Vec<Settings>>,
}

impl Default for Chain {
    fn default() -> Self {
        let (stale, draft, checkpoints) = Default::default();
        Self { members: vec![Member::default()], stale, clock: 0, rewind: 0, draft, checkpoints }
    }
}

impl Chain {
    pub fn has_required(&self) -> bool {
        self.members.iter().any(|member| member.is_required)
    }

    /// If a guest reviews calls: the index of the first that the client may not have.
    pub fn call_limit(&self) -> Option<usize> {
        let reviewers = self.members.iter().filter(|member| member.reviews_calls);
        reviewers.map(|member| member.refused_call.unwrap_or(usize::MAX)).min()
    }

    /// The one member that has forced tokens queued.
    pub fn forcing(&mut self) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| !member.settings.forced.is_empty())
    }

    /// Keeps the settings under which the newest token was sampled.
    pub fn checkpoint(&mut self) {
        let all = self.members.iter().map(|member| member.settings.clone());
        self.checkpoints.push_back(all.collect());
    }

    /// Notes that the oldest `count` tokens that could be rewound no longer can.
    pub fn commit(&mut self, count: usize) {
        self.checkpoints.drain(..count.min(self.checkpoints.len()));
    }

    /// Undoes `count` tokens for `rewinder`, whose own settings carry on.
    pub fn rewind(&mut self, rewinder: usize, count: usize) {
        self.rewind += count;
        self.members[rewinder].settings.forced.clear();
        let first = self.checkpoints.len().saturating_sub(count);
        let Some(earlier) = self.checkpoints.drain(first..).next() else { return };
        for (index, (member, settings)) in self.members.iter_mut().zip(earlier).enumerate() {
            if index != rewinder && !member.is_searcher {
                (member.settings, member.finish, member.refused_call) = (settings, None, None);
            }
        }
        self.stale = Stale { bias: true, masks: true, steering: true, edits: true, ..self.stale };
    }

    pub fn take_commands(&mut self, vocab_size: usize, hooks: usize) -> Commands {
        let stale = take(&mut self.stale);
        let biases = self.members.iter().flat_map(|member| member.settings.bias.iter().copied());
        let temperatures = self.members.iter().filter_map(|member| {
            member.settings.temperature.map(|(time, value)| ((member.is_required, time), value))
        });
        Commands {
            bias: stale.bias.then(|| biases.collect()),
            masks: stale.masks.then(|| self.masks(vocab_size)),
            temperature: temperatures.max_by_key(|&(rank, _)| rank).map(|(_, value)| value),
            withhold: self.members.iter().map(|member| member.withheld).max().unwrap_or(0),
            steering: stale.steering.then(|| (0..hooks).map(|hook| self.direction(hook)).collect()),
            edits: stale.edits.then(|| self.edits().cloned().collect()),
            draft: self.draft.take(),
            has_forced: stale.forced,
            changes_workspace: stale.workspace,
            finish: self.take_finish(),
            rewind: take(&mut self.rewind),
        }
    }

    /// The first required guest's ending, or else the first guest's.
    pub fn take_finish(&mut self) -> Option<(usize, Finish)> {
        let members = self.members.iter_mut().enumerate();
        let endings = members.filter_map(|(index, member)| {
            member.finish.take().map(|finish| (!member.is_required, index, finish))
        });
        endings.min_by_key(|ending| (ending.0, ending.1)).map(|(_, index, finish)| (index, finish))
    }

    /// Every guest's edits, in the order in which they apply.
    pub fn edits(&self) -> impl Iterator<Item = &Edit> {
        let of = |is_required| self.members.iter().filter(move |it| it.is_required == is_required);
        of(false).chain(of(true)).flat_map(|member| member.settings.edits.iter())
    }

    /// The product of the guests' gains at a hook.
    pub fn gain(&self, hook: usize) -> f32 {
        self.members.iter().filter_map(|member| member.settings.gains.get(&hook)).product()
    }

    /// The shortest lifetime that a guest has set for virtual KV.
    pub fn ttl_steps(&self) -> Option<u32> {
        self.members.iter().filter_map(|member| member.settings.ttl_steps).min()
    }

    /// A lone direction keeps its `Arc`, so that a backend uploads it once.
    fn direction(&self, hook: usize) -> Option<Arc<[f32]>> {
        let all = self.members.iter().filter_map(|member| member.settings.steering.get(&hook));
        all.cloned().reduce(|sum, next| sum.iter().zip(&*next).map(|(a, b)| a + b).collect())
    }

    fn masks(&self, vocab_size: usize) -> Masks {
        let narrow = |merged: &mut Option<Arc<[u32]>>, mask: &Arc<[u32]>| {
            let both = |other: Arc<[u32]>| other.iter().zip(&**mask).map(|(a, b)| a & b).collect();
            *merged = Some(merged.take().map_or_else(|| mask.clone(), both));
        };
        let mut masks = Masks::default();
        for member in &self.members {
            let Some(mask) = member.mask(vocab_size) else { continue };
            narrow(&mut masks.all, &mask);
            if member.is_required {
                narrow(&mut masks.required, &mask);
            }
            masks.names.push(member.name.clone());
        }
        masks
    }
}

impl Member {
    fn mask(&self, vocab_size: usize) -> Option<Arc<[u32]>> {
        let Settings { bias, mask, .. } = &self.settings;
        let mut banned =
            bias.iter().filter(|entry| self.is_required && entry.1 <= NEVER).peekable();
        if banned.peek().is_none() {
            return mask.clone();
        }
        let mut words = vec![u32::MAX; vocab_size.div_ceil(32)];
        words[(vocab_size - 1) / 32] >>= vocab_size.next_multiple_of(32) - vocab_size;
        if let Some(mask) = mask {
            words.copy_from_slice(mask);
        }
        banned.for_each(|&(token, _)| words[token as usize / 32] &= !(1 << (token % 32)));
        Some(words.into())
    }
}
