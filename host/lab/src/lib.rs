//! The commands that measure, check and train a model. Each has its `Args` and its `run`.

pub mod activations;
pub mod bench;
pub mod calibrate;
mod curve;
pub mod direction;
pub mod eval;
mod evaluation;
pub mod fluency_guard;
mod observer;
mod progress;
mod pytorch;
pub mod selftest;
pub mod student;
pub mod train;
