//! The grammar around the schemas, in llguidance's Lark. `@NAME` is a schema and `<[ID]>` a token.

use serde_json::Value;
use ws_tokenizer::Tokenizer;

use crate::Tool;
use crate::harmony::Markers;
use crate::reply::{
    ARGUMENTS_MARKER, CALL_CLOSE, CALL_OPEN, CallFormat, CallRules, FUNCTION, GEMMA_CALL_CLOSE,
    GEMMA_CALL_HEAD, ID_MARKER, ReasoningRules, ReasoningStart, Syntax, TaggedRules,
    text_call_head,
};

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
            Syntax::Tagged(rules) => self.tagged(rules, tokenizer),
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

    /// Reasoning is free; then come calls, or else the answer.
    fn tagged(&self, syntax: TaggedRules, tokenizer: &Tokenizer) -> Vec<String> {
        let mut rules = Vec::new();
        let mut lead = self.added_space(tokenizer).to_owned();
        if let Some(ReasoningRules { tags, start }) = syntax.reasoning {
            rules.push(text_until("thought", tags.close, tokenizer));
            rules.push(r"GAP: /\n\n?/".to_owned());
            lead = match start {
                ReasoningStart::Optional => {
                    format!("{lead} ({} thought GAP?)?", marker(tags.open, tokenizer))
                }
                ReasoningStart::Opened => "thought GAP?".to_owned(),
                ReasoningStart::Closed => format!("{lead} GAP?"),
            };
        }
        let Some(calls) = syntax.calls else {
            rules.push(format!("start: {lead} @{ANSWER}"));
            return rules;
        };
        rules.extend(self.call_rules(calls, tokenizer));
        let opening = calls.format.opening();
        let open = match (calls.format, tokenizer.special("<|python_tag|>")) {
            (CallFormat::Bare, Some(token)) => format!("<[{token}]>?"),
            (CallFormat::Bare, None) => String::new(),
            _ => marker(opening, tokenizer),
        };
        let body = if self.must_call {
            format!("{open} call")
        } else if !self.free_answer {
            format!("@{ANSWER} | {open} call")
        } else if calls.format == CallFormat::Bare {
            rules.push(r"PROSE: /\s*([^{\s](?s:.*))?/".to_owned());
            format!("PROSE | {open} call")
        } else {
            rules.push(text_until("opening", opening, tokenizer));
            "TEXT | opening call".to_owned()
        };
        rules.push(format!("start: {lead} ({body})"));
        rules
    }

    /// Defines `call`: all that follows the marker which begins the calls.
    fn call_rules(&self, rules: CallRules, tokenizer: &Tokenizer) -> Vec<String> {
        let more = |lead: &str| if rules.several { format!("({lead})?") } else { String::new() };
        let head = |before: &str, tool: &Tool, key: &str| {
            literal(&format!("{before}{{\"name\": \"{}\", \"{key}\": ", tool.name))
        };
        let call_id = "ID: /[a-zA-Z0-9]{9}/".to_owned();
        match rules.format {
            CallFormat::Xml => {
                let [open, close] = [CALL_OPEN, CALL_CLOSE].map(|tag| marker(tag, tokenizer));
                let calls = self.calls(|tool, arguments| {
                    format!("{} @{arguments}", literal(&format!("\n{FUNCTION}{}>\n", tool.name)))
                });
                let more = more(&format!(r#""\n" {open} call"#));
                vec![format!(r#"call: ({calls}) "\n" {close} {more}"#)]
            }
            CallFormat::Gemma => {
                let [open, close] =
                    [rules.format.opening(), GEMMA_CALL_CLOSE].map(|name| marker(name, tokenizer));
                let calls = self.calls(|tool, arguments| {
                    format!("{} @{arguments}", literal(&format!("{GEMMA_CALL_HEAD}{}", tool.name)))
                });
                vec![format!("call: ({calls}) {close} {}", more(&format!("{open} call")))]
            }
            CallFormat::Tagged => {
                let [open, close] = [CALL_OPEN, CALL_CLOSE].map(|tag| marker(tag, tokenizer));
                let more = more(&format!(r#""\n" {open} call"#));
                let calls = self.calls(|tool, arguments| {
                    if tool.takes_text() {
                        let head = literal(&text_call_head(&tool.name));
                        return format!("{head} @{arguments} {close}?");
                    }
                    format!(
                        r#"{} @{arguments} "}}\n" {close} {more}"#,
                        head("\n", tool, "arguments")
                    )
                });
                vec![format!("call: {calls}")]
            }
            CallFormat::Bare => {
                let calls = self.calls(|tool, arguments| {
                    format!(r#"{} @{arguments} "}}""#, head("", tool, "parameters"))
                });
                vec![format!("call: {calls}")]
            }
            CallFormat::Listed => {
                let calls = self.calls(|tool, arguments| {
                    format!("{} @{arguments}", head("", tool, "arguments"))
                });
                let (id, more) = (literal(r#", "id": ""#), more(r#"", " item"#));
                let quote = literal("\"");
                vec![
                    format!(r#"call: {} "[" item "]""#, self.added_space(tokenizer)),
                    format!(r#"item: ({calls}) ({id} ID {quote})? "}}" {more}"#),
                    call_id,
                ]
            }
            CallFormat::Named { with_id } => {
                let [open, id, before] = [rules.format.opening(), ID_MARKER, ARGUMENTS_MARKER]
                    .map(|name| marker(name, tokenizer));
                let id = if with_id { format!("({id} ID)?") } else { String::new() };
                let calls = self.calls(|tool, arguments| {
                    format!("{} {id} {before} @{arguments}", literal(&tool.name))
                });
                vec![format!("call: ({calls}) {}", more(&format!("{open} call"))), call_id]
            }
        }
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

/// A tag as its control token, if it has one.
fn marker(tag: &str, tokenizer: &Tokenizer) -> String {
    tokenizer.special(tag).map_or_else(|| literal(tag), |token| format!("<[{token}]>"))
}

/// A rule for any text and then a tag. A lazy rule ends at the first tag, where a greedy one would
/// take it for more text.
fn text_until(name: &str, tag: &str, tokenizer: &Tokenizer) -> String {
    let lazy = if tokenizer.special(tag).is_some() { "" } else { "[lazy]" };
    format!("{name}{lazy}: TEXT {}", marker(tag, tokenizer))
}

/// Lark's strings are JSON's, except that DEL must be escaped.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}
