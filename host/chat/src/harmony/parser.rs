//! Sorts a Harmony reply by channel. A malformed header costs at most its own message.

use std::mem::take;

use ws_core::Token;
use ws_core::reply::Section;

use super::Markers;
use super::header::Header;
use crate::deltas::Deltas;

/// Text longer than this is a body whose `<|message|>` is missing.
pub(super) const MAX_HEADER_BYTES: usize = 256;

/// Parses a Harmony reply. It starts inside the first header, where the prompt ends.
#[derive(Clone, Default)]
pub(crate) struct HarmonyParser {
    markers: Markers,
    /// Where the current body goes; none within a header.
    section: Option<Section>,
    body_is_empty: bool,
    header: String,
    /// Whether a marker has confirmed that `header` is a header. Until then it may be plain text.
    marked: bool,
    /// Whether the reply has had any marker.
    ever_marked: bool,
    wrote_reasoning: bool,
    wrote_content: bool,
    calls: usize,
}

impl HarmonyParser {
    pub fn new(markers: Markers) -> Self {
        Self { markers, body_is_empty: true, ..Self::default() }
    }

    pub fn section(&self) -> Option<Section> {
        self.section
    }

    /// How many calls are finished, and whether another is open or its header has begun.
    pub fn calls(&self) -> (usize, bool) {
        let is_open = matches!(self.section, Some(Section::Call(_)));
        (self.calls - usize::from(is_open), is_open || self.header.contains("to="))
    }

    pub fn text(&mut self, text: &str, out: &mut Deltas) {
        if self.section.is_some() {
            return self.write(text, out);
        }
        self.header.push_str(text);
        let too_long = self.header.len() > MAX_HEADER_BYTES;
        if self.marked && too_long {
            self.recover_body(out);
        } else if too_long || !Header::leading(&self.header).may_continue() {
            self.treat_header_as_text(out);
        }
    }

    /// Emits the pending header as content, if no marker has confirmed that it is a header.
    pub fn treat_header_as_text(&mut self, out: &mut Deltas) {
        if self.section.is_none() && !self.marked {
            let text = take(&mut self.header);
            self.open(&Header::default(), out);
            self.write(&text, out);
        }
    }

    /// Takes a control token that does not end the turn.
    pub fn marker(&mut self, token: Token, out: &mut Deltas) {
        let Markers { start, channel, constrain, message, end, .. } = self.markers;
        let in_header = self.section.is_none();
        if token == start || token == end {
            // A header that ends here is noise, unless text follows a known channel.
            let header = Header::leading(&self.header);
            if header.channel.is_some() && !header.rest.is_empty() {
                self.recover_body(out);
            }
            self.close(out);
            self.marked = token == start;
        } else if token == channel || (token == constrain && in_header) {
            if !in_header {
                self.close(out);
            }
            self.marked = true;
            self.text(" ", out);
        } else if token == message && in_header {
            let text = take(&mut self.header);
            self.open(&Header::whole(&text), out);
        } else {
            return;
        }
        self.ever_marked = true;
    }

    /// `ended` is false if the reply was cut short.
    pub fn finish(&mut self, ended: bool, out: &mut Deltas) {
        if self.section.is_none() {
            let header = Header::leading(&self.header);
            if !self.ever_marked && header.function.is_none() {
                self.treat_header_as_text(out);
            } else if ended || !header.may_continue() {
                self.recover_body(out);
            }
        }
        if ended {
            self.close(out);
            self.marked = false;
        }
    }

    /// Opens the body that follows a header's words with no `<|message|>` between.
    fn recover_body(&mut self, out: &mut Deltas) {
        let text = take(&mut self.header);
        let header = Header::leading(&text);
        self.open(&header, out);
        self.write(header.rest, out);
    }

    fn open(&mut self, header: &Header<'_>, out: &mut Deltas) {
        self.body_is_empty = true;
        self.section = Some(match (header.function, header.channel) {
            (Some(name), _) => {
                out.call(self.calls, name.to_owned());
                self.calls += 1;
                Section::Call(self.calls - 1)
            }
            (None, Some("analysis")) => Section::Reasoning,
            (None, _) if header.is_to_built_in => Section::Reasoning,
            // The answer, a preamble, or text on no known channel.
            (None, _) => Section::Content,
        });
    }

    fn write(&mut self, text: &str, out: &mut Deltas) {
        let Some(section) = self.section.filter(|_| !text.is_empty()) else { return };
        let wrote_before = match section {
            Section::Reasoning => std::mem::replace(&mut self.wrote_reasoning, true),
            Section::Content => std::mem::replace(&mut self.wrote_content, true),
            Section::Call(_) => false,
        };
        // A line break separates two messages of the same section.
        if take(&mut self.body_is_empty) && wrote_before {
            out.text(section, "\n");
        }
        out.text(section, text);
    }

    fn close(&mut self, out: &mut Deltas) {
        if self.body_is_empty && matches!(self.section, Some(Section::Call(_))) {
            self.write("{}", out);
        }
        self.section = None;
        self.header.clear();
    }
}
