//! What every command shares: the settings, a loaded model, and the way that a request is built.
//!
//! [`load::load`] turns a [`config::Config`] into a [`Runtime`].

mod args;
pub mod config;
pub mod load;
pub mod logging;
pub mod recall;

pub use args::{ConfigArgs, ModelArgs};
pub use load::Runtime;
