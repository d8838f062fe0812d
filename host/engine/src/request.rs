//! What the engine is asked to generate.

use std::sync::Arc;
use std::time::Instant;

use ws_core::policy::{Constraint, Memory};
use ws_core::reply::OutputParser;
use ws_core::{Lora, Token};

use crate::{ControlHandle, Gate, Link, Overflow, Search};

/// The request's own sampling settings. [`ws_core::SamplingMetadata`] defines how they combine.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    /// 0 is greedy.
    pub temperature: f32,
    /// 1 keeps all.
    pub top_p: f32,
    /// 0 keeps all.
    pub top_k: u32,
    /// 0 keeps all.
    pub min_p: f32,
    /// Subtracted once from the logit of each token already generated.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each time that it was generated.
    pub frequency_penalty: f32,
    /// Scales down the logit of each token of the prompt and the reply; 1 does nothing.
    pub repetition_penalty: f32,
    /// No stop token is picked until the reply has this many others, unless a mask allows no more.
    pub min_tokens: usize,
    /// Added to logits.
    pub logit_bias: Vec<(Token, f32)>,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            min_tokens: 0,
            logit_bias: Vec::new(),
        }
    }
}

/// One sequence to generate. Start from [`Request::new`].
pub struct Request {
    /// At least one token.
    pub prompt: Vec<Token>,
    /// The state that this request's guests were started on.
    pub control: ControlHandle,
    /// None runs until the model stops or the context is full; under [`Overflow::Slide`], for one
    /// context's worth of tokens. 0 only reads the prompt.
    pub max_tokens: Option<usize>,
    /// What happens if the sequence outgrows the context; none is the engine's own setting.
    pub overflow: Option<Overflow>,
    /// The first tokens of the prompt, which a context shift never evicts.
    pub pinned: usize,
    /// How many tokens of the prompt are recalled text, which does not count against the window.
    pub recalled: usize,
    /// Tokens that the caller has already cut out of the prompt. They count as evicted.
    pub evicted: usize,
    /// When the sequence fails with [`Error::Timeout`](crate::Error::Timeout), whether or not
    /// anybody reads its events.
    pub deadline: Option<Instant>,
    /// How tokens are picked.
    pub sampling: SamplingParams,
    /// What the client expects the reply to be. It changes only how long that takes.
    pub prediction: Vec<Token>,
    /// Tokens that end the turn. They are delivered like any other.
    pub stop_tokens: Vec<Token>,
    /// Alternatives to report with each token.
    pub top_logprobs: usize,
    /// Whether to send [`Event::Prompt`].
    pub score_prompt: bool,
    /// Requests share cached prefixes only within one scope, such as a tenant's name.
    pub cache_scope: String,
    /// Applied to every token, recalled ones too. KV is shared only within one version of it.
    pub lora: Option<Arc<Lora>>,
    /// They run in this order at every step.
    pub controllers: Vec<Link>,
    /// Branches the reply. Each branch gets its own copy of the controllers and the gate.
    pub search: Option<Search>,
    /// None leaves the strength as configured.
    pub gate: Option<Box<dyn Gate>>,
    /// A grammar for the reply.
    pub constraint: Option<Box<dyn Constraint>>,
    /// Turns tokens into text, and finds stop strings. With none, the reply has no text.
    pub parser: Option<Box<dyn OutputParser>>,
    /// Text that is recalled or broadcast before generation goes in front of this prompt token.
    pub recall_at: usize,
    /// Answers [`ControlHandle::recall`]; without it, that does nothing.
    pub memory: Option<Box<dyn Memory>>,
}

impl Request {
    /// A request with default sampling, no limit and no guests.
    pub fn new(prompt: Vec<Token>, control: ControlHandle) -> Self {
        Self {
            prompt,
            control,
            max_tokens: None,
            overflow: None,
            pinned: 0,
            recalled: 0,
            evicted: 0,
            deadline: None,
            sampling: SamplingParams::default(),
            prediction: Vec::new(),
            stop_tokens: Vec::new(),
            top_logprobs: 0,
            score_prompt: false,
            cache_scope: String::new(),
            lora: None,
            controllers: Vec::new(),
            search: None,
            gate: None,
            constraint: None,
            parser: None,
            recall_at: 0,
            memory: None,
        }
    }

    /// Its LoRA's id, or 0 for none.
    pub(crate) fn lora_id(&self) -> u64 {
        self.lora.as_deref().map_or(0, Lora::id)
    }

    /// Whether the two prompts have the same KV, given the same recalled text.
    pub(crate) fn has_prompt_of(&self, other: &Self) -> bool {
        let layout = |request: &Self| {
            let hooks = *request.control.hooks();
            (request.overflow, request.pinned, request.recalled, request.recall_at, hooks)
        };
        !(self.score_prompt || other.score_prompt)
            && (&self.cache_scope, &self.prompt) == (&other.cache_scope, &other.prompt)
            && self.lora_id() == other.lora_id()
            && layout(self) == layout(other)
    }
}
