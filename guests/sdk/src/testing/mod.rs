//! A fake host for native unit tests. It keeps the real host's timing and checks the same
//! arguments, with a scripted model in place of a real one.

mod activations;
mod branches;
pub(crate) mod imports;
mod latent;
mod model;
mod reply;
mod turn;

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use self::model::Model;
use self::turn::{Turn, World, fault, with_turn};
use crate::activations::{Edit, Point};
use crate::{
    Controller, Episode, Gate, MemoryPolicy, Message, Searcher, Strength, Tick, Token, guest,
};

/// A request to a scripted model.
///
/// The model always takes its likeliest token, after the guest's bias and mask. Its vocabulary is
/// the 256 bytes, a token that ends the turn, and any [`words`](Self::words) and
/// [`specials`](Self::specials).
#[derive(Clone, Debug)]
pub struct FakeHost {
    model: Model,
    messages: Vec<Message>,
    assets: BTreeMap<String, Vec<u8>>,
    entropies: Vec<f32>,
    residuals: BTreeMap<u32, Vec<f32>>,
    probes: BTreeMap<u32, Vec<f32>>,
    slots: Vec<Vec<f32>>,
    signals: BTreeMap<String, f32>,
    /// Each token of the prompt, with its activation.
    prompt: Vec<(Token, Vec<f32>)>,
    saes: BTreeMap<String, (Option<Point>, Vec<Vec<f32>>)>,
    control_vectors: BTreeMap<String, Vec<(u32, Vec<f32>)>>,
    seed: u64,
    max_tokens: usize,
}

/// What came of a turn.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Run {
    /// The reply, with special tokens spelled out, and without the token that ends the turn.
    pub text: String,
    /// Every token that was not rewound.
    pub tokens: Vec<Token>,
    /// The name and arguments of each finished call that was not refused.
    pub calls: Vec<(String, String)>,
    /// How many tokens a search generated on other branches.
    pub discarded: u32,
    /// `stop`, `length` or `tool_calls`.
    pub finish_reason: String,
    /// The reason given to `halt`.
    pub halted: Option<String>,
    /// The question given to `ask`.
    pub asked: Option<String>,
    /// How many tokens were undone.
    pub rewound: u32,
    /// The last temperature set.
    pub temperature: Option<f32>,
    /// The direction on each steered layer at the end.
    pub steering: BTreeMap<u32, Vec<f32>>,
    /// The edits at the end.
    pub edits: Vec<Edit>,
    /// The last gain set on each layer.
    pub gains: BTreeMap<u32, f32>,
    /// Every candidate offered to slot attention.
    pub offers: Vec<Vec<f32>>,
    /// Every text broadcast.
    pub broadcasts: Vec<String>,
    /// The last number of steps given to `retain`.
    pub retention: Option<u32>,
    /// The cue of each recall.
    pub recalls: Vec<String>,
    /// Every episode proposed.
    pub remembered: Vec<Episode>,
    /// A gate's answer at each step.
    pub strengths: Vec<Strength>,
    /// The key and value of each note.
    pub notes: Vec<(String, Value)>,
}

/// Why a turn failed. A guest's own panic is not caught, and so fails the test.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The options were bad, or `start` returned an error.
    Refused(String),
    /// The guest broke one of the host's rules.
    Fault(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Refused(message) | Self::Fault(message)) = self;
        formatter.write_str(message)
    }
}

impl std::error::Error for Failure {}

impl FakeHost {
    /// A model that wants to give the first of these replies, and falls back on later ones when it
    /// is turned aside. With none left that fits the text so far, it ends the turn.
    pub fn saying(replies: &[&str]) -> Self {
        Self {
            model: Model::new(replies),
            messages: Vec::new(),
            assets: BTreeMap::new(),
            entropies: Vec::new(),
            residuals: BTreeMap::new(),
            probes: BTreeMap::new(),
            slots: vec![vec![0.0; 256]; 6],
            signals: [
                "memory-hits",
                "slot-drift",
                "virtual-entries",
                "evicted",
                "dropped",
                "clipped",
            ]
            .into_iter()
            .map(|name| (name.to_owned(), 0.0))
            .collect(),
            prompt: Vec::new(),
            saes: BTreeMap::new(),
            control_vectors: BTreeMap::new(),
            seed: 0,
            max_tokens: 256,
        }
    }

    /// Makes each of these texts one token.
    pub fn words(mut self, words: &[&str]) -> Self {
        self.model.extend(words, false);
        self
    }

    /// Adds special tokens, which replies can hold by name.
    pub fn specials(mut self, names: &[&str]) -> Self {
        self.model.extend(names, true);
        self
    }

    /// Gives the model a format, in which a reply can hold `<think>REASONING</think>` and
    /// `<call>NAME{ARGUMENTS}</call>`. Without it, all of a reply is content.
    pub fn markup(self) -> Self {
        self.specials(&reply::MARKERS)
    }

