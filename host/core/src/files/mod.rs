//! Reading the files and paths that users give.

mod fields;
pub mod hf_folder;
mod home;
pub mod json;

pub use fields::{Field, Fields, read_text};
pub use home::{expand_home, path_variable};
