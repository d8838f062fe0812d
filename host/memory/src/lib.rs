//! Episodic memory: SQLite holds the episodes, and FAISS and FTS5 find them.
//!
//! A [`Store`] keeps episodes by [`Scope`]. A [`Policy`] decides what to keep and what to recall,
//! and an [`Embed`] turns texts into vectors. A [`InMemoryStore`] is searched in the same way, and
//! keeps nothing on disk. Calls block on embedding and on the disk.

mod database;
mod embed;
mod episode;
mod error;
mod index;
mod jsonl;
mod minilm;
mod policy;
mod ranking;
mod scope;
mod settings;
mod store;
mod summary;
mod terms;
mod transient;

pub use embed::{Cue, Embed};
pub use episode::{Draft, Episode, Key, Kind};
pub use error::Error;
pub use minilm::Embedder;
pub use policy::{Admission, Hit, Policy};
pub use scope::Scope;
pub use settings::Settings;
pub use store::{ERASURE_PENDING, Imported, Namespace, Store, WriteReport};
pub use transient::InMemoryStore;
