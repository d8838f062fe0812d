//! The engine on the exact CPU backend, with a random gpt-oss whose window is 128.

mod batching;
mod choices;
mod control;
mod lookahead;
mod prefix;
mod recall;
mod search;
mod slide;
mod slow_guests;
mod student;
mod support;
mod workspace;
