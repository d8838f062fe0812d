//! The subcommands. Each has its `Args` and its `run`.

pub mod bench;
pub mod completions;
pub mod direction;
pub mod guest;
pub mod selftest;
pub mod serve;
