//! A guest's view of its sequence, and the commands that it gives.
//!
//! Each public method here is the import of the same name in `wit/ws-host.wit`. It checks its
//! arguments, and either reads or records a command. The sequence applies the [`Commands`] once the
//! guests return.

mod workspace;

use std::collections::BTreeMap;
use std::mem::{swap, take};
use std::sync::{Arc, Mutex, MutexGuard};

use ws_core::policy::Fault;
use ws_core::{BackendInfo, Steering, Token, lock};

pub use self::workspace::HookConfig;
use self::workspace::WorkspaceState;
use crate::device::OutputReader;
use crate::tokens::SequenceTokens;
use crate::trace::MAX_NOTE_BYTES;
use crate::warning::WarningState;
use crate::{Finish, Note, Trace};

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
            hooks: HookConfig::default(),
        }
    }
}

/// A handle on one sequence, shared by the engine and that sequence's guests.
#[derive(Clone)]
pub struct ControlHandle {
    info: Arc<BackendInfo>,
    options: ControlOptions,
    state: Arc<Mutex<ControlState>>,
}

/// What the guests have asked for since the last commands were applied. None leaves a setting as it
/// is.
#[derive(Default)]
pub(crate) struct Commands {
    /// Tokens to undo. This also drops the forced tokens of earlier steps.
    pub rewind: usize,
    pub bias: Option<Vec<(Token, f32)>>,
    pub mask: Option<Option<Arc<[u32]>>>,
    pub temperature: Option<f32>,
    pub forced: Vec<Token>,
    pub withhold: Option<usize>,
    /// New directions, by the index of the hook.
    pub steering: BTreeMap<usize, Option<Arc<[f32]>>>,
    pub finish: Option<Finish>,
}

/// What guests can read while they handle a token.
pub(crate) struct StepView {
    pub step: u32,
    pub output: OutputReader,
    /// Tokens that the client has not been sent, this one included.
    pub unsent: usize,
    /// Forced tokens that are still queued.
    pub forced: usize,
}

#[derive(Default)]
pub(crate) struct ControlState {
    pub started: bool,
    /// The sequence's tokens while it lends them, and otherwise empty.
    tokens: SequenceTokens,
    current: Option<StepView>,
    commands: Commands,
    rewound: u32,
    pub workspace: WorkspaceState,
    pub trace: Trace,
    pub warnings: WarningState,
    note_bytes: usize,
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
    pub(crate) fn new(info: Arc<BackendInfo>, options: ControlOptions) -> Self {
        let workspace = WorkspaceState::new(info.options.workspace.as_deref(), &options.hooks);
        let state = ControlState { workspace, ..ControlState::default() };
        Self { info, options, state: Arc::new(Mutex::new(state)) }
    }

    /// Lets the guests that `call` runs read the sequence's tokens, and the step if there is one.
    pub(crate) fn lend<T>(
        &self,
        tokens: &mut SequenceTokens,
        mut step: Option<StepView>,
        call: impl FnOnce() -> T,
    ) -> T {
        let mut exchange = || {
            let state = &mut *self.state();
            swap(&mut state.tokens, tokens);
            swap(&mut state.current, &mut step);
        };
        exchange();
        let outcome = call();
        exchange();
        outcome
    }

    pub(crate) fn take_commands(&self) -> Commands {
        take(&mut self.state().commands)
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
        let mut state = self.state();
        state.note_bytes += key.len() + json.len() + size_of::<Note>();
        if self.options.trace && state.note_bytes <= MAX_NOTE_BYTES {
            let step = state.current.as_ref().map(|current| current.step);
            state.trace.notes.push(Note { step, key, value });
        } else if self.options.trace {
            state.warnings.notes += 1;
        }
        Ok(())
    }

    /// Generated tokens from step `first` on, the one being handled included.
    pub fn tokens(&self, first: u32) -> Vec<Token> {
        let state = self.state();
        let standing = state.tokens.num_generated() - state.commands.rewind;
        state.tokens.generated().take(standing).skip(first as usize).collect()
    }

    /// The likeliest tokens of this step; empty outside one.
    pub fn top(&self, count: u8) -> Result<Vec<(Token, f32)>, Fault> {
        let Some(current) = &self.state().current else { return Ok(Vec::new()) };
        current.output.top(count.into()).map_err(|error| Fault(format!("top: {error}")))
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
            "rewound" => Some(state.rewound as f32),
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
        let Some(current) = &self.state().current else { return Ok(Vec::new()) };
        current.output.residual(hook).map_err(|error| Fault(format!("residual: {error}")))
    }

