//! What every command shares: the settings, a loaded model, and the way that a request is built.
//!
//! [`load::load`] turns a [`config::Config`] into a [`Runtime`], and
//! [`request::RequestBuilder`] makes the requests for its engine.

pub mod activations;
mod args;
pub mod config;
pub mod load;
pub mod logging;
mod loras;
pub mod recall;
pub mod request;

pub use args::{ConfigArgs, ModelArgs};
pub use load::Runtime;
pub use loras::Loras;
