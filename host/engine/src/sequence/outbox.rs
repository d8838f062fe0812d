//! A branch's tokens between the last chance to rewind them and the client.

use std::collections::VecDeque;

use ws_core::Token;
use ws_core::policy::Message;
use ws_core::reply::{Delta, Parsed};

use crate::TokenLogprob;

/// Tokens wait here until every branch agrees on them, and until guests have passed their call.
#[derive(Clone, Default)]
pub(crate) struct Outbox {
    /// If a guest reviews calls: the index of the first that the client may not have.
    pub call_limit: Option<usize>,
    tokens: VecDeque<(TokenLogprob, Parsed)>,
    /// How many of them are not part of an unfinished or refused call.
    cleared: usize,
    finished_calls: usize,
}

impl Outbox {
    pub fn push(&mut self, (scored, parsed): (TokenLogprob, Parsed)) {
        self.finished_calls += parsed.finished_calls.len();
        if self.call_limit.is_none_or(|limit| !parsed.in_call && self.finished_calls <= limit) {
            self.cleared = self.tokens.len() + 1;
        }
        self.tokens.push_back((scored, parsed));
    }

    /// The oldest token, if it may be sent.
    pub fn peek(&self) -> Option<Token> {
        self.tokens.front().filter(|_| self.cleared > 0).map(|(scored, _)| scored.token)
    }

    /// Takes that token.
    pub fn pop(&mut self) -> Option<(TokenLogprob, Parsed)> {
        self.cleared = self.cleared.checked_sub(1)?;
        self.tokens.pop_front()
    }

    /// At the end of the turn, drops the calls that guests refused or never saw finished: from the
    /// tokens here, from the parser's last deltas and from the reply. Returns how many tokens went.
    pub fn close(&mut self, last: &mut Vec<Delta>, reply: &mut Message) -> usize {
        let Some(limit) = self.call_limit else { return 0 };
        let passed = limit.min(self.finished_calls);
        let dropped = self.tokens.len() - self.cleared;
        last.splice(..0, self.tokens.drain(self.cleared..).flat_map(|(_, parsed)| parsed.deltas));
        last.retain(|delta| delta.call().is_none_or(|index| index < passed));
        reply.calls.truncate(passed);
        dropped
    }
}
