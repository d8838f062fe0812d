//! The HTTP server: its routes, and the process that listens, reloads and drains.

mod api;
pub mod schema_trial;
pub mod serve;
mod state;

pub use api::parse_conversation;
