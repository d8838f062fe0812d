//! Server-sent events, written straight into the bytes of a response.

use axum::body::Bytes;
use serde::Serialize;

/// Events that are waiting to be sent.
#[derive(Default)]
pub struct SseWriter(Vec<u8>);

impl SseWriter {
    /// Adds an event with no name.
    pub fn data(&mut self, data: &impl Serialize) {
        self.0.extend_from_slice(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("an event's keys are strings");
        self.0.extend_from_slice(b"\n\n");
    }

    /// Adds a named event.
    pub fn named(&mut self, name: &str, data: &impl Serialize) {
        self.0.extend_from_slice(b"event: ");
        self.0.extend_from_slice(name.as_bytes());
        self.0.push(b'\n');
        self.data(data);
    }

    /// Ends a completion's stream.
    pub fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }

    /// Adds a comment, which keeps proxies from closing a quiet stream.
    pub(super) fn keep_alive(&mut self) {
        self.0.extend_from_slice(b": keep-alive\n\n");
    }

    pub(super) fn size(&self) -> usize {
        self.0.len()
    }

    /// Takes what has been added, and keeps the buffer.
    pub(super) fn take(&mut self) -> Bytes {
        let bytes = Bytes::copy_from_slice(&self.0);
        self.0.clear();
        bytes
    }
}
