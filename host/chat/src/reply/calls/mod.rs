//! Finds calls in text, as it streams.

mod gemma;
mod json;
mod named;
mod values;
mod xml;

use std::mem::take;

use ws_core::reply::Section;

use self::gemma::GemmaScanner;
use self::json::JsonScanner;
use self::named::NamedScanner;
pub(crate) use self::values::Types;
pub(crate) use self::xml::{FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END};
use self::xml::{ParameterTypes, XmlScanner};
use crate::Tool;
use crate::deltas::Deltas;

pub(crate) const CALLS_MARKER: &str = "[TOOL_CALLS]";
pub(crate) const ID_MARKER: &str = "[CALL_ID]";
pub(crate) const ARGUMENTS_MARKER: &str = "[ARGS]";
pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";
pub(crate) const GEMMA_CALL_OPEN: &str = "<|tool_call>";
pub(crate) const GEMMA_CALL_CLOSE: &str = "<tool_call|>";
pub(crate) const GEMMA_CALL_HEAD: &str = "call:";
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

/// What comes between the opening tag and a tool's input, if that is text. The input runs to the end
/// of the turn, so it may hold any tag.
pub(crate) fn text_call_head(name: &str) -> String {
    format!("\n{{\"name\": \"{name}\", \"{TEXT_KEY}\":\n")
}

const TEXT_KEY: &str = "input";

/// How a call is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CallFormat {
    /// `<tool_call>{"name": F, "arguments": {...}}</tool_call>`
    #[default]
    Tagged,
    /// `<tool_call><function=F><parameter=P>...</parameter></function></tool_call>`
    Xml,
    /// `{"name": F, "parameters": {...}}`, at the start of the reply.
    Bare,
    /// `[TOOL_CALLS][{"name": F, "arguments": {...}}, ...]`
    Listed,
    /// `[TOOL_CALLS]F[ARGS]{...}`, or with `[CALL_ID]ID` after the name.
    Named { with_id: bool },
    /// `<|tool_call>call:F{P:<|"|>...<|"|>}<tool_call|>`, whose markers are only ever control tokens.
    Gemma,
}

impl CallFormat {
    /// The text that begins a reply's calls.
    pub fn opening(self) -> &'static str {
        match self {
            Self::Tagged | Self::Xml => CALL_OPEN,
            Self::Bare => "{",
            Self::Listed | Self::Named { .. } => CALLS_MARKER,
            Self::Gemma => GEMMA_CALL_OPEN,
        }
    }

    /// Whether a call's arguments are one JSON object.
    pub fn is_json(self) -> bool {
        !matches!(self, Self::Xml | Self::Gemma)
    }

    /// The text that may follow a call, and is not content.
    fn closing(self) -> &'static str {
        match self {
            Self::Tagged | Self::Xml => CALL_CLOSE,
            Self::Bare => ";",
            Self::Listed => "]",
            Self::Named { .. } | Self::Gemma => "",
        }
    }
}

/// Where calls may stand in a reply.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CallRules {
    pub format: CallFormat,
    /// If false, the turn ends where a second call opens.
    pub several: bool,
    /// Whether a call may follow content. False for a JSON answer, whose strings may contain a tag.
    pub after_text: bool,
    /// Whether any tool takes text.
    pub with_text: bool,
}

/// Splits text into content and calls. Whitespace around a call belongs to neither.
#[derive(Clone, Default)]
pub(super) struct CallParser {
    rules: CallRules,
    types: ParameterTypes,
    /// Whitespace that a call may follow.
    space: String,
    /// What may be the start of a tag.
    tag: String,
    open: Option<(Call, Scanner)>,
    calls: usize,
    wrote_text: bool,
    /// Whether only whitespace and closing tags have come since a call.
    after_call: bool,
    stopped: bool,
}

