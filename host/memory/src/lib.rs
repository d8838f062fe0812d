//! Episodic memory: a dated log of what was said, and the search that recalls it.
//!
//! A [`Store`] keeps episodes by [`Scope`], in SQLite or PostgreSQL. An [`InMemoryStore`] keeps one
//! request's in RAM.
//!
//! A [`Retriever`] searches both, and a [`Policy`] has the last word on what is kept and what
//! is recalled. Calls block on the models and on the disk.

mod bert;
mod database;
mod embed;
mod episode;
mod error;
mod jsonl;
mod policy;
mod postgres;
mod scope;
mod search;
mod settings;
mod sqlite;
mod store;
mod summary;
mod terms;
pub mod text;
pub mod time;

pub use bert::{CrossEncoder, Embedder, Encoded};
pub use embed::{Embed, Rerank};
pub use episode::{Episode, Kind, Line, Role};
pub use error::Error;
pub use policy::{Admission, Hit, Policy, Signals};
pub use scope::Scope;
pub use search::{Found, InMemoryStore, Presence, Query, Retriever};
pub use settings::Settings;
pub use store::{
    Correction, ERASURE_PENDING, Imported, Namespace, Store, StoredResponse, Turn, UNFINISHED,
    WriteReport,
};
