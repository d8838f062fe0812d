//! The `memory.*` settings.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::postgres::Address;

/// How episodes are kept and found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The database's file. If none, the caller that opens the store chooses it.
    pub path: Option<PathBuf>,
    /// A PostgreSQL database with pgvector, in place of that file.
    pub url: Option<String>,
    /// The most connections to it.
    pub connections: usize,
    /// A hub id or a folder with a BERT sentence embedder.
    pub embedder: String,
    /// A hub id or a folder with a BERT cross-encoder, or [`Settings::NO_RERANKER`].
    pub reranker: String,
    /// The episodes that a namespace holds before it folds some into summaries.
    pub capacity: usize,
    /// The least cosine similarity of a hit that has nothing else in its favour.
    pub threshold: f32,
    /// The most episodes recalled for a cue, unless a request says otherwise.
    pub top_k: usize,
    /// The most text recalled for a cue, in bytes of UTF-8. The best hit alone may be longer.
    pub max_bytes: usize,
    /// The namespaces whose indexes stay in RAM.
    pub open_indexes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            path: None,
            url: None,
            connections: 16,
            embedder: "sentence-transformers/all-MiniLM-L6-v2".into(),
            reranker: "cross-encoder/ms-marco-MiniLM-L6-v2".into(),
            capacity: 100_000,
            threshold: 0.25,
            top_k: 16,
            max_bytes: 1500,
            open_indexes: 16,
        }
    }
}

impl Settings {
    /// The `reranker` with which hits are not reranked.
    pub const NO_RERANKER: &str = "none";
    /// The most hits that one search returns.
    pub const MAX_TOP_K: usize = 32;

    /// Refuses a value out of range, naming its key.
    pub fn validate(&self) -> Result<(), Error> {
        let refuse = |key: &str, expected: &str, found: String| {
            Err(Error::Invalid(format!("memory.{key}: expected {expected}, found {found}")))
        };
        if self.embedder.is_empty() {
            return refuse("embedder", "a hub id or a folder", "nothing".into());
        }
        if self.reranker.is_empty() {
            return refuse("reranker", "a hub id, a folder or none", "nothing".into());
        }
        self.url.as_deref().map(Address::parse).transpose()?;
        if self.connections == 0 {
            return refuse("connections", "at least 1", "0".into());
        }
        if self.max_bytes == 0 {
            return refuse("max_bytes", "at least 1", "0".into());
        }
        if self.capacity < 4 {
            return refuse("capacity", "at least 4", self.capacity.to_string());
        }
        if !(-1.0..=1.0).contains(&self.threshold) {
            return refuse("threshold", "-1 to 1", self.threshold.to_string());
        }
        if !(1..=Self::MAX_TOP_K).contains(&self.top_k) {
            return refuse("top_k", &format!("1 to {}", Self::MAX_TOP_K), self.top_k.to_string());
        }
        if self.open_indexes == 0 {
            return refuse("open_indexes", "at least 1", "0".into());
        }
        Ok(())
    }
}
