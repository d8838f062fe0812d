//! Recalls what memory holds about each new name as soon as the reply has written it. That finds the
//! second fact of a question such as "What does my manager drive?", which the first search cannot.

use serde::Deserialize;
use ws_guest::{Controller, Result, Tick, memory, request};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct FollowUp {
    /// The most searches in one reply.
    max_recalls: usize,
    /// The user's latest words, and then each name that has been followed up.
    #[serde(skip)]
    known: String,
    /// The bytes of the word that is being written.
    #[serde(skip)]
    word: Vec<u8>,
    /// Whether a word came before it in its sentence.
    #[serde(skip)]
    is_mid_sentence: bool,
}

impl Default for FollowUp {
    fn default() -> Self {
        Self { max_recalls: 4, known: String::new(), word: Vec::new(), is_mid_sentence: false }
    }
}

impl Controller for FollowUp {
    type Options = Self;

    fn start(options: Self) -> Result<Self> {
        let asked = request::messages().into_iter().rfind(|message| message.role == "user");
        let asked = asked.map(|message| message.text).unwrap_or_default();
        Ok(Self {
            known: asked[asked.ceil_char_boundary(asked.len().saturating_sub(2048))..].into(),
            ..options
        })
    }

    fn step(&mut self, now: Tick) {
        for byte in request::spell(&[now.token]) {
            if byte.is_ascii_alphanumeric() || !byte.is_ascii() {
                self.word.push(byte);
                continue;
            }
            let word = String::from_utf8_lossy(&std::mem::take(&mut self.word)).into_owned();
            // A capital means nothing at the start of a sentence, except in "Marta's".
            let is_name = word.len() > 1
                && word.starts_with(char::is_uppercase)
                && (self.is_mid_sentence || byte == b'\'');
            if is_name && self.max_recalls > 0 && !self.known.contains(&word) {
                memory::recall(&word);
                self.max_recalls -= 1;
                self.known += &format!(" {word}");
            }
            self.is_mid_sentence =
                (self.is_mid_sentence || !word.is_empty()) && !b".!?\n".contains(&byte);
        }
    }
}

ws_guest::export!(controller: FollowUp);

#[cfg(test)]
mod tests {
    use ws_guest::json;
    use ws_guest::testing::FakeHost;

    use super::FollowUp;

    const REPLY: &str = "Your manager is Marta. Then Marta met Hugo. Zoe's van is red.";

    #[test]
    fn each_new_name_is_recalled_once() {
        let run = FakeHost::saying(&[REPLY]).run::<FollowUp>(json!({})).unwrap();
        assert_eq!(run.recalls, ["Marta", "Hugo", "Zoe"]);
    }

    #[test]
    fn the_searches_are_limited() {
        let run = FakeHost::saying(&[REPLY]).run::<FollowUp>(json!({"max_recalls": 1})).unwrap();
        assert_eq!(run.recalls, ["Marta"]);
    }
}
