//! What a distillation has measured so far.

use serde::{Deserialize, Serialize};

use super::Phase;

/// One step's loss, measured before its update.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Losses {
    /// Counts from 1, through all phases.
    pub step: usize,
    /// The phase that it is in.
    pub phase: Phase,
    /// The weighted sum of the terms. While layers are aligned, their relative squared error.
    pub loss: f32,
    /// None while layers are aligned.
    pub terms: Option<StepTerms>,
    /// The gradient's norm before clipping.
    pub gradient: f32,
}

/// The terms of a loss, before their weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepTerms {
    /// In nats a token.
    pub cross_entropy: f32,
    /// KL(teacher || student) at temperature 2, times 4.
    pub soft_kl: f32,
    /// One less the cosine of the residuals after each layer.
    pub cosine: f32,
    /// KL(teacher || student) of the routers; 0 before phase C.
    pub router_kl: f32,
    /// KL(teacher || student) at temperature 1, which is no part of the loss.
    pub kl: f32,
}

/// How the student predicts held-out text.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    /// Steps taken so far.
    pub step: usize,
    /// Tokens trained on so far.
    pub trained_tokens: usize,
    /// Tokens that were scored.
    pub tokens: usize,
    /// KL(teacher || student) at temperature 1, in nats a token.
    pub kl: f32,
    /// The student's.
    pub perplexity: f32,
    /// The teacher's, on the same tokens.
    pub teacher_perplexity: f32,
    /// The share of tokens at which both find the same successor likeliest.
    pub agreement: f32,
}

/// The student at the start, or at the end of a phase.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// None at the start.
    pub phase: Option<Phase>,
    /// On all the held-out tokens that the settings allow.
    pub scores: Scores,
    /// What it wrote for each prompt.
    pub samples: Vec<Sample>,
}

/// A piece of free generation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// What the student was given.
    pub prompt: String,
    /// What it wrote.
    pub reply: String,
}

/// It is saved with each checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Log {
    /// One for each step taken.
    pub steps: Vec<Losses>,
    /// Scores on a few held-out passages, always the same ones.
    pub curve: Vec<Scores>,
    /// Added by the caller, which has an engine to generate with.
    pub stages: Vec<Stage>,
    /// Time spent in steps, without evaluation and checkpoints.
    pub training_seconds: f64,
}
