//! The engine on the exact CPU backend, with a random gpt-oss whose window is 128.

mod batching;
mod control;
mod prefix;
mod recall;
mod slide;
mod student;
mod support;
mod workspace;