    /// Replaces the controller's logit offsets. Those of a repeated token add up.
    pub fn bias(&self, offsets: Vec<(Token, f32)>) -> Result<(), Fault> {
        for &(token, offset) in &offsets {
            self.check_token("bias", token)?;
            check_magnitude("bias", offset)?;
        }
        self.state().commands.bias = Some(offsets);
        Ok(())
    }

    /// Replaces the controller's mask. Words missing at the end allow nothing.
    pub fn allow(&self, mask: Option<Vec<u32>>) -> Result<(), Fault> {
        let Some(mut mask) = mask else {
            self.state().commands.mask = Some(None);
            return Ok(());
        };
        let spec = &self.info.spec;
        let words = spec.mask_words();
        if mask.len() > words {
            return fault(format!("allow: expected at most {words} words, found {}", mask.len()));
        }
        mask.resize(words, 0);
        mask[words - 1] &= u32::MAX >> (words * 32 - spec.vocab_size);
        if mask.iter().all(|&word| word == 0) {
            return fault("allow: the mask forbids every token".into());
        }
        self.state().commands.mask = Some(Some(mask.into()));
        Ok(())
    }

    /// Replaces the request's temperature.
    pub fn temperature(&self, value: f32) -> Result<(), Fault> {
        if !(0.0..=100.0).contains(&value) {
            return fault(format!("temperature: expected 0 to 100, found {value}"));
        }
        self.state().commands.temperature = Some(value);
        Ok(())
    }

    /// Queues tokens behind any that are already forced.
    pub fn force(&self, tokens: Vec<Token>) -> Result<(), Fault> {
        tokens.iter().try_for_each(|&token| self.check_token("force", token))?;
        let mut state = self.state();
        let earlier = state.current.as_ref().filter(|_| state.commands.rewind == 0);
        let queued = earlier.map_or(0, |current| current.forced) + state.commands.forced.len();
        let (queued, limit) = (queued + tokens.len(), self.options.max_forced);
        if queued > limit as usize {
            return fault(format!("force: expected at most {limit} queued tokens, found {queued}"));
        }
        state.commands.forced.extend(tokens);
        Ok(())
    }

    /// Keeps the newest `count` tokens from the client. The one being handled is always held, so
    /// `count + 1` can be rewound during a step.
    pub fn withhold(&self, count: u32) -> Result<(), Fault> {
        let mut state = self.state();
        let limit = self.options.max_withheld;
        if state.started {
            return fault("withhold: it can only be called in `start`".into());
        }
        if count > limit {
            return fault(format!("withhold: expected at most {limit} tokens, found {count}"));
        }
        state.commands.withhold = Some(count as usize);
        Ok(())
    }

    fn rewindable(&self, state: &ControlState) -> u32 {
        let unsent = state.current.as_ref().map_or(0, |now| now.unsent - state.commands.rewind);
        (unsent as u32).min(self.options.max_rewound - state.rewound)
    }

    /// Undoes up to `count` tokens that the client has not seen, and returns how many.
    pub fn rewind(&self, count: u32) -> u32 {
        let mut state = self.state();
        let undone = count.min(self.rewindable(&state));
        if undone > 0 {
            state.commands.rewind += undone as usize;
            state.rewound += undone;
            state.commands.forced.clear();
            state.workspace.rewind(undone as usize);
        }
        undone
    }

    /// Ends the turn with a question for the user.
    pub fn ask(&self, question: String) {
        self.state().commands.finish = Some(Finish::Asked(question));
    }

    /// Ends the turn.
    pub fn halt(&self, reason: String) {
        self.state().commands.finish = Some(Finish::Halted(reason));
    }

    /// Replaces the direction that is added to a hooked layer's residual.
    pub fn steer(&self, layer: u32, direction: Option<Vec<f32>>) -> Result<(), Fault> {
        let hook = self.hook_of("steer", layer)?;
        if let Some(direction) = &direction {
            let (expected, found) = (self.hidden_size() as usize, direction.len());
            if found != expected {
                return fault(format!("steer: expected {expected} values, found {found}"));
            }
            direction.iter().try_for_each(|&value| check_magnitude("steer", value))?;
        }
        self.state().commands.steering.insert(hook, direction.map(Arc::from));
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
