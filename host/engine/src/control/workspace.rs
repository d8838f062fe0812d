//! A sequence's workspace state, and the imports that read and change it.

use std::collections::VecDeque;
use std::sync::Arc;

use ws_core::policy::{Fault, Recalled, Strength};
use ws_core::{MAX_OFFERS, Workspace, WorkspaceOutput};

use super::{ControlHandle, check_magnitude, fault};
use crate::Proposal;
use crate::workspace_step::uses_adapter;

/// Texts and cues that may wait to be handled.
const MAX_QUEUED: usize = 1024;
const MAX_PROPOSALS: usize = 64;
const MAX_PROPOSAL_BYTES: usize = 16 << 10;

/// What the workspace may do to one sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HookConfig {
    /// False freezes the slots, and leaves probes empty.
    pub probes: bool,
    /// Whether an adapter synthesises KV. Recalled text does not depend on it.
    pub kv_append: bool,
    /// Whether an adapter writes to residuals.
    pub residual_delta: bool,
    /// Entries to synthesise in a step, if the adapter has that many.
    pub nvirt: usize,
    /// For the first step, and for every step without a gate.
    pub strength: Strength,
    /// Bit `l` shows recalled text to layer `l`, if it has full attention.
    pub recall_layers: u128,
    /// The most virtual entries that a layer sees. Recalled ones come first, then the newest.
    pub max_entries: usize,
    /// The most steps that they stay visible for.
    pub ttl_steps: u32,
}

impl HookConfig {
    /// The plain model.
    pub const OFF: Self = Self {
        probes: false,
        kv_append: false,
        residual_delta: false,
        nvirt: 4,
        strength: Strength { kv: 1.0, residual: 1.0 },
        recall_layers: u128::MAX,
        max_entries: 1024,
        ttl_steps: 2048,
    };
}

impl Default for HookConfig {
    fn default() -> Self {
        Self { probes: true, kv_append: true, residual_delta: true, ..Self::OFF }
    }
}

/// The state that one step passes to the next. A rewind restores an earlier one.
#[derive(Clone, Default)]
pub(crate) struct CarriedState {
    /// Shared with the history, and with the pass that reads them.
    pub slots: Arc<[f32]>,
    pub strength: Strength,
    /// `[offers, P]`.
    pub offers: Vec<f32>,
}

#[derive(Clone, Default)]
pub(crate) struct WorkspaceState {
    pub carried: CarriedState,
    /// The carried state before each step that can still be rewound.
    pub history: VecDeque<CarriedState>,
    /// The current step's output, without the slots.
    pub output: WorkspaceOutput,
    /// Each with the lifetime that held when it was queued.
    pub texts: VecDeque<(Recalled, u32)>,
    pub cues: VecDeque<String>,
    pub memory_hits: usize,
    /// Recalled and synthesised entries that the current step saw.
    pub entries: (usize, usize),
    pub evicted: usize,
}

impl WorkspaceState {
    pub fn new(workspace: Option<&Workspace>, hooks: &HookConfig) -> Self {
        let slots = workspace.map_or_else(Arc::default, |workspace| workspace.initial[..].into());
        Self {
            carried: CarriedState { slots, strength: hooks.strength, offers: Vec::new() },
            ..Self::default()
        }
    }

    /// Whether a guest has queued text or a search.
    pub fn has_queued(&self) -> bool {
        !(self.texts.is_empty() && self.cues.is_empty())
    }

    /// Stores a step's workspace output. An output without slots leaves the slots unchanged.
    pub fn record_step(&mut self, mut output: WorkspaceOutput) {
        let slots = if output.slots.is_empty() {
            self.carried.slots.clone()
        } else {
            std::mem::take(&mut output.slots)
        };
        let next = CarriedState { slots, strength: self.carried.strength, offers: Vec::new() };
        self.history.push_back(std::mem::replace(&mut self.carried, next));
        self.output = output;
    }

    /// How far each slot moved in the current step, as a root mean square.
    pub fn drift(&self, workspace: Option<&Workspace>) -> Vec<f32> {
        let (Some(workspace), Some(before)) = (workspace, self.history.back()) else {
            return Vec::new();
        };
        let width = workspace.shape.slot_dim;
        let distance = |(new, old): (&[f32], &[f32])| {
            (new.iter().zip(old).map(|(new, old)| (new - old).powi(2)).sum::<f32>() / width as f32)
                .sqrt()
        };
        self.carried.slots.chunks(width).zip(before.slots.chunks(width)).map(distance).collect()
    }

    pub fn rewind(&mut self, steps: usize) {
        let undone = self.history.drain(self.history.len().saturating_sub(steps)..).next();
        if let Some(earliest) = undone {
            self.carried = earliest;
        }
        self.texts.clear();
        self.cues.clear();
    }

    /// Returns to the state before the step that was just recorded.
    pub fn repeat_step(&mut self) {
        if let Some(before) = self.history.pop_back() {
            self.carried = before;
        }
    }

    /// Sums an embedding modulo `probe_dim`, scales it to unit RMS, and queues it as an input to the
    /// slots if there is room.
    pub fn offer_folded(&mut self, features: &[f32], probe_dim: usize) {
        let mut folded = vec![0f32; probe_dim];
        features.iter().enumerate().for_each(|(index, value)| folded[index % probe_dim] += value);
        let size =
            (folded.iter().map(|value| value * value).sum::<f32>() / probe_dim as f32).sqrt();
        if size.is_normal() && self.carried.offers.len() < MAX_OFFERS * probe_dim {
            self.carried.offers.extend(folded.iter().map(|value| value / size));
        }
    }
}

