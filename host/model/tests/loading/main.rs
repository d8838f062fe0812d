//! Opening small checkpoints, sound and damaged.

mod files;
mod folders;
mod gguf;
mod tokenizers;
