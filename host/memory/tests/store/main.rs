//! The store, through its facade, with a cheap embedder.

mod files;
mod folding;
mod log;
mod recalling;
mod support;
mod transfer;
mod waiting;
