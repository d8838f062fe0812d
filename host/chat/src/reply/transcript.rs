//! The engine's view of a reply, which a controller can rewind.

use ws_core::Token;
use ws_core::policy::{Message, Transcript};

use super::ReplyParser;

pub(crate) struct ReplyTranscript {
    fresh: ReplyParser,
    parser: ReplyParser,
    tokens: Vec<Token>,
}

impl ReplyTranscript {
    pub fn new(fresh: ReplyParser) -> Self {
        Self { parser: fresh.clone(), fresh, tokens: Vec::new() }
    }
}

impl Transcript for ReplyTranscript {
    fn push(&mut self, token: Token) -> bool {
        self.tokens.push(token);
        self.parser.push(token);
        self.parser.stopped()
    }

    fn truncate(&mut self, length: usize) {
        if length >= self.tokens.len() {
            return;
        }
        self.tokens.truncate(length);
        self.parser = self.fresh.clone();
        for &token in &self.tokens {
            self.parser.push(token);
        }
    }

    fn reply(&mut self) -> Message {
        // A copy is finished, so that held text is included and more tokens can follow.
        let mut parser = self.parser.clone();
        parser.finish();
        parser.reply().clone().into()
    }
}
