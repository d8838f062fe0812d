//! A request that is ready for the engine.

use ws_core::Token;
use ws_core::policy::{Constraint, Transcript};

use crate::ReplyParser;
use crate::grammar::ReplyConstraint;
use crate::reply::ReplyTranscript;

/// A prompt, and the means to read any number of replies to it.
pub struct Prepared {
    pub(crate) prompt: Vec<Token>,
    pub(crate) recall_at: usize,
    /// Has read nothing; each choice gets a copy.
    pub(crate) parser: ReplyParser,
    /// Likewise.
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

    /// A fresh transcript for one choice. It ends the turn where [`ReplyParser::stopped`] would.
    pub fn transcript(&self) -> Box<dyn Transcript> {
        Box::new(ReplyTranscript::new(self.parser()))
    }

    /// A fresh constraint for one choice, if the reply has a required format.
    pub fn constraint(&self) -> Option<Box<dyn Constraint>> {
        Some(Box::new(self.constraint.clone()?))
    }
}
