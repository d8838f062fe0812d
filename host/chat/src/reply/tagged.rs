//! A reply in a template's format: reasoning, if the model has it, and then content and calls.

use ws_core::reply::Section;
use ws_tokenizer::Tokenizer;

use super::calls::{CallParser, CallRules};
use super::reasoning::{ReasoningParser, ReasoningRules};
use crate::deltas::Deltas;

/// What a reply may hold besides content.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TaggedRules {
    pub reasoning: Option<ReasoningRules>,
    pub calls: Option<CallRules>,
}

#[derive(Clone)]
pub(super) struct TaggedParser {
    pub reasoning: Option<ReasoningParser>,
    pub calls: Option<CallParser>,
}

impl TaggedParser {
    pub fn new(rules: TaggedRules, tokenizer: &Tokenizer) -> Self {
        Self {
            reasoning: rules.reasoning.map(|rules| ReasoningParser::new(rules, tokenizer)),
            calls: rules.calls.map(CallParser::new),
        }
    }

    pub fn text(&mut self, text: &str, out: &mut Deltas) {
        let rest = self.reasoning.as_mut().map(|reasoning| reasoning.text(text, out));
        self.answer(rest.as_deref().unwrap_or(text), out);
    }

    /// Whether this control token has a meaning here.
    pub fn takes(&self, marker: &[u8]) -> bool {
        self.turns_at(marker) || self.calls.as_ref().is_some_and(|calls| calls.takes(marker))
    }

    /// Acts on a control token that it [takes](Self::takes).
    pub fn marker(&mut self, marker: &[u8], out: &mut Deltas) {
        if self.turns_at(marker) {
            self.reasoning.iter_mut().for_each(ReasoningParser::turn);
        } else if let Some(calls) = &mut self.calls {
            self.reasoning.iter_mut().for_each(ReasoningParser::leave);
            calls.marker(marker, out);
        }
    }

    fn turns_at(&self, marker: &[u8]) -> bool {
        let in_call = self.calls.as_ref().is_some_and(|calls| calls.calls().1);
        !in_call && self.reasoning.as_ref().is_some_and(|reasoning| reasoning.turns_at(marker))
    }

    /// `ended` is false if the reply was cut short.
    pub fn finish(&mut self, ended: bool, out: &mut Deltas) {
        let rest = self.reasoning.as_mut().map(|reasoning| reasoning.finish(out));
        self.answer(&rest.unwrap_or_default(), out);
        if let Some(calls) = &mut self.calls {
            calls.finish(ended, out);
        }
    }

    /// Where text would go next.
    pub fn section(&self) -> Option<Section> {
        let answer = self.calls.as_ref().map_or(Some(Section::Content), CallParser::section);
        self.reasoning.as_ref().map_or(answer, |reasoning| reasoning.section(answer))
    }

    fn answer(&mut self, text: &str, out: &mut Deltas) {
        match &mut self.calls {
            Some(calls) => calls.text(text, out),
            None => out.text(Section::Content, text),
        }
    }
}
