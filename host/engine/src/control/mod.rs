//! A guest's view of its sequence, and the commands that it gives.
//!
//! Each public method here is the import of the same name in `wit/ws-host.wit`. It checks its
//! arguments, and either reads or changes the guest's own settings. The sequence applies the merged
//! [`Commands`] once the guests return.

mod chain;
mod decode;
mod edits;
mod guard;
mod readouts;
mod reply;
mod workspace;

use std::collections::BTreeMap;
use std::mem::swap;
use std::sync::{Arc, Mutex, MutexGuard};

use ws_core::policy::Fault;
use ws_core::reply::{FinishedCall, Place};
use ws_core::{BackendError, BackendInfo, Point, Steering, Token, lock};

use self::chain::{Chain, Member};
pub(crate) use self::chain::{Commands, Masks};
pub use self::edits::{Edit, Positions};
use self::guard::Guard;
pub use self::readouts::Pooling;
pub(crate) use self::readouts::Readout;
pub use self::workspace::HookConfig;
use self::workspace::WorkspaceState;
use crate::device::{Device, OutputReader};
use crate::stats::SharedStats;
use crate::tokens::SequenceTokens;
use crate::trace::{Action, MAX_NOTE_BYTES};
use crate::warning::WarningState;
use crate::{Error, Note, Trace};

/// The largest magnitude of a logit offset or of a direction's component. Sums and squares of
/// such values stay finite in F32.
const MAX_MAGNITUDE: f32 = 1e15;

/// The seed and the limits that a [`ControlHandle`] starts with.
#[derive(Clone, Copy, Debug)]
pub struct ControlOptions {
    /// Seeds sampling, and is shown to guests.
    pub seed: u64,
    /// Whether to keep a [`Trace`].
    pub trace: bool,
    /// The most tokens that a controller may withhold.
    pub max_withheld: u32,
    /// The most tokens that it may undo in all. Past that, `rewind` undoes none.
    pub max_rewound: u32,
    /// The most forced tokens that may be queued.
    pub max_forced: u32,
    /// The most branches that a search may run at once.
    pub max_branches: u32,
    /// The most tokens that it may draw, over all branches. Past that, each ends as if cut short.
    pub max_branch_tokens: u32,
    /// What the workspace may do.
    pub hooks: HookConfig,
}

impl Default for ControlOptions {
    fn default() -> Self {
        Self {
            seed: 0,
            trace: false,
            max_withheld: 256,
            max_rewound: 4096,
            max_forced: 4096,
            max_branches: 16,
            max_branch_tokens: 1 << 17,
            hooks: HookConfig::default(),
        }
    }
}

/// A handle on one sequence, shared by the engine and that sequence's guests. Each guest of a chain
/// has its own, from [`Self::join`].
#[derive(Clone)]
pub struct ControlHandle {
    info: Arc<BackendInfo>,
    device: Device,
    options: ControlOptions,
    state: Arc<Mutex<ControlState>>,
    stats: Arc<SharedStats>,
    /// Indexes the chain's members.
    member: usize,
    /// Set for a required guest.
    guard: Option<Arc<Guard>>,
}

/// What the token that guests are shown is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StepKind {
    /// Drawn, and shown to a searcher before it joins the reply.
    Draw,
    /// The reply's newest.
    Reply,
    /// Part of a guest's question, which the model never reads.
    Question,
}

/// What guests can read while they handle a token.
#[derive(Clone)]
pub(crate) struct StepView {
    pub kind: StepKind,
    pub step: u32,
    /// None for a question that was asked before the first step.
    pub output: Option<OutputReader>,
    /// Tokens that can still be rewound, this one included.
    pub unsent: usize,
    pub place: Place,
    pub finished_calls: Vec<FinishedCall>,
}

