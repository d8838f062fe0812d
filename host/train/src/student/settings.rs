//! The knobs of distillation. They are also flags of `ws-host student distill`.

use std::fmt;

use clap::{Parser, ValueEnum};
use serde::Serialize;

use crate::Error;
use crate::settings::within;

/// A stretch of training. Each also trains all that those before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The TPA and KDA layers.
    A,
    /// The experts, or a dense model's feed-forward blocks.
    B,
    /// The routers, which are also held to the teacher's.
    C,
}

impl Phase {
    /// In the order in which they run.
    pub const ALL: [Self; 3] = [Self::A, Self::B, Self::C];
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// What the TPA and KDA layers hold before the first step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    /// The teacher's attention weights
    Teacher,
    /// The student's own weights
    Student,
}

/// All that decides a distillation's results, beside its models and data.
#[derive(Clone, Debug, Parser, Serialize)]
#[group(id = "distillation")]
pub struct Settings {
    /// What the TPA and KDA layers start from [default: teacher, unless the student has been trained]
    #[arg(long, value_enum)]
    pub start: Option<Start>,
    /// Steps of phase A, which trains the TPA and KDA layers alone
    #[arg(long, default_value_t = 400)]
    pub steps_a: usize,
    /// The share of those, at the start, in which each layer is fitted alone to the teacher's attention
    #[arg(long, default_value_t = 0.6)]
    pub align_share: f32,
    /// What multiplies the learning rates in those steps
    #[arg(long, default_value_t = 8.0)]
    pub align_boost: f32,
    /// Steps of phase B, which also trains the experts or the MLP
    #[arg(long, default_value_t = 60)]
    pub steps_b: usize,
    /// Steps of phase C, which also trains the router and holds it to the teacher's
    #[arg(long, default_value_t = 0)]
    pub steps_c: usize,
    /// Tokens in a passage
    #[arg(long, default_value_t = 128)]
    pub context: usize,
    /// The same in phases B and C [default: --context]
    #[arg(long)]
    pub long_context: Option<usize>,
    /// Passages in a step, over all processes
    #[arg(long, default_value_t = 2)]
    pub batch: usize,
    /// The same in phases B and C [default: --batch]
    #[arg(long)]
    pub long_batch: Option<usize>,
    /// Decides the order of the passages
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// The learning rate of TPA's and KDA's input projections, over the size of their norm's gains
    #[arg(long, default_value_t = 0.0002)]
    pub input_rate: f32,
    /// The learning rate of their other projections
    #[arg(long, default_value_t = 0.0004)]
    pub output_rate: f32,
    /// The learning rate of sinks, convolutions, decay rates and KDA's gains
    #[arg(long, default_value_t = 0.004)]
    pub vector_rate: f32,
    /// The learning rate of the experts or the MLP
    #[arg(long, default_value_t = 0.0002)]
    pub expert_rate: f32,
    /// The learning rate of the router
    #[arg(long, default_value_t = 0.0001)]
    pub router_rate: f32,
    /// Steps over which a tensor's rate rises, once it is freed and again after alignment
    #[arg(long, default_value_t = 20)]
    pub warm_up: usize,
    /// The share of the alignment, and of all later steps, over which the rates fall to zero
    #[arg(long, default_value_t = 0.5)]
    pub cool_down: f32,
    /// What AdamW keeps of its mean gradient at each step
    #[arg(long, default_value_t = 0.9)]
    pub beta1: f32,
    /// What it keeps of its mean square
    #[arg(long, default_value_t = 0.98)]
    pub beta2: f32,
    /// AdamW's decay of the projections
    #[arg(long, default_value_t = 0.0)]
    pub weight_decay: f32,
    /// The longest gradient that is applied as it is
    #[arg(long, default_value_t = 1.0)]
    pub clip: f32,
    /// The weight of the cross-entropy
    #[arg(long, default_value_t = 0.2)]
    pub cross_entropy_weight: f32,
    /// The weight of the divergence from the teacher at temperature 2
    #[arg(long, default_value_t = 0.2)]
    pub kl_weight: f32,
    /// The weight of the hidden states' cosine distance
    #[arg(long, default_value_t = 0.6)]
    pub cosine_weight: f32,
    /// The weight of the divergence from the teacher's router, in phase C
    #[arg(long, default_value_t = 0.1)]
    pub router_weight: f32,
    /// The most held-out tokens that are scored at the start and after each phase
    #[arg(long, default_value_t = 4096)]
    pub held_out_tokens: usize,
    /// The same for each point of the curve
    #[arg(long, default_value_t = 512)]
    pub curve_tokens: usize,
    /// Steps between points of the curve
    #[arg(long, default_value_t = 25)]
    pub curve_every: usize,
    /// Train a control in which no token can read another. It is a yardstick, and no use as a model
    #[arg(long)]
    pub cut_mixing: bool,
}

