//! Fits workspace adapters on candle's autograd, with the base model frozen.
//!
//! [`Trainer::new`] runs the unhooked model over every [`Example`] once, and keeps its KV,
//! residuals and predictions. Each [`Trainer::step`] then makes slots from those residuals, and
//! runs only reply tokens through the hooked model. `docs/training.md` describes the method.
//!
//! [`student`] has the settings and checks of distillation, which runs on PyTorch.

mod attention;
mod controller;
mod corpus;
mod decoder;
mod hooked;
mod latent;
mod loss;
mod ops;
mod parameters;
mod sampler;
mod settings;
pub mod student;
#[cfg(test)]
mod tests;
mod trainer;

pub use controller::{FittedController, StepPrediction};
pub use corpus::{Data, Example};
pub use settings::{HookSettings, Settings};
pub use trainer::{Evaluation, Gating, Losses, Scores, Trainer};

/// Why training could not start or go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The settings or the data cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// A step's gradient was not finite. The parameters are as they were before it.
    #[error("training diverged at step {0}; lower the learning rates")]
    Diverged(usize),
    /// A tensor operation failed.
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
}