    /// Adds a message to the conversation.
    pub fn message(mut self, role: &str, text: &str) -> Self {
        self.messages.push(Message { role: role.into(), text: text.into(), ..Message::default() });
        self
    }

    /// Gives the guest an asset.
    pub fn asset(mut self, name: &str, bytes: impl Into<Vec<u8>>) -> Self {
        self.assets.insert(name.into(), bytes.into());
        self
    }

    /// Sets the entropy that each step reports; the last one repeats.
    pub fn entropies(mut self, entropies: &[f32]) -> Self {
        self.entropies = entropies.to_vec();
        self
    }

    /// Hooks a layer, and sets its residual at every step. Its length is the hidden size.
    pub fn residual(mut self, layer: u32, values: &[f32]) -> Self {
        self.residuals.insert(layer, values.to_vec());
        self
    }

    fn hidden_size(&self) -> usize {
        self.residuals.values().next().map_or(0, Vec::len)
    }

    /// Adds a token to the prompt, with its activation at every point.
    pub fn prompt_token(mut self, token: Token, activation: &[f32]) -> Self {
        self.prompt.push((token, activation.to_vec()));
        self
    }

    /// Gives the guest an SAE, whose features are the positive projections on these directions.
    pub fn sae(mut self, name: &str, at: Option<Point>, directions: &[&[f32]]) -> Self {
        self.saes.insert(name.into(), (at, directions.iter().map(|it| it.to_vec()).collect()));
        self
    }

    /// Gives the guest a control vector with these layers and directions.
    pub fn control_vector(mut self, name: &str, layers: &[(u32, &[f32])]) -> Self {
        let layers = layers.iter().map(|&(layer, direction)| (layer, direction.to_vec()));
        self.control_vectors.insert(name.into(), layers.collect());
        self.asset(name, "GGUF")
    }

    /// Sets the probe features of a layer that [`residual`](Self::residual) has hooked. They are
    /// 128 zeros otherwise.
    pub fn probe(mut self, layer: u32, features: &[f32]) -> Self {
        self.probes.insert(layer, features.to_vec());
        self
    }

    /// Sets the slots at every step. They are 6 times 256 zeros otherwise.
    pub fn slots(mut self, slots: &[&[f32]]) -> Self {
        self.slots = slots.iter().map(|slot| slot.to_vec()).collect();
        self
    }

    /// Sets a signal of the workspace or the memory, which is 0 otherwise.
    pub fn signal(mut self, name: &str, value: f32) -> Self {
        self.signals.insert(name.into(), value);
        self
    }

    /// Sets the request's seed, which is 0 otherwise.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Sets the request's `max_tokens`, which is 256 otherwise.
    pub fn max_tokens(mut self, count: usize) -> Self {
        self.max_tokens = count;
        self
    }

    /// Runs a turn under a controller.
    pub fn run<C: Controller>(&self, options: Value) -> Result<Run, Failure> {
        Turn::enter(self, World::Controller, || {
            let mut controller = guest::start(&options.to_string(), C::start)?;
            let reason = generate(|now| controller.step(now));
            controller.finish(&reason);
            Ok(with_turn(|turn| turn.run.clone()))
        })
    }

    /// Runs a turn under a searcher. The first branch to be resampled follows the second reply, the
    /// next one the third, and so on.
    pub fn run_search<S: Searcher>(&self, options: Value) -> Result<Run, Failure> {
        Turn::enter(self, World::Searcher, || {
            let mut searcher = branches::search(|| guest::start(&options.to_string(), S::start))?;
            searcher.finish(&with_turn(|turn| turn.run.finish_reason.clone()));
            Ok(with_turn(|turn| turn.run.clone()))
        })
    }

    /// Runs a turn under a gate, whose answers are in [`Run::strengths`].
    pub fn run_gate<G: Gate>(&self, options: Value) -> Result<Run, Failure> {
        Turn::enter(self, World::Gate, || {
            let mut gate = guest::start(&options.to_string(), G::start)?;
            generate(|now| {
                let strength = gate.open(now);
                if ![strength.kv, strength.residual].iter().all(|x| (0.0..=1.0).contains(x)) {
                    fault(format!("open: expected strengths from 0 to 1, found {strength:?}"));
                }
                with_turn(|turn| turn.run.strengths.push(strength));
            });
            Ok(with_turn(|turn| turn.run.clone()))
        })
    }

    /// Starts a memory policy and lends it to `test`.
    pub fn with_policy<P: MemoryPolicy, R>(
        &self,
        options: Value,
        test: impl FnOnce(&mut P) -> R,
    ) -> Result<R, Failure> {
        Turn::enter(self, World::MemoryPolicy, || {
            Ok(test(&mut guest::start(&options.to_string(), P::start)?))
        })
    }
}

/// Steps until the turn ends, and returns the finish reason.
fn generate(mut handle: impl FnMut(Tick)) -> String {
    while let Some(now) = with_turn(Turn::advance) {
        handle(now);
    }
    with_turn(|turn| turn.run.finish_reason.clone())
}
