//! Finds stop strings in text that arrives in pieces.

use std::sync::Arc;

/// Passes on the text before the first stop string to be completed, however the text is cut.
#[derive(Clone)]
pub(super) struct StopMatcher {
    stops: Arc<[String]>,
    /// The longest suffix of the text that is a prefix of a stop string.
    held: String,
    /// Indexes `stops`.
    matched: Option<usize>,
}

impl StopMatcher {
    /// Empty strings never match.
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { stops, held: String::new(), matched: None }
    }

    /// Returns the text that can no longer be part of a match.
    pub fn push(&mut self, more: &str) -> String {
        let mut text = self.flush() + more;
        let find = |(index, stop): (usize, &String)| {
            text.find(stop.as_str()).map(|start| (start + stop.len(), start, index))
        };
        if let Some((_, start, index)) = self.stops.iter().enumerate().filter_map(find).min() {
            self.matched = Some(index);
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

    /// The stop string that was completed.
    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.stops[index].as_str())
    }
}
