//! A request that is ready for the engine.

use ws_core::Token;
use ws_core::policy::Constraint;
use ws_core::reply::OutputParser;

use crate::ReplyParser;
use crate::grammar::ReplyConstraint;
use crate::reply::RewindableParser;

/// A prompt, with the parser and the constraint for its replies.
pub struct Prepared {
    pub(crate) prompt: Vec<Token>,
    pub(crate) recall_at: usize,
    /// The parser in its initial state. Each choice gets a clone.
    pub(crate) parser: ReplyParser,
    /// For a plain completion: a parser of the model's own format, if that has reasoning.
    pub(crate) sections: Option<ReplyParser>,
    /// The constraint in its initial state. Each choice gets a clone.
    pub(crate) constraint: Option<ReplyConstraint>,
}

impl Prepared {
    /// The tokens for the model to read.
    pub fn prompt(&self) -> &[Token] {
        &self.prompt
    }

    /// The index of the prompt token before which recalled text is read: where the content of
    /// [`Conversation::last_turn`](crate::Conversation::last_turn) begins. With no such turn, and
    /// in a plain completion, it is just after any BOS. At least one token follows it, unless the
    /// prompt is empty.
    pub fn recall_at(&self) -> usize {
        self.recall_at
    }

    /// The tokens that end the turn.
    pub fn stop_tokens(&self) -> &[Token] {
        self.parser.stop_tokens()
    }

    /// A fresh parser for one choice.
    pub fn parser(&self) -> ReplyParser {
        self.parser.clone()
    }

    /// A fresh parser that the engine can rewind. With `ignore_eos`, it skips end-of-turn tokens.
    pub fn output_parser(&self, ignore_eos: bool) -> Box<dyn OutputParser> {
        Box::new(RewindableParser::new(self.parser(), self.sections.clone(), ignore_eos))
    }

    /// A fresh constraint for one choice, if the reply has a required format.
    pub fn constraint(&self) -> Option<Box<dyn Constraint>> {
        Some(Box::new(self.constraint.clone()?))
    }
}
