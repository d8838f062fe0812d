//! Finds stop strings in text that arrives in pieces.

use std::sync::Arc;

use crate::Error;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// Passes on the text before the first stop string to be completed, however the text is cut.
#[derive(Clone)]
pub(super) struct StopMatcher {
    stops: Arc<[String]>,
    /// The longest suffix of the text that is a prefix of a stop string.
    held: String,
    matched: bool,
}

impl StopMatcher {
    /// Empty strings never match.
    pub fn new(stops: &[String]) -> Result<Self, Error> {
        if stops.len() > MAX_STOPS {
            let message = format!("expected at most {MAX_STOPS} strings, found {}", stops.len());
            return Err(Error::new("stop", message));
        }
        if let Some(bytes) = stops.iter().map(String::len).find(|&bytes| bytes > MAX_STOP_BYTES) {
            let message = format!("expected at most {MAX_STOP_BYTES} bytes each, found {bytes}");
            return Err(Error::new("stop", message));
        }
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Ok(Self { stops, held: String::new(), matched: false })
    }

    /// Returns the text that can no longer be part of a match.
    pub fn push(&mut self, more: &str) -> String {
        let mut text = self.flush() + more;
        let first = self
            .stops
            .iter()
            .filter_map(|stop| text.find(stop.as_str()).map(|start| (start + stop.len(), start)))
            .min();
        if let Some((_, start)) = first {
            self.matched = true;
            text.truncate(start);
            return text;
        }
        let partial = text
            .char_indices()
            .map(|(start, _)| start)
            .find(|&start| self.stops.iter().any(|stop| stop.starts_with(&text[start..])));
        if let Some(start) = partial {
            self.held = text.split_off(start);
        }
        text
    }

    /// Returns what was held back.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    pub fn matched(&self) -> bool {
        self.matched
    }
}
