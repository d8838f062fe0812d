//! Calls between host and guest, as data. This is the seam between the generated bindings on one
//! side, and live requests, recording and replay on the other.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use ws_core::policy::{Fault, Message, Tick};
use ws_core::reply::{FinishedCall, Section};
use ws_core::{Point, Token};
use ws_engine::BranchEnd;

use crate::activations::ActivationCall;
use crate::exact::{Float, Hex, float};
use crate::util::abbreviate;
use crate::{Admission, Episode, Hit};

/// What making a handle, or copying one more string, costs in bytes of host data.
pub(crate) const ITEM_COST: usize = 64;
/// What it costs to have a text embedded and searched for or stored.
const MEMORY_COST: usize = 1 << 20;

/// The request's constants. A recording holds them all, even those that the guest never reads.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub seed: u64,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub hooked_layers: Vec<u32>,
    pub messages: Arc<[Message]>,
}

/// Answers a guest's imports, from either a running sequence or a recording.
pub(crate) trait Imports: Send {
    /// `max_bytes` is the size in bytes past which an answer would be refused, so need not be
    /// built.
    fn answer(&mut self, call: Call, max_bytes: usize) -> Result<Value, Fault>;
}

/// An import with its arguments. Those that only read [`Facts`] are not here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Call {
    Encode(String),
    Special(String),
    Spell(Vec<Token>),
    Asset(String),
    Note(String, String),
    Tokens(u32),
    Top(u8),
    Signal(String),
    Residual(u32),
    Probe(u32),
    Slots,
    Bias(Vec<(Token, Float)>),
    Allow(Option<Vec<u32>>),
    Temperature(Float),
    Force(Vec<Token>),
    Draft(Vec<Token>),
    Withhold(u32),
    Rewind(u32),
    Ask(String),
    Halt(String),
    Steer(u32, Option<Vec<Float>>),
    Offer(Vec<Float>),
    Gain(u32, Float),
    Broadcast(String),
    Retain(u32),
    Recall(String),
    Remember { goal: String, decision: String, outcome: String, tags: Vec<String> },
    TokenSection,
    NextSection,
    ReasoningMarkup,
    ReviewCalls,
    FinishedCalls,
    Refuse(u32, String),
    Width(u32),
    Candidates(u32, u8),
    Fork(u32, Option<Token>),
    Prune(u32),
    Choose(u32),
    Focus(u32),
    Activations(ActivationCall),
}

impl Call {
    /// Whether its answer is the same throughout a run.
    pub fn is_constant(&self) -> bool {
        use Call::{Asset, Encode, ReasoningMarkup, Special, Spell};
        matches!(self, Encode(_) | Special(_) | Spell(_) | Asset(_) | ReasoningMarkup)
            || matches!(self, Self::Activations(call) if call.is_constant())
    }

    /// Whether it reads the step being handled.
    pub fn is_observation(&self) -> bool {
        use Call::{Candidates, FinishedCalls, NextSection, TokenSection};
        use Call::{Probe, Residual, Signal, Slots, Tokens, Top};
        matches!(self, Tokens(_) | Top(_) | Signal(_) | Residual(_) | Probe(_) | Slots)
            || matches!(self, TokenSection | NextSection | FinishedCalls | Candidates(..))
            || matches!(self, Self::Activations(call) if call.is_observation())
    }

    /// Whether it changes the reply or the memory.
    pub fn is_decision(&self) -> bool {
        !(self.is_observation()
            || self.is_constant()
            || matches!(self, Self::Note(..) | Self::Draft(_)))
    }

    /// The call's charge against the budget for host data: the size of its arguments, or more if
    /// the host does more than copy them.
    pub fn cost(&self, hidden: usize) -> usize {
        match self {
            Self::Activations(call) => call.cost(hidden),
            Self::Encode(text) | Self::Broadcast(text) => 1024 + 256 * text.len(),
            Self::Note(key, json) => key.len() + 16 * json.len(),
            // `top` scans all the logits.
            Self::Top(_) | Self::Candidates(..) => 256 << 10,
            Self::Fork(..) => 64 << 10,
            // `residual` copies from the device, and `allow` builds a whole mask even from a short
            // one.
            Self::Residual(_) => 32 << 10,
            Self::Allow(mask) => mask.as_deref().map_or(0, |mask| size_of_val(mask).max(32 << 10)),
            Self::Spell(tokens) | Self::Force(tokens) | Self::Draft(tokens) => {
                4 * size_of_val(tokens.as_slice())
            }
            Self::Bias(offsets) => size_of_val(offsets.as_slice()),
            Self::Steer(_, direction) => direction.as_deref().map_or(0, size_of_val),
            Self::Offer(features) => size_of_val(features.as_slice()),
            Self::Recall(cue) => MEMORY_COST + 16 * cue.len(),
            Self::Remember { goal, decision, outcome, tags } => {
                let texts = [goal, decision, outcome].into_iter().chain(tags);
                MEMORY_COST + 16 * texts.map(|text| ITEM_COST + text.len()).sum::<usize>()
            }
            Self::Special(text) | Self::Asset(text) | Self::Signal(text) => text.len(),
            // The text goes into the reply.
            Self::Ask(text) | Self::Halt(text) | Self::Refuse(_, text) => 256 * text.len(),
            Self::Tokens(_) | Self::Temperature(_) | Self::Withhold(_) | Self::Rewind(_) => 0,
            Self::Probe(_) | Self::Slots | Self::Gain(..) | Self::Retain(_) => 0,
            Self::TokenSection | Self::NextSection | Self::ReasoningMarkup => 0,
            Self::ReviewCalls | Self::FinishedCalls => 0,
            Self::Width(_) | Self::Prune(_) | Self::Choose(_) | Self::Focus(_) => 0,
        }
    }
}

