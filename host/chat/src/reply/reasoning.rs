//! Finds the reasoning that stands between tags at the start of a reply.

use std::mem::take;

use ws_core::reply::Section;
use ws_tokenizer::Tokenizer;

use crate::deltas::Deltas;

/// The tags around a model's reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
    /// The name that follows `open`, if reasoning is a channel. A channel may open again later.
    pub channel: Option<&'static str>,
}

impl ReasoningTags {
    /// All that comes before the reasoning itself.
    pub fn opening(self) -> String {
        [self.open, self.channel.unwrap_or_default()].concat()
    }
}

/// Where a prompt leaves the reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReasoningStart {
    /// The model may open it.
    Optional,
    Opened,
    Closed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ReasoningRules {
    pub tags: ReasoningTags,
    pub start: ReasoningStart,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Before,
    /// In the name of the channel.
    Channel,
    Inside,
    /// In the line breaks between the reasoning and the answer.
    Gap,
    Answer,
}

/// Emits reasoning without the whitespace around it, and passes on the rest of the reply.
#[derive(Clone)]
pub(super) struct ReasoningParser {
    tags: ReasoningTags,
    /// The tags that are spelt in text. One that has a control token is only that token, as it is
    /// in a grammar.
    spelt_open: Option<&'static str>,
    spelt_close: Option<&'static str>,
    stage: Stage,
    /// Whitespace that a tag may follow.
    space: String,
    /// What may be the start of a tag.
    tag: String,
    wrote: bool,
}

impl ReasoningParser {
    pub fn new(ReasoningRules { tags, start }: ReasoningRules, tokenizer: &Tokenizer) -> Self {
        let spelt = |tag: &'static str| tokenizer.special(tag).is_none().then_some(tag);
        Self {
            tags,
            spelt_open: spelt(tags.open),
            spelt_close: spelt(tags.close),
            stage: match start {
                ReasoningStart::Optional => Stage::Before,
                ReasoningStart::Opened => Stage::Inside,
                ReasoningStart::Closed => Stage::Gap,
            },
            space: String::new(),
            tag: String::new(),
            wrote: false,
        }
    }

    /// Returns the part of the text that follows the reasoning.
    pub fn text(&mut self, text: &str, out: &mut Deltas) -> String {
        let mut answer = String::new();
        for character in text.chars() {
            match self.stage {
                Stage::Answer => answer.push(character),
                Stage::Channel => self.in_name(character, out),
                Stage::Inside => self.inside(character, out),
                Stage::Gap if character == '\n' && self.space.is_empty() && self.tag.is_empty() => {
                }
                Stage::Before | Stage::Gap => self.outside(character, &mut answer),
            }
        }
        answer
    }

    /// Whether this control token opens or closes the reasoning here.
    pub fn turns_at(&self, marker: &[u8]) -> bool {
        match self.stage {
            Stage::Before | Stage::Gap => marker == self.tags.open.as_bytes(),
            Stage::Channel | Stage::Inside => marker == self.tags.close.as_bytes(),
            Stage::Answer => self.tags.channel.is_some() && marker == self.tags.open.as_bytes(),
        }
    }

    /// Passes a tag.
    pub fn turn(&mut self) {
        self.enter(match self.tags.channel {
            _ if self.is_inside() => Stage::Gap,
            Some(_) => Stage::Channel,
            None => Stage::Inside,
        });
    }

    /// Ends any reasoning, because a call has begun.
    pub fn leave(&mut self) {
        self.enter(Stage::Answer);
    }

    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        self.space.clear();
        self.tag.clear();
    }

    fn is_inside(&self) -> bool {
        matches!(self.stage, Stage::Channel | Stage::Inside)
    }

    /// Returns the text that was held back, unless that is reasoning.
    pub fn finish(&mut self, out: &mut Deltas) -> String {
        if !self.is_inside() {
            return take(&mut self.space) + &take(&mut self.tag);
        }
        if self.stage == Stage::Inside && !self.tag.is_empty() {
            self.release(out);
        }
        String::new()
    }

    /// Where text would go next, given where it would go in the answer.
    pub fn section(&self, answer: Option<Section>) -> Option<Section> {
        let section = if self.is_inside() { Some(Section::Reasoning) } else { answer };
        section.filter(|_| self.tag.is_empty())
    }

    pub fn is_in_gap(&self) -> bool {
        self.stage == Stage::Gap
    }

    fn outside(&mut self, character: char, answer: &mut String) {
        if self.tag.is_empty() && character.is_whitespace() {
            return self.space.push(character);
        }
        self.tag.push(character);
        match self.spelt_open {
            Some(open) if open == self.tag => self.turn(),
            Some(open) if open.starts_with(&self.tag) => {}
            _ => {
                answer.push_str(&take(&mut self.space));
                answer.push_str(&take(&mut self.tag));
                self.stage = Stage::Answer;
            }
        }
    }

    fn in_name(&mut self, character: char, out: &mut Deltas) {
        self.tag.push(character);
        let name = self.tags.channel.unwrap_or_default();
        if self.tag == name {
            self.enter(Stage::Inside);
        } else if !name.starts_with(&self.tag) {
            let text = take(&mut self.tag);
            self.enter(Stage::Inside);
            text.chars().for_each(|character| self.inside(character, out));
        }
    }

    fn inside(&mut self, character: char, out: &mut Deltas) {
        if self.tag.is_empty() && character.is_whitespace() {
            return self.space.push(character);
        }
        self.tag.push(character);
        match self.spelt_close {
            Some(close) if close == self.tag => self.turn(),
            Some(close) if close.starts_with(&self.tag) => {}
            _ if self.tag.len() == character.len_utf8() => self.release(out),
            _ => {
                // The character that broke this tag may begin another.
                self.tag.pop();
                self.release(out);
                self.inside(character, out);
            }
        }
    }

    fn release(&mut self, out: &mut Deltas) {
        let space = take(&mut self.space);
        if self.wrote {
            out.text(Section::Reasoning, &space);
        }
        out.text(Section::Reasoning, &take(&mut self.tag));
        self.wrote = true;
    }
}
