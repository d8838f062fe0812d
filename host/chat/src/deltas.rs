//! Collects the text that a parser emits for one token.

use ws_core::reply::{Delta, Section};

/// The deltas of one token, with neighbours of one section joined.
#[derive(Default)]
pub(crate) struct Deltas(pub Vec<Delta>);

impl Deltas {
    pub fn text(&mut self, section: Section, more: &str) {
        if more.is_empty() {
            return;
        }
        match (section, self.0.last_mut()) {
            (Section::Reasoning, Some(Delta::Reasoning(text)))
            | (Section::Content, Some(Delta::Content(text)))
            | (Section::Call(_), Some(Delta::CallArguments { text, .. })) => text.push_str(more),
            (Section::Reasoning, _) => self.0.push(Delta::Reasoning(more.to_owned())),
            (Section::Content, _) => self.0.push(Delta::Content(more.to_owned())),
            (Section::Call(index), _) => {
                self.0.push(Delta::CallArguments { index, text: more.to_owned() });
            }
        }
    }

    pub fn call(&mut self, index: usize, name: String) {
        self.0.push(Delta::CallStart { index, name });
    }
}