/// An import's result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Value {
    Nothing,
    Count(u32),
    Token(Option<Token>),
    Tokens(Vec<Token>),
    Bytes(Hex),
    Asset(Option<Hex>),
    Top(Vec<(Token, Float)>),
    Scalar(Option<Float>),
    Floats(Vec<Float>),
    Rows(Vec<Vec<Float>>),
    Section(Option<Section>),
    Markup(Option<(Vec<Token>, Vec<Token>)>),
    Calls(Vec<FinishedCall>),
    /// Each token with its logprob, its bias, and whether it ends the reply.
    Candidates(Vec<(Token, Float, Float, bool)>),
    /// Lists of tokens or of features, the largest first.
    Ranked(Vec<Vec<(u32, Float)>>),
    /// Where an SAE was trained, and how many features it has.
    Sae(Result<(Option<Point>, u32), String>),
    Directions(Result<Vec<(u32, Vec<Float>)>, String>),
}

impl Value {
    /// Bytes to copy into the guest.
    pub fn size(&self) -> usize {
        match self {
            Self::Tokens(tokens) => size_of_val(tokens.as_slice()),
            Self::Bytes(bytes) | Self::Asset(Some(bytes)) => bytes.0.len(),
            Self::Top(top) => size_of_val(top.as_slice()),
            Self::Floats(floats) => size_of_val(floats.as_slice()),
            Self::Rows(rows) => rows.iter().map(|row| size_of_val(row.as_slice())).sum(),
            Self::Calls(calls) => {
                calls.iter().map(|call| call.name.len() + call.arguments.len()).sum()
            }
            Self::Candidates(candidates) => size_of_val(candidates.as_slice()),
            Self::Ranked(lists) => lists.iter().map(|list| size_of_val(list.as_slice())).sum(),
            Self::Directions(Ok(layers)) => layers.iter().map(|layer| 4 * layer.1.len()).sum(),
            _ => 0,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Tick")]
struct ExactTick {
    step: u32,
    token: Token,
    #[serde(with = "float")]
    logprob: f32,
    #[serde(with = "float")]
    entropy: f32,
}

/// A branch, as a recording holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Branch {
    pub id: u32,
    pub length: u32,
    pub logprob: Float,
    pub next: Next,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Next {
    Drawn(#[serde(with = "ExactTick")] Tick),
    Ended(BranchEnd),
}

impl From<&ws_engine::Branch> for Branch {
    fn from(&ws_engine::Branch { id, length, logprob, next }: &ws_engine::Branch) -> Self {
        Self {
            id,
            length,
            logprob: Float(logprob),
            next: next.map_or_else(Next::Ended, Next::Drawn),
        }
    }
}

/// An export with its arguments.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Export {
    Start { options: String },
    Step(#[serde(with = "ExactTick")] Tick),
    Explore(Vec<Branch>),
    Finish { reason: String, reply: Message },
    Open(#[serde(with = "ExactTick")] Tick),
    Admit { proposed: Episode, nearest: Vec<Hit> },
    Weigh(Hit),
    Worth(Episode),
}

impl Export {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Start { .. } => "start",
            Self::Step(_) => "step",
            Self::Explore(_) => "explore",
            Self::Finish { .. } => "finish",
            Self::Open(_) => "open",
            Self::Admit { .. } => "admit",
            Self::Weigh(_) => "weigh",
            Self::Worth(_) => "worth",
        }
    }

    pub fn tick(&self) -> Option<Tick> {
        match self {
            Self::Step(tick) | Self::Open(tick) => Some(*tick),
            _ => None,
        }
    }
}

/// How an export ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Outcome {
    Done,
    Refused(String),
    Strength { kv: Float, residual: Float },
    Admission(Option<Admission>),
    Score(Float),
    Fault(String),
}

impl Outcome {
    /// Converts the outcome of an export that returns nothing.
    pub fn done(self) -> Result<(), Fault> {
        if self == Self::Done { Ok(()) } else { Err(self.into_fault()) }
    }

    pub fn into_fault(self) -> Fault {
        match self {
            Self::Fault(cause) => Fault(cause),
            other => Fault(format!("unexpected result: {other}")),
        }
    }

    /// Whether a replay counts the two as equal. Any two faults are, because the host words them.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self == other || matches!((self, other), (Self::Fault(_), Self::Fault(_)))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Done => formatter.write_str("no further decision"),
            other => formatter.write_str(&one_line(other)),
        }
    }
}

/// A call or an outcome in one line, such as `halt "enough"`.
pub(crate) fn one_line(value: &impl Serialize) -> String {
    let json = serde_json::to_value(value).unwrap_or_default();
    let tagged = json.as_object().and_then(|object| object.iter().next());
    let line = tagged.map_or_else(|| json.to_string(), |(name, body)| format!("{name} {body}"));
    abbreviate(line, 240)
}