impl Settings {
    /// Refuses a value that is out of range, by its flag.
    pub fn check(&self) -> Result<(), Error> {
        let counts = [
            ("--steps-a", self.steps_a, 0, 10_000_000),
            ("--steps-b", self.steps_b, 0, 10_000_000),
            ("--steps-c", self.steps_c, 0, 10_000_000),
            ("--context", self.context, 2, 1 << 20),
            ("--long-context", self.context_in(Phase::B), 2, 1 << 20),
            ("--batch", self.batch, 1, 4096),
            ("--long-batch", self.batch_in(Phase::B), 1, 4096),
            ("--warm-up", self.warm_up, 0, 10_000_000),
            ("--held-out-tokens", self.held_out_tokens, 1, 1 << 30),
            ("--curve-tokens", self.curve_tokens, 1, 1 << 30),
            ("--curve-every", self.curve_every, 1, 10_000_000),
        ];
        for (flag, found, low, high) in counts {
            within(flag, found as f64, f64::from(low), f64::from(high))?;
        }
        let numbers = [
            ("--align-share", self.align_share, 0.0, 1.0),
            ("--align-boost", self.align_boost, 0.0, 1e3),
            ("--input-rate", self.input_rate, 0.0, 1.0),
            ("--output-rate", self.output_rate, 0.0, 1.0),
            ("--vector-rate", self.vector_rate, 0.0, 1.0),
            ("--expert-rate", self.expert_rate, 0.0, 1.0),
            ("--router-rate", self.router_rate, 0.0, 1.0),
            ("--cool-down", self.cool_down, 0.0, 1.0),
            ("--beta1", self.beta1, 0.0, 0.99999),
            ("--beta2", self.beta2, 0.0, 0.99999),
            ("--weight-decay", self.weight_decay, 0.0, 1.0),
            ("--clip", self.clip, 1e-6, 1e9),
            ("--cross-entropy-weight", self.cross_entropy_weight, 0.0, 1e4),
            ("--kl-weight", self.kl_weight, 0.0, 1e4),
            ("--cosine-weight", self.cosine_weight, 0.0, 1e4),
            ("--router-weight", self.router_weight, 0.0, 1e4),
        ];
        for (flag, found, low, high) in numbers {
            within(flag, f64::from(found), low, high)?;
        }
        if self.steps() == 0 {
            return Err(Error::Invalid("expected a step in some phase, found none".to_owned()));
        }
        Ok(())
    }

    /// Steps in all.
    pub fn steps(&self) -> usize {
        self.span(Phase::C).end
    }

    /// A phase's steps, counted from 0 at the start of the first.
    pub fn span(&self, phase: Phase) -> std::ops::Range<usize> {
        let counts = [self.steps_a, self.steps_b, self.steps_c];
        let start: usize = counts[..phase as usize].iter().sum();
        start..start + counts[phase as usize]
    }

    /// The phases that have any steps.
    pub fn phases(&self) -> impl Iterator<Item = Phase> {
        Phase::ALL.into_iter().filter(|&phase| !self.span(phase).is_empty())
    }

    /// Tokens in one of a phase's passages.
    pub fn context_in(&self, phase: Phase) -> usize {
        self.long_context.filter(|_| phase > Phase::A).unwrap_or(self.context)
    }

    /// Passages in one of a phase's steps.
    pub fn batch_in(&self, phase: Phase) -> usize {
        self.long_batch.filter(|_| phase > Phase::A).unwrap_or(self.batch)
    }

    /// Tokens that the first `steps` steps read.
    pub fn tokens_in(&self, steps: usize) -> usize {
        let taken =
            |phase: Phase| steps.min(self.span(phase).end).saturating_sub(self.span(phase).start);
        self.phases()
            .map(|phase| taken(phase) * self.batch_in(phase) * self.context_in(phase))
            .sum()
    }
}
