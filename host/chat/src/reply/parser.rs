//! Joins the stages that a token passes: UTF-8, the model's format, stop strings.

use std::sync::Arc;

use ws_core::Token;
use ws_core::reply::{Delta, Place, Section};
use ws_tokenizer::Tokenizer;

use super::Reply;
use super::calls::CallParser;
use super::reasoning::ReasoningParser;
use super::stops::StopMatcher;
use super::tagged::{TaggedParser, TaggedRules};
use super::utf8::Utf8Decoder;
use crate::Tool;
use crate::deltas::Deltas;
use crate::harmony::{HarmonyParser, Markers};

/// How a reply is written.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Syntax {
    /// All of it is content.
    Plain,
    /// Content, with reasoning and calls marked in it.
    Tagged(TaggedRules),
    /// Messages on channels.
    Harmony(Markers),
}

impl Syntax {
    pub fn stop_tokens(self, tokenizer: &Tokenizer) -> Vec<Token> {
        let mut tokens = tokenizer.stop_tokens().to_vec();
        if let Self::Harmony(markers) = self {
            // `<|end|>` closes one message of several.
            tokens.retain(|token| ![markers.end, markers.call, markers.done].contains(token));
            tokens.extend([markers.done, markers.call]);
        }
        tokens
    }
}

#[derive(Clone)]
enum SectionParser {
    Plain,
    Tagged(Box<TaggedParser>),
    Harmony(HarmonyParser),
}

impl SectionParser {
    fn text(&mut self, text: &str, out: &mut Deltas) {
        match self {
            Self::Plain => out.text(Section::Content, text),
            Self::Tagged(parser) => parser.text(text, out),
            Self::Harmony(parser) => parser.text(text, out),
        }
    }

    fn calls(&self) -> Option<&CallParser> {
        if let Self::Tagged(parser) = self { parser.calls.as_ref() } else { None }
    }

    fn reasoning(&self) -> Option<&ReasoningParser> {
        if let Self::Tagged(parser) = self { parser.reasoning.as_ref() } else { None }
    }

    fn section(&self) -> Option<Section> {
        match self {
            Self::Plain => Some(Section::Content),
            Self::Tagged(parser) => parser.section(),
            Self::Harmony(parser) => parser.section(),
        }
    }
}

/// Reads one choice's tokens. No sequence of tokens is an error, and no control token is shown.
#[derive(Clone)]
pub struct ReplyParser {
    tokenizer: Arc<Tokenizer>,
    stop_tokens: Vec<Token>,
    utf8: Utf8Decoder,
    sections: SectionParser,
    stops: StopMatcher,
    /// Whether the next text may start with the space that SentencePiece adds.
    at_added_space: bool,
    last: Option<Section>,
    pub(super) reply: Reply,
}

/// What a token can change in a [`ReplyParser`]. Its size does not grow with the reply.
#[derive(Clone)]
pub(super) struct Checkpoint {
    utf8: Utf8Decoder,
    sections: SectionParser,
    stops: StopMatcher,
    at_added_space: bool,
    /// The lengths of the reasoning, the content, the list of calls and the last call's arguments.
    lengths: [usize; 4],
}

impl ReplyParser {
    /// `starts_text` is false if the reply continues text.
    pub(crate) fn new(
        tokenizer: Arc<Tokenizer>,
        syntax: Syntax,
        stops: &[String],
        starts_text: bool,
    ) -> Self {
        Self {
            stop_tokens: syntax.stop_tokens(&tokenizer),
            at_added_space: starts_text && tokenizer.adds_leading_space(),
            utf8: Utf8Decoder::default(),
            sections: match syntax {
                Syntax::Plain => SectionParser::Plain,
                Syntax::Tagged(rules) => {
                    SectionParser::Tagged(Box::new(TaggedParser::new(rules, &tokenizer)))
                }
                Syntax::Harmony(markers) => SectionParser::Harmony(HarmonyParser::new(markers)),
            },
            tokenizer,
            stops: StopMatcher::new(stops),
            last: None,
            reply: Reply::default(),
        }
    }

    /// For a format whose calls do not show the types of their arguments.
    pub(crate) fn learn_types(&mut self, tools: &[Tool]) {
        if let SectionParser::Tagged(parser) = &mut self.sections
            && let Some(calls) = &mut parser.calls
        {
            calls.learn_types(tools);
        }
    }

    /// For a prompt that ends inside the answer.
    pub(crate) fn start_in_content(&mut self) {
        if let SectionParser::Harmony(parser) = &mut self.sections {
            parser.treat_header_as_text(&mut Deltas::default());
        }
    }

