//! The grammar around the schemas, in llguidance's Lark. `@NAME` is a schema and `<[ID]>` a token.

use serde_json::Value;
use ws_tokenizer::Tokenizer;

use crate::Tool;
use crate::harmony::Markers;
use crate::reply::{CALL_CLOSE, CALL_OPEN, Syntax, text_call_head};

/// The name of the answer's schema.
pub(super) const ANSWER: &str = "answer_schema";

/// The name of the schema for the tool at this index in [`ReplyShape::tools`].
pub(super) fn arguments_name(index: usize) -> String {
    format!("arguments_{index}")
}

/// What a reply may consist of.
pub(super) struct ReplyShape<'a> {
    /// The tools that may be called.
    pub tools: Vec<&'a Tool>,
    /// False for a plain completion, in which a first space would show.
    pub starts_text: bool,
    pub must_call: bool,
    /// Whether an answer is any text, rather than JSON.
    pub free_answer: bool,
}

impl ReplyShape<'_> {
    pub fn lark(&self, syntax: Syntax, tokenizer: &Tokenizer) -> String {
        let mut rules = match syntax {
            Syntax::Harmony(markers) => self.harmony(markers),
            Syntax::Tagged(rules) => self.tagged(rules.several, tokenizer),
            Syntax::Plain => vec![format!("start: {} @{ANSWER}", self.added_space(tokenizer))],
        };
        rules.push("TEXT: /(?s:.*)/\n".to_owned());
        rules.join("\n")
    }

    /// Reasoning is free; then comes the answer or one call.
    fn harmony(&self, markers: Markers) -> Vec<String> {
        let [start, channel, constrain, message, end] =
            [markers.start, markers.channel, markers.constrain, markers.message, markers.end]
                .map(|token| format!("<[{token}]>"));
        let optional_message = |name: &str| {
            format!(r#"({channel} "{name}" {message} TEXT {end} {start} "assistant")?"#)
        };
        let mut endings = Vec::new();
        let mut rules = vec![format!(r#"as_json: (" " {constrain}? | {constrain}) "json""#)];
        if !self.must_call {
            endings.push(if self.free_answer {
                format!(r#"{channel} "final" {message} TEXT"#)
            } else {
                format!(r#"{channel} "final" as_json? {message} @{ANSWER}"#)
            });
        }
        if !self.tools.is_empty() {
            // A preamble is content, so it can only stand where content is free.
            let has_preamble = self.free_answer && !self.must_call;
            endings.push(if has_preamble {
                optional_message("commentary") + " call"
            } else {
                "call".to_owned()
            });
            let calls = self.calls(|tool, arguments| {
                let to = format!("to=functions.{}", tool.name);
                let kind = if tool.takes_text() { "" } else { "as_json?" };
                let first = format!(r#"" {to}" {channel} "commentary""#);
                let last = format!(r#"{channel} "commentary {to}""#);
                format!("({first} | {last}) {kind} {message} @{arguments}")
            });
            rules.push(format!("call: {calls}"));
        }
        rules.push(format!("start: {} ({})", optional_message("analysis"), endings.join(" | ")));
        rules
    }

    /// Calls in tags, or else the answer.
    fn tagged(&self, several: bool, tokenizer: &Tokenizer) -> Vec<String> {
        let [open, close] = [CALL_OPEN, CALL_CLOSE].map(|tag| {
            tokenizer.special(tag).map_or_else(|| literal(tag), |token| format!("<[{token}]>"))
        });
        let more = if several { format!(r#"("\n" {open} call)?"#) } else { String::new() };
        let space = self.added_space(tokenizer);
        let calls = self.calls(|tool, arguments| {
            if tool.takes_text() {
                return format!("{} @{arguments} {close}?", literal(&text_call_head(&tool.name)));
            }
            let head = literal(&format!("\n{{\"name\": \"{}\", \"arguments\": ", tool.name));
            format!(r#"{head} @{arguments} "}}\n" {close} {more}"#)
        });
        let mut rules = vec![format!("call: {calls}")];
        if self.must_call {
            rules.push(format!("start: {space} {open} call"));
        } else if self.free_answer {
            // A lazy rule ends at the first tag, where a greedy one would take it for more text.
            let lazy = if tokenizer.special(CALL_OPEN).is_some() { "" } else { "[lazy]" };
            rules.push(format!("opening{lazy}: TEXT {open}"));
            rules.push("start: TEXT | opening call".to_owned());
        } else {
            rules.push(format!("start: {space} (@{ANSWER} | {open} call)"));
        }
        rules
    }

    /// One alternative for each tool, written from it and its schema's name.
    fn calls(&self, write: impl Fn(&Tool, &str) -> String) -> String {
        let tools = self.tools.iter().enumerate();
        let calls: Vec<String> =
            tools.map(|(index, tool)| write(tool, &arguments_name(index))).collect();
        calls.join(" | ")
    }

    /// SentencePiece starts a text with a space, which the reply does not show.
    fn added_space(&self, tokenizer: &Tokenizer) -> &'static str {
        if self.starts_text && tokenizer.adds_leading_space() { r#"" "?"# } else { "" }
    }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}