impl CallParser {
    pub fn new(rules: CallRules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// Takes the types of the tools' parameters, if the format leaves them out.
    pub fn learn_types(&mut self, tools: &[Tool]) {
        if self.rules.format == CallFormat::Xml {
            self.types = ParameterTypes::of(tools);
        }
    }

    /// Whether a control token of this name is to be read as text here.
    pub fn reads(&self, marker: &[u8]) -> bool {
        let names: &[&str] = match self.rules.format {
            CallFormat::Tagged | CallFormat::Xml => &[CALL_OPEN, CALL_CLOSE],
            CallFormat::Bare | CallFormat::Gemma => &[],
            CallFormat::Named { .. } if self.open.is_some() => &[ID_MARKER, ARGUMENTS_MARKER],
            CallFormat::Listed | CallFormat::Named { .. } => &[CALLS_MARKER],
        };
        names.iter().any(|name| name.as_bytes() == marker)
    }

    /// Whether this control token, which no text can stand for, has a meaning here.
    pub fn takes(&self, marker: &[u8]) -> bool {
        let is = |name: &str| name.as_bytes() == marker;
        self.rules.format == CallFormat::Gemma
            && match self.open {
                Some(_) => is(GEMMA_CALL_OPEN) || is(GEMMA_CALL_CLOSE) || is(GEMMA_QUOTE),
                None => is(GEMMA_CALL_OPEN) && (self.rules.after_text || !self.wrote_text),
            }
    }

    /// Acts on a control token that it [takes](Self::takes).
    pub fn marker(&mut self, marker: &[u8], out: &mut Deltas) {
        if let Some((call, Scanner::Gemma(scanner))) = &mut self.open
            && marker == GEMMA_QUOTE.as_bytes()
        {
            return scanner.quote(call, out);
        }
        self.close(out);
        if marker == GEMMA_CALL_OPEN.as_bytes() {
            self.open_call(out);
        }
    }

    pub fn text(&mut self, text: &str, out: &mut Deltas) {
        for character in text.chars() {
            if !self.stopped {
                self.character(character, out);
            }
        }
    }

    /// `ended` is false if the reply was cut short; a call with no name yet is then dropped.
    pub fn finish(&mut self, ended: bool, out: &mut Deltas) {
        // An object that is cut short before it shows itself a call may as well be an answer.
        let may_be_answer = self.rules.format == CallFormat::Bare
            && self.open.as_ref().is_some_and(|(call, _)| !call.named);
        if ended || may_be_answer {
            self.close(out);
        }
        if self.open.is_none() && !self.after_call {
            self.release(out);
        }
    }

    /// Where text would go next.
    pub fn section(&self) -> Option<Section> {
        match &self.open {
            Some((call, _)) => call.streaming.then_some(Section::Call(call.index)),
            None => (self.tag.is_empty() && !self.after_call).then_some(Section::Content),
        }
    }

    /// How many calls are finished, and whether another may be open.
    pub fn calls(&self) -> (usize, bool) {
        (self.calls, self.open.is_some())
    }

    pub fn stopped(&self) -> bool {
        self.stopped
    }

    fn character(&mut self, character: char, out: &mut Deltas) {
        let format = self.rules.format;
        if let Some((call, scanner)) = &mut self.open {
            let progress = match scanner {
                _ if format == CallFormat::Listed
                    && character == '['
                    && call.raw.trim_start().is_empty() =>
                {
                    Progress::Open
                }
                Scanner::Json(scanner) => scanner.push(call, character, out),
                Scanner::Named(scanner) => scanner.push(call, character, out),
                Scanner::Xml(scanner) => scanner.push(call, character, out),
                Scanner::Gemma(scanner) => scanner.push(call, character, out),
            };
            match progress {
                Progress::Open => return,
                Progress::Closed => return self.close(out),
                Progress::Rejected => self.close(out),
            }
        }
        if self.tag.is_empty() && character.is_whitespace() {
            return self.space.push(character);
        }
        self.tag.push(character);
        let may_open = (self.rules.after_text || !self.wrote_text) && format != CallFormat::Gemma;
        let (opening, closing) = (format.opening(), format.closing());
        let is_next_item = format == CallFormat::Listed && self.after_call && self.tag == ",";
        if is_next_item || (may_open && self.tag == opening) {
            self.open_call(out);
        } else if self.after_call && self.tag == closing {
            self.tag.clear();
        } else if !((may_open && opening.starts_with(&self.tag))
            || (self.after_call && closing.starts_with(&self.tag)))
        {
            if self.tag.len() == character.len_utf8() {
                return self.release(out);
            }
            // The character that broke this tag may begin another.
            self.tag.pop();
            self.release(out);
            self.character(character, out);
        }
    }

    fn open_call(&mut self, out: &mut Deltas) {
        self.tag.clear();
        self.stopped = self.calls > 0 && !self.rules.several;
        let scanner = match self.rules.format {
            CallFormat::Xml => Scanner::Xml(XmlScanner::new(self.types.clone())),
            CallFormat::Named { .. } => Scanner::Named(NamedScanner::default()),
            CallFormat::Gemma => Scanner::Gemma(GemmaScanner::default()),
            _ => Scanner::Json(JsonScanner::new(self.rules)),
        };
        let call = Call { index: self.calls, ..Call::default() };
        self.open = (!self.stopped).then_some((call, scanner));
        if self.rules.format == CallFormat::Bare && !self.stopped {
            self.character('{', out);
        }
    }

    /// Emits the held whitespace and partial tag as content.
    fn release(&mut self, out: &mut Deltas) {
        let space = take(&mut self.space);
        if self.wrote_text || !self.after_call {
            out.text(Section::Content, &space);
        }
        out.text(Section::Content, &take(&mut self.tag));
        self.wrote_text = true;
        self.after_call = false;
    }

    fn close(&mut self, out: &mut Deltas) {
        let Some((call, scanner)) = self.open.take() else { return };
        match scanner {
            Scanner::Json(scanner) => scanner.close(&call, out),
            Scanner::Named(_) => {}
            Scanner::Xml(mut scanner) => scanner.close(&call, out),
            Scanner::Gemma(mut scanner) => scanner.close(&call, out),
        }
        if call.named {
            if !call.sent_arguments {
                out.text(Section::Call(call.index), "{}");
            }
            self.calls += 1;
            self.space.clear();
            self.after_call = true;
        } else {
            self.tag = match self.rules.format {
                CallFormat::Tagged | CallFormat::Xml => format!("{CALL_OPEN}{}", call.raw),
                _ => call.raw,
            };
            self.release(out);
        }
    }
}

enum Progress {
    Open,
    /// The character ended the call.
    Closed,
    /// The character cannot be part of the call, and was not taken.
    Rejected,
}

/// What is known of the call that is being read.
#[derive(Clone, Default)]
struct Call {
    index: usize,
    /// The text so far. Streamed arguments are left out, so that checkpoints do not copy them.
    raw: String,
    named: bool,
    streaming: bool,
    sent_arguments: bool,
}

#[derive(Clone)]
enum Scanner {
    Json(JsonScanner),
    Named(NamedScanner),
    Xml(XmlScanner),
    Gemma(GemmaScanner),
}
