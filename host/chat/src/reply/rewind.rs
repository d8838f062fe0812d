//! A reply's parser as the engine drives it, with a checkpoint for each token that a controller can
//! still rewind.

use std::collections::VecDeque;
use std::mem::take;

use ws_core::Token;
use ws_core::policy::Message;
use ws_core::reply::{FinishedCall, OutputParser, Parsed, Place};

use super::ReplyParser;
use super::parser::Checkpoint;
use crate::ToolCall;

#[derive(Clone)]
pub(crate) struct RewindableParser {
    parser: ReplyParser,
    /// For a plain completion, all of which the client gets as content: reads it in the model's own
    /// format, so that guests can still tell its reasoning.
    sections: Option<Box<Self>>,
    /// Whether end-of-turn tokens are skipped, so that the reply goes on past them.
    ignore_eos: bool,
    /// The parser's state before each token that is not committed, oldest first.
    checkpoints: VecDeque<Checkpoint>,
}

impl RewindableParser {
    pub fn new(parser: ReplyParser, sections: Option<ReplyParser>, ignore_eos: bool) -> Self {
        let sections = sections.map(|parser| Self::new(parser, None, ignore_eos).into());
        Self { parser, sections, ignore_eos, checkpoints: VecDeque::new() }
    }
}

impl OutputParser for RewindableParser {
    fn push(&mut self, token: Token) -> Parsed {
        self.checkpoints.push_back(self.parser.checkpoint());
        if let Some(sections) = &mut self.sections {
            sections.push(token);
        }
        let (earlier, in_call) = self.parser.calls();
        if self.ignore_eos && self.parser.stop_tokens().contains(&token) {
            return Parsed { in_call, ..Parsed::default() };
        }
        let deltas = self.parser.push(token);
        let (finished, in_call) = self.parser.calls();
        let finished_calls = (earlier..finished).map(|index| {
            let ToolCall { name, arguments, .. } = self.parser.reply.calls[index].clone();
            FinishedCall { index, name, arguments }
        });
        let (section, stopped) = (self.parser.last_section(), self.parser.stopped());
        Parsed {
            deltas,
            section,
            stopped,
            finished_calls: finished_calls.collect(),
            in_call,
            stop_string: None,
        }
    }

    fn rewind(&mut self, count: usize) {
        self.sections.iter_mut().for_each(|sections| sections.rewind(count));
        if let Some(earliest) = self.checkpoints.drain(self.checkpoints.len() - count..).next() {
            self.parser.restore(earliest);
        }
    }

    fn commit(&mut self, count: usize) {
        self.sections.iter_mut().for_each(|sections| sections.commit(count));
        self.checkpoints.drain(..count);
    }

    fn place(&self) -> Place {
        self.sections.as_deref().unwrap_or(self).parser.place()
    }

    fn fork(&self) -> Box<dyn OutputParser> {
        Box::new(self.clone())
    }

    fn finish(&mut self) -> (Parsed, Message) {
        let deltas = self.parser.finish();
        let (stopped, stop_string) =
            (self.parser.stopped(), self.parser.stop_string().map(String::from));
        let rest = Parsed { deltas, stopped, stop_string, ..Parsed::default() };
        (rest, take(&mut self.parser.reply).into())
    }
}
