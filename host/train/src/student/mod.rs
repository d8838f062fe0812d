//! Distils a teacher into its TPA/KDA student. `docs/training.md` describes the method.
//!
//! The graph is the same at every step, so there is no autograd here. Each layer's `forward` gives
//! its output and a *trace* of what its `backward` will need. `backward` takes the output's
//! gradient, sets the gradients of whichever parameters are free, and gives the input's.

mod alignment;
mod checkpoint;
mod control;
mod distiller;
mod identity;
mod layers;
mod log;
mod loss;
mod math;
mod network;
mod optimiser;
mod parameter;
mod passages;
mod preflight;
mod settings;
#[cfg(test)]
mod tests;

pub use self::distiller::{Data, Distiller};
pub use self::log::{Log, Losses, Sample, Scores, Stage, StepTerms};
pub use self::settings::{Phase, Settings};