#[derive(Clone, Default)]
pub(crate) struct ControlState {
    pub started: bool,
    /// The sequence's tokens while it lends them, and otherwise empty.
    tokens: SequenceTokens,
    current: Option<StepView>,
    pub chain: Chain,
    /// The tokens of the last question of each member that has asked one.
    pub questions: BTreeMap<usize, Vec<Token>>,
    /// The tokens that required guests undid, each with its step, as long as the reply before that
    /// step stands.
    taken_back: Vec<(usize, Token)>,
    pub workspace: WorkspaceState,
    /// Those of all the members.
    pub readouts: Vec<Readout>,
    pub trace: Trace,
    /// What a searcher did before the coming step was traced.
    pub early_actions: Vec<Action>,
    pub warnings: WarningState,
    note_bytes: usize,
}

impl ControlState {
    /// The `count` likeliest tokens of a step, leaving out those that a required guest took back.
    pub fn visible_top(
        &self,
        step: usize,
        count: usize,
        top: impl FnOnce(usize) -> Result<Vec<(Token, f32)>, BackendError>,
    ) -> Result<Vec<(Token, f32)>, BackendError> {
        let hidden = self.taken_back.iter().filter(|entry| entry.0 == step).count();
        let mut top = top((count + hidden).min(u8::MAX.into()))?;
        top.retain(|&(token, _)| hidden == 0 || !self.taken_back.contains(&(step, token)));
        top.truncate(count);
        Ok(top)
    }
}

fn fault<T>(message: String) -> Result<T, Fault> {
    Err(Fault(message))
}

fn check_magnitude(import: &str, value: f32) -> Result<(), Fault> {
    if value.abs() <= MAX_MAGNITUDE {
        return Ok(());
    }
    fault(format!("{import}: expected finite values within ±{MAX_MAGNITUDE:e}, found {value}"))
}

impl ControlHandle {
    pub(crate) fn new(device: Device, options: ControlOptions, stats: Arc<SharedStats>) -> Self {
        let info = device.info().clone();
        let workspace = WorkspaceState::new(info.options.workspace.as_deref(), &options.hooks);
        let state = Arc::new(Mutex::new(ControlState { workspace, ..ControlState::default() }));
        Self { info, device, options, state, stats, member: 0, guard: None }
    }

    /// A handle for one more guest, with settings of its own. The trace numbers guests from 0 in the
    /// order in which they join. Nothing of a required guest's is traced, and no other guest can
    /// overrule it.
    pub fn join(&self, name: &str, is_required: bool) -> Self {
        let members = &mut self.state().chain.members;
        members.push(Member { name: name.into(), is_required, ..Member::default() });
        let guard = is_required.then(|| {
            let span = tracing::Span::current();
            Arc::new(Guard { name: name.into(), stats: self.stats.clone(), span })
        });
        Self { member: members.len() - 1, guard, ..self.clone() }
    }

    /// This guest's handle on the sequence that `branch` is a handle on.
    pub fn on(&self, branch: &Self) -> Self {
        Self { state: branch.state.clone(), ..self.clone() }
    }

    /// This guest's handle on a copy of its sequence's state.
    pub(crate) fn fork(&self) -> Self {
        Self { state: Arc::new(Mutex::new(self.state().clone())), ..self.clone() }
    }

    pub(crate) fn options(&self) -> &ControlOptions {
        &self.options
    }

    pub(crate) fn member(&self) -> usize {
        self.member
    }

    pub(crate) fn is_required(&self) -> bool {
        self.guard.is_some()
    }

    /// The error for a fault of this handle's guest.
    pub(crate) fn blame(&self, name: &str, Fault(cause): Fault) -> Error {
        match &self.guard {
            Some(guard) => guard.failure(&cause),
            None => Error::Guest { name: name.into(), cause },
        }
    }

    fn intervene(&self, action: &'static str, reason: &str) {
        self.guard.iter().for_each(|guard| guard.intervene(action, reason));
    }