    /// Takes the next token, one that ends the turn included. Tokens are ignored once
    /// [`Self::stopped`] is true.
    pub fn push(&mut self, token: Token) -> Vec<Delta> {
        self.last = None;
        if self.stopped() {
            return Vec::new();
        }
        if self.stop_tokens.contains(&token) {
            return self.close(true);
        }
        let mut out = Deltas::default();
        let mut bytes = self.tokenizer.bytes(token);
        let is_tag = self.sections.calls().is_some_and(|calls| calls.reads(bytes));
        if is_tag || !self.tokenizer.is_special(token) {
            if !bytes.is_empty() && std::mem::take(&mut self.at_added_space) {
                bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
            }
            if let SectionParser::Harmony(parser) = &mut self.sections
                && !bytes.is_ascii()
            {
                parser.treat_header_as_text(&mut out);
            }
            self.sections.text(&self.utf8.push(bytes), &mut out);
            // A token such as `.<` is content, though it ends in what may be a tag.
            let wrote = match out.0.last() {
                Some(Delta::Reasoning(_)) if self.sections.reasoning().is_some() => {
                    Some(Section::Reasoning)
                }
                Some(Delta::Content(_)) => Some(Section::Content),
                Some(&Delta::CallArguments { index, .. }) => Some(Section::Call(index)),
                _ => None,
            };
            let is_in_gap = self.sections.reasoning().is_some_and(ReasoningParser::is_in_gap);
            self.last = self.sections.section().filter(|_| !is_in_gap).or(wrote);
        } else if let SectionParser::Harmony(parser) = &mut self.sections {
            parser.text(&self.utf8.flush(), &mut out);
            parser.marker(token, &mut out);
        } else if let SectionParser::Tagged(parser) = &mut self.sections
            && parser.takes(bytes)
        {
            parser.text(&self.utf8.flush(), &mut out);
            parser.marker(bytes, &mut out);
            if let Some(&Delta::CallArguments { index, .. }) = out.0.last() {
                self.last = Some(Section::Call(index));
            }
        }
        self.publish(out, false)
    }

    /// Flushes the text that was held back. Call it once the turn has ended, for whatever reason.
    pub fn finish(&mut self) -> Vec<Delta> {
        self.close(false)
    }

    /// Whether the reply's text has ended the turn: a stop string matched, or a second call opened
    /// where only one is allowed.
    pub fn stopped(&self) -> bool {
        self.stop_string().is_some() || self.sections.calls().is_some_and(CallParser::stopped)
    }

    /// The stop string that has ended the turn.
    pub fn stop_string(&self) -> Option<&str> {
        self.stops.matched()
    }

    /// The part of the reply that the last token belonged to, even if its text is still held back.
    pub fn last_section(&self) -> Option<Section> {
        self.last
    }

    pub(super) fn place(&self) -> Place {
        Place { token: self.last, next: self.sections.section() }
    }

    /// How many of the reply's calls are finished, and whether another may be open.
    pub(super) fn calls(&self) -> (usize, bool) {
        let (finished, is_open) = match &self.sections {
            SectionParser::Plain => (0, false),
            SectionParser::Tagged(parser) => {
                parser.calls.as_ref().map_or((0, false), CallParser::calls)
            }
            SectionParser::Harmony(parser) => parser.calls(),
        };
        // A call that follows a stop string is not part of the reply.
        (finished.min(self.reply.calls.len()), is_open)
    }

    /// The sum of the deltas so far.
    pub fn reply(&self) -> &Reply {
        &self.reply
    }

    pub(crate) fn stop_tokens(&self) -> &[Token] {
        &self.stop_tokens
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        let Reply { reasoning, content, calls } = &self.reply;
        let arguments = calls.last().map_or(0, |call| call.arguments.len());
        Checkpoint {
            utf8: self.utf8.clone(),
            sections: self.sections.clone(),
            stops: self.stops.clone(),
            at_added_space: self.at_added_space,
            lengths: [reasoning.len(), content.len(), calls.len(), arguments],
        }
    }

    pub(super) fn restore(&mut self, checkpoint: Checkpoint) {
        let Checkpoint { utf8, sections, stops, at_added_space, lengths } = checkpoint;
        (self.utf8, self.sections, self.stops) = (utf8, sections, stops);
        self.at_added_space = at_added_space;
        let [reasoning, content, calls, arguments] = lengths;
        self.reply.reasoning.truncate(reasoning);
        self.reply.content.truncate(content);
        self.reply.calls.truncate(calls);
        self.reply.calls.last_mut().into_iter().for_each(|call| call.arguments.truncate(arguments));
    }

    /// `ended` is true if the model chose to stop.
    fn close(&mut self, ended: bool) -> Vec<Delta> {
        if self.stops.matched().is_some() {
            return Vec::new();
        }
        let mut out = Deltas::default();
        self.sections.text(&self.utf8.flush(), &mut out);
        match &mut self.sections {
            SectionParser::Plain => {}
            SectionParser::Tagged(parser) => parser.finish(ended, &mut out),
            SectionParser::Harmony(parser) => parser.finish(ended, &mut out),
        }
        self.publish(out, true)
    }

    /// Passes content through the stop strings, and records the rest.
    fn publish(&mut self, deltas: Deltas, last: bool) -> Vec<Delta> {
        let mut out = Deltas::default();
        for delta in deltas.0 {
            match delta {
                _ if self.stops.matched().is_some() => break,
                Delta::Content(text) => out.text(Section::Content, &self.stops.push(&text)),
                Delta::CallStart { index, name } => {
                    out.text(Section::Content, &self.stops.flush());
                    out.call(index, name);
                }
                other => out.0.push(other),
            }
        }
        if last {
            out.text(Section::Content, &self.stops.flush());
        }
        for delta in &out.0 {
            self.reply.apply(delta);
        }
        out.0
    }
}
