//! The crate through its facade, on guests written in WebAssembly text.

mod built_ins;
mod reload;
mod replay;
mod sandbox;
mod support;
mod wasi;
