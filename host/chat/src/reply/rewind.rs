//! A reply's parser as the engine drives it, with a checkpoint for each token that a controller can
//! still rewind.

use std::collections::VecDeque;
use std::mem::take;

use ws_core::Token;
use ws_core::policy::Message;
use ws_core::reply::{OutputParser, Parsed};

use super::ReplyParser;
use super::parser::Checkpoint;

pub(crate) struct RewindableParser {
    parser: ReplyParser,
    /// Whether end-of-turn tokens are skipped, so that the reply goes on past them.
    ignore_eos: bool,
    /// The parser's state before each token that is not committed, oldest first.
    checkpoints: VecDeque<Checkpoint>,
}

impl RewindableParser {
    pub fn new(parser: ReplyParser, ignore_eos: bool) -> Self {
        Self { parser, ignore_eos, checkpoints: VecDeque::new() }
    }
}

impl OutputParser for RewindableParser {
    fn push(&mut self, token: Token) -> Parsed {
        self.checkpoints.push_back(self.parser.checkpoint());
        if self.ignore_eos && self.parser.stop_tokens().contains(&token) {
            return Parsed::default();
        }
        let deltas = self.parser.push(token);
        Parsed { deltas, section: self.parser.last_section(), stopped: self.parser.stopped() }
    }

    fn rewind(&mut self, count: usize) {
        if let Some(earliest) = self.checkpoints.drain(self.checkpoints.len() - count..).next() {
            self.parser.restore(earliest);
        }
    }

    fn commit(&mut self, count: usize) {
        self.checkpoints.drain(..count);
    }

    fn finish(&mut self) -> (Parsed, Message) {
        let deltas = self.parser.finish();
        let rest = Parsed { deltas, section: None, stopped: self.parser.stopped() };
        (rest, take(&mut self.parser.reply).into())
    }
}