    /// Traces a call that changes something, and locks the state for it.
    pub(crate) fn act(&self, action: &'static str) -> MutexGuard<'_, ControlState> {
        let mut state = self.state();
        let is_shown = self.options.trace && !self.is_required();
        if let Some(guest) = self.member.checked_sub(1).filter(|_| is_shown) {
            let ControlState { started, current, trace, early_actions, .. } = &mut *state;
            let actions = match current.as_ref().map(|current| current.kind) {
                _ if !*started => Some(&mut trace.start),
                Some(StepKind::Draw) => Some(early_actions),
                Some(_) => trace.steps.last_mut().map(|step| &mut step.actions),
                None => None,
            };
            let action = Action { guest, action };
            if let Some(actions) = actions.filter(|actions| !actions.contains(&action)) {
                actions.push(action);
            }
        }
        state
    }

    /// Lets the guests that `call` runs read the sequence's tokens, and the step if there is one.
    pub(crate) fn lend<T>(
        &self,
        tokens: &mut SequenceTokens,
        mut step: Option<StepView>,
        call: impl FnOnce() -> T,
    ) -> T {
        self.exchange(tokens, &mut step);
        let outcome = call();
        self.exchange(tokens, &mut step);
        outcome
    }

    /// Either half of [`Self::lend`].
    pub(crate) fn exchange(&self, tokens: &mut SequenceTokens, step: &mut Option<StepView>) {
        let state = &mut *self.state();
        swap(&mut state.tokens, tokens);
        swap(&mut state.current, step);
    }

    pub(crate) fn take_commands(&self) -> Commands {
        let hooks = self.info.options.hooked_layers.len();
        self.state().chain.take_commands(self.info.spec.vocab_size, hooks)
    }

    pub(crate) fn info(&self) -> &BackendInfo {
        &self.info
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, ControlState> {
        lock(&self.state)
    }

    pub(crate) fn is_traced(&self) -> bool {
        self.options.trace
    }

    fn check_token(&self, import: &str, token: Token) -> Result<(), Fault> {
        let vocab = self.vocab_size();
        if token < vocab {
            return Ok(());
        }
        fault(format!("{import}: expected a token below {vocab}, found {token}"))
    }

    fn hook_of(&self, import: &str, layer: u32) -> Result<usize, Fault> {
        let hooked = &self.info.options.hooked_layers;
        hooked.iter().position(|&hook| hook == layer as usize).ok_or_else(|| {
            Fault(format!("{import}: expected one of the hooked layers {hooked:?}, found {layer}"))
        })
    }

    fn check_point(&self, import: &str, point: Point) -> Result<(), Fault> {
        let (layers, layer) = (self.layers() as usize, point.layer);
        if layer < layers {
            return Ok(());
        }
        fault(format!("{import}: expected a layer below {layers}, found {layer}"))
    }

    fn check_vector(&self, import: &str, values: &[f32]) -> Result<(), Fault> {
        let (expected, found) = (self.hidden_size() as usize, values.len());
        if found != expected {
            return fault(format!("{import}: expected {expected} values, found {found}"));
        }
        values.iter().try_for_each(|&value| check_magnitude(import, value))
    }

    /// How many layers the model has.
    pub fn layers(&self) -> u32 {
        self.info.spec.layers.len() as u32
    }

    /// Rows of the model's head.
    pub fn vocab_size(&self) -> u32 {
        self.info.spec.vocab_size as u32
    }

    /// The request's seed.
    pub fn seed(&self) -> u64 {
        self.options.seed
    }

    /// Adds a JSON value to the trace, if there is one.
    pub fn note(&self, key: String, json: &str) -> Result<(), Fault> {
        let value = serde_json::from_str(json)
            .map_err(|error| Fault(format!("note: the value is not JSON: {error}")))?;
        if self.is_required() {
            return Ok(());
        }
        let mut state = self.state();
        state.note_bytes += key.len() + json.len() + size_of::<Note>();
        if self.options.trace && state.note_bytes <= MAX_NOTE_BYTES {
            let step = state.current.as_ref().map(|current| current.step);
            state.trace.notes.push(Note { step, guest: self.member.checked_sub(1), key, value });
        } else if self.options.trace {
            state.warnings.notes += 1;
        }
        Ok(())
    }

    /// Generated tokens from step `first` on, the one being handled included.
    pub fn tokens(&self, first: u32) -> Vec<Token> {
        let state = self.state();
        let standing = state.tokens.num_generated() - state.chain.rewind;
        state.tokens.generated().take(standing).skip(first as usize).collect()
    }

    /// The likeliest tokens of this step; empty outside one.
    pub fn top(&self, count: u8) -> Result<Vec<(Token, f32)>, Fault> {
        let state = self.state();
        let Some(StepView { step, output: Some(output), .. }) = &state.current else {
            return Ok(Vec::new());
        };
        let top = match self.is_required() {
            true => output.top(count.into()),
            false => state.visible_top(*step as usize, count.into(), |count| output.top(count)),
        };
        top.map_err(|error| Fault(format!("top: {error}")))
    }

    /// A scalar by name: `withheld` (tokens that can be rewound now), `rewound` (tokens undone),
    /// `memory-hits` (picks of the last search), `slot-drift` (how far the slots moved in this
    /// step), `virtual-entries` (those that it saw), `evicted` (real tokens given up so far),
    /// `dropped` (tokens of text that did not fit in virtual KV) or `clipped` (layers whose
    /// direction has been).
    pub fn signal(&self, name: &str) -> Option<f32> {
        let state = self.state();
        let workspace = &state.workspace;
        match name {
            "memory-hits" => Some(workspace.memory_hits as f32),
            "slot-drift" => {
                let drift = workspace.drift(self.workspace());
                Some(drift.iter().sum::<f32>() / drift.len().max(1) as f32)
            }
            "virtual-entries" => Some((workspace.entries.0 + workspace.entries.1) as f32),
            "evicted" => Some(workspace.evicted as f32),
            "dropped" => Some(state.warnings.unread_tokens as f32),
            "clipped" => Some(state.warnings.clipped.len() as f32),
            "withheld" => Some(self.rewindable(&state) as f32),
            "rewound" => Some(state.chain.members[self.member].rewound as f32),
            _ => None,
        }
    }

    /// The layers that can be read and steered.
    pub fn hooked_layers(&self) -> Vec<u32> {
        self.info.options.hooked_layers.iter().map(|&layer| layer as u32).collect()
    }

    /// Width of the residual stream.
    pub fn hidden_size(&self) -> u32 {
        self.info.spec.hidden_size as u32
    }

    /// A hooked layer's post-attention residual in this step; empty outside one.
    pub fn residual(&self, layer: u32) -> Result<Vec<f32>, Fault> {
        let hook = self.hook_of("residual", layer)?;
        let Some(StepView { output: Some(output), .. }) = &self.state().current else {
            return Ok(Vec::new());
        };
        output.residual(hook).map_err(|error| Fault(format!("residual: {error}")))
    }

    /// Replaces the direction that is added to a hooked layer's residual.
    pub fn steer(&self, layer: u32, direction: Option<Vec<f32>>) -> Result<(), Fault> {
        let hook = self.hook_of("steer", layer)?;
        direction.iter().try_for_each(|direction| self.check_vector("steer", direction))?;
        let chain = &mut self.act("steer").chain;
        let steering = &mut chain.members[self.member].settings.steering;
        match direction {
            Some(direction) => steering.insert(hook, direction.into()),
            None => steering.remove(&hook),
        };
        chain.stale.steering = true;
        Ok(())
    }

    /// Notes the directions that the last pass clipped, given the share that it wrote at each hook.
    pub(crate) fn note_clipping(&self, steering: &Steering, write_shares: &[f32]) {
        let warnings = &mut self.state().warnings;
        let layers = &self.info.options.hooked_layers;
        for ((&share, direction), &layer) in write_shares.iter().zip(steering).zip(layers) {
            if share < 1.0 && direction.is_some() {
                let least = warnings.clipped.entry(layer).or_insert(share);
                *least = least.min(share);
            }
        }
    }
}
