//! Reads a message's header, whatever the order of its parts.

use crate::conversation::is_name_char;

const CHANNELS: [&str; 3] = ["analysis", "commentary", "final"];
const OTHER_WORDS: [&str; 2] = ["assistant", "json"];
/// Tools that gpt-oss knows from its training. No client declares them.
const BUILT_IN_TOOLS: [&str; 3] = ["browser", "python", "container"];
const RECIPIENT: &str = "to=";

/// What a header's words say. Its markers have been replaced by spaces.
#[derive(Debug, Default)]
pub(super) struct Header<'a> {
    pub channel: Option<&'static str>,
    /// The function that the message is sent to.
    pub function: Option<&'a str>,
    /// Whether it is sent to a built-in tool instead.
    pub is_to_built_in: bool,
    /// The text from the first word that is not a header's.
    pub rest: &'a str,
}

impl<'a> Header<'a> {
    /// Reads as far as the text looks like a header.
    pub fn leading(text: &'a str) -> Self {
        let mut header = Self { rest: text, ..Self::default() };
        header.read_known_words();
        header
    }

    /// Reads text that is all header, passing over words that mean nothing.
    pub fn whole(text: &'a str) -> Self {
        let mut header = Self::leading(text);
        while let Some((_, rest)) = header.rest.split_once(char::is_whitespace) {
            header.rest = rest;
            header.read_known_words();
        }
        header.rest = "";
        header
    }

    /// Whether the rest is empty or the start of a header's word.
    pub fn may_continue(&self) -> bool {
        let mut words = CHANNELS.into_iter().chain(OTHER_WORDS).chain([RECIPIENT]);
        words.any(|word| word.starts_with(self.rest))
    }

    fn read_known_words(&mut self) {
        loop {
            let text = self.rest.trim_start();
            let mut words = CHANNELS.into_iter().chain(OTHER_WORDS);
            if let Some(after) = text.strip_prefix(RECIPIENT) {
                let length = after.find(|next| !is_name_char(next)).unwrap_or(after.len());
                let (recipient, rest) = after.split_at(length);
                let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
                let family = recipient.split('.').next().unwrap_or_default();
                if BUILT_IN_TOOLS.contains(&family) {
                    self.is_to_built_in = true;
                } else if !name.is_empty() && !matches!(recipient, "assistant" | "user" | "all") {
                    self.function = self.function.or(Some(name));
                }
                self.rest = rest;
            } else if let Some(word) = words.find(|word| text.starts_with(*word)) {
                if CHANNELS.contains(&word) {
                    self.channel = Some(word);
                }
                self.rest = &text[word.len()..];
            } else {
                self.rest = text;
                return;
            }
        }
    }
}
