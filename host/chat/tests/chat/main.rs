//! The crate through its public interface, on a tokenizer with one token for each byte.

mod calls;
mod grammar;
mod harmony;
mod native;
mod properties;
mod recall;
mod support;
mod template;