impl ControlHandle {
    pub(crate) fn workspace(&self) -> Option<&Workspace> {
        self.info.options.workspace.as_deref()
    }

    pub(crate) fn hooks(&self) -> &HookConfig {
        &self.options.hooks
    }

    /// Whether a gate's answers have any effect: on an adapter, or in the trace.
    pub fn reads_gate(&self) -> bool {
        self.is_traced() || uses_adapter(self)
    }

    /// A hooked layer's probe features in this step; empty outside one.
    pub fn probe(&self, layer: u32) -> Result<Vec<f32>, Fault> {
        let hook = self.hook_of("probe", layer)?;
        let width = self.workspace().map_or(1, |workspace| workspace.shape.probe_dim);
        let state = self.state();
        let probes = &state.workspace.output.probes;
        let features = probes.chunks(width).nth(hook).filter(|_| state.current.is_some());
        Ok(features.unwrap_or_default().to_vec())
    }

    /// The slots after this step; empty outside one.
    pub fn slots(&self) -> Vec<Vec<f32>> {
        let state = self.state();
        let Some(workspace) = self.workspace().filter(|_| state.current.is_some()) else {
            return Vec::new();
        };
        let slots = &state.workspace.carried.slots;
        slots.chunks(workspace.shape.slot_dim).map(<[f32]>::to_vec).collect()
    }

    /// Adds a candidate to the next step's slot attention.
    pub fn offer(&self, features: Vec<f32>) -> Result<(), Fault> {
        let Some(workspace) = self.workspace() else {
            return fault("offer: no layer is hooked, so there are no slots".into());
        };
        let (expected, found) = (workspace.shape.probe_dim, features.len());
        if found != expected {
            return fault(format!("offer: expected {expected} values, found {found}"));
        }
        features.iter().try_for_each(|&value| check_magnitude("offer", value))?;
        let mut state = self.act("offer");
        state.chain.stale.workspace = true;
        let offers = &mut state.workspace.carried.offers;
        if offers.len() >= MAX_OFFERS * expected {
            return fault(format!("offer: expected at most {MAX_OFFERS} offers in a step"));
        }
        offers.extend(features);
        Ok(())
    }

    /// Scales what the adapter writes to one hooked layer.
    pub fn gain(&self, layer: u32, value: f32) -> Result<(), Fault> {
        let hook = self.hook_of("gain", layer)?;
        if !(0.0..=1.0).contains(&value) {
            return fault(format!("gain: expected 0 to 1, found {value}"));
        }
        let chain = &mut self.act("gain").chain;
        let before = chain.members[self.member].settings.gains.insert(hook, value);
        chain.stale.workspace |= before != Some(value);
        Ok(())
    }

    /// Queues text to be encoded as virtual KV before the next step. A full queue drops its oldest
    /// text.
    pub fn broadcast(&self, mut text: Recalled) -> Result<(), Fault> {
        text.tokens.iter().try_for_each(|&token| self.check_token("broadcast", token))?;
        let state = &mut *self.act("broadcast");
        if state.current.is_some() && !self.info.spec.has_virtual_kv() {
            return fault(
                "broadcast: this model has no virtual KV, so it reads text only in `start`".into(),
            );
        }
        let (workspace, unread) = (&mut state.workspace, &mut state.warnings.unread_tokens);
        *unread += text.tokens.len().saturating_sub(self.options.hooks.max_entries);
        text.tokens.truncate(self.options.hooks.max_entries);
        if workspace.texts.len() == MAX_QUEUED {
            *unread += workspace.texts.pop_front().map_or(0, |(oldest, _)| oldest.tokens.len());
        }
        // What the host recalls follows every guest's `retain`, and a guest's text only its own.
        let ttl_steps = match self.member {
            0 => state.chain.ttl_steps(),
            member => state.chain.members[member].settings.ttl_steps,
        };
        workspace.texts.push_back((text, ttl_steps.unwrap_or(self.options.hooks.ttl_steps)));
        Ok(())
    }

    /// Sets how long virtual KV appended from now on stays visible, within the configured limit.
    pub fn retain(&self, steps: u32) {
        let steps = steps.min(self.options.hooks.ttl_steps);
        let chain = &mut self.act("retain").chain;
        let before = chain.members[self.member].settings.ttl_steps.replace(steps);
        chain.stale.workspace |= before != Some(steps);
    }

    /// Queues a search of the request's memory. The sequence waits for it.
    pub fn recall(&self, cue: String) -> Result<(), Fault> {
        let cues = &mut self.act("recall").workspace.cues;
        if cues.len() == MAX_OFFERS {
            return fault(format!("recall: expected at most {MAX_OFFERS} calls in a step"));
        }
        cues.push_back(cue);
        Ok(())
    }

    /// Proposes an episode, with the slots as they are now.
    pub fn remember(
        &self,
        goal: String,
        decision: String,
        outcome: String,
        tags: Vec<String>,
    ) -> Result<(), Fault> {
        let tag_bytes: usize = tags.iter().map(|tag| tag.len() + 1).sum();
        let bytes = goal.len() + decision.len() + outcome.len() + tag_bytes;
        if bytes > MAX_PROPOSAL_BYTES {
            return fault(format!(
                "remember: expected at most {MAX_PROPOSAL_BYTES} bytes, found {bytes}"
            ));
        }
        let state = &mut *self.act("remember");
        let proposals = &mut state.chain.members[self.member].settings.proposals;
        if proposals.len() == MAX_PROPOSALS {
            return fault(format!("remember: expected at most {MAX_PROPOSALS} episodes in a turn"));
        }
        let snapshot = state.workspace.carried.slots.to_vec();
        proposals.push(Proposal { goal, decision, outcome, tags, snapshot }.into());
        Ok(())
    }
}
