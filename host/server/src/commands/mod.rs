//! The subcommands. Each has its `Args` and its `run`.

pub mod bench;
pub mod calibrate;
pub mod completions;
pub mod direction;
pub mod eval;
pub mod fluency_guard;
pub mod guest;
pub mod memory;
pub mod selftest;
pub mod serve;
pub mod student;
pub mod train;
