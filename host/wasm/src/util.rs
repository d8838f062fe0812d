//! Helpers that several modules share.

use sha2::{Digest, Sha256};

pub(crate) fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// Cuts a guest's text down to about `limit` bytes.
pub(crate) fn abbreviate(text: String, limit: usize) -> String {
    if text.len() <= limit {
        return text;
    }
    format!("{}…", &text[..text.floor_char_boundary(limit)])
}
