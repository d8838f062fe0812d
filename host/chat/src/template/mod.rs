//! Prompts from the model's own Jinja template.

mod dialect;
mod generic;
mod history;
mod jinja;
mod markup;
mod pyjson;
mod pystr;

use std::sync::Arc;

use serde_json::{Value, json};
use ws_core::Token;
use ws_core::files::json::mend_surrogates;
use ws_core::reply::ReasoningMarkup;
use ws_tokenizer::{ShouldContinue, Tokenizer};

use self::dialect::Dialect;
use self::jinja::Jinja;
use self::markup::Markup;
use crate::reply::{CallFormat, CallRules, ReasoningRules, Syntax, TaggedRules};
use crate::{Conversation, Error, Message, ResponseFormat, Role, Tool, ToolCall};

/// Marks where a message that is continued ends. The space shows whether the template trims it.
const CONTINUE_HERE: &str = "CONTINUE_FROM_HERE ";

type Mend = fn(&[Message]) -> Vec<Message>;

/// Changes to a history that a template refuses. Each is made on top of those before it.
const MENDS: [Mend; 2] = [history::with_leading_instructions, history::with_alternating_roles];

/// How a conversation is put to the template.
#[derive(Clone, Copy)]
struct Plan {
    /// None if tools and calls become plain text.
    calls: Option<CallFormat>,
    /// How many of [`MENDS`] the template has demanded.
    mends: usize,
}

pub(crate) struct Template {
    tokenizer: Arc<Tokenizer>,
    jinja: Jinja,
    markup: Markup,
    dialect: Dialect,
    pub reasoning: Option<Arc<ReasoningMarkup>>,
    /// Some templates drop or refuse a system message.
    supports_system: bool,
}

impl Template {
    pub fn new(tokenizer: Arc<Tokenizer>, date: Option<String>) -> Result<Self, Error> {
        let source = tokenizer.chat_template().ok_or_else(|| {
            Error::new("model", "this model has no chat template; use /v1/completions")
        })?;
        let dialect = Dialect::of(source, &tokenizer);
        let jinja = Jinja::new(&dialect::with_single_braces(source), &tokenizer, date.as_deref())
            .map_err(|error| {
            Error::new("model", format!("this model's chat template does not compile: {error}"))
        })?;
        let probe =
            json!([{"role": "system", "content": "PROBE"}, {"role": "user", "content": "?"}]);
        let supports_system = jinja
            .render(probe, Value::Null, json!({}), true)
            .is_ok_and(|text| text.contains("PROBE"));
        let markup = Markup::new(tokenizer.specials());
        let mut template =
            Self { tokenizer, jinja, markup, dialect, reasoning: None, supports_system };
        if let Some(tags) = template.dialect.reasoning {
            let messages = vec![Message::new(Role::User, "?")];
            let usual =
                template.render(&Conversation { messages, ..Conversation::default() }, &|_| true);
            let (prompt, _) = usual.unwrap_or_default();
            let start = dialect::reasoning_start(tags, &prompt, &template.tokenizer);
            let markup = dialect::reasoning_markup(tags, start, &template.tokenizer);
            template.reasoning =
                Some(Arc::new(markup.map_err(|error| Error::new("model", error))?));
        }
        Ok(template)
    }

    /// The prompt, and the index in it of the last turn's content.
    pub fn render(
        &self,
        conversation: &Conversation,
        proceed: ShouldContinue<'_>,
    ) -> Result<(Vec<Token>, Option<usize>), Error> {
        let mut plan = Plan { calls: self.dialect.native_calls(conversation), mends: 0 };
        let text = self.text(conversation, &mut plan)?;
        let tokens = self.markup.encode(&text, &self.tokenizer, proceed)?;
        if tokens.is_empty() {
            return Err(Error::new("messages", "the model's chat template made nothing of them"));
        }
        let last_turn_at = self
            .text_from_last_turn(conversation, plan, &text)
            .map(|tail| start_of_tail(&tokens, &markup::unescape(tail), &self.tokenizer));
        Ok((tokens, last_turn_at))
    }

    /// The template's output, with the client's text still escaped.
    fn text(&self, conversation: &Conversation, plan: &mut Plan) -> Result<String, Error> {
        let given = self.messages(conversation, plan.calls);
        let mut messages = MENDS[..plan.mends].iter().fold(given, |messages, mend| mend(&messages));
        let mut text = self.fill(conversation, plan.calls, &messages);
        // A history is changed no more than the template demands.
        while text.is_err() && plan.mends < MENDS.len() {
            let mended = MENDS[plan.mends](&messages);
            plan.mends += 1;
            if mended != messages {
                messages = mended;
                text = self.fill(conversation, plan.calls, &messages);
            }
        }
        let text = text.map_err(|error| {
            let cause = markup::unescape(&error.to_string());
            Error::new("messages", format!("the model's chat template refused them: {cause}"))
        })?;
        if !conversation.continues {
            let missing = self.dialect.missing_turn(&text);
            return Ok(text + missing);
        }
        let (kept, rest) = text.rsplit_once(CONTINUE_HERE.trim_end()).ok_or_else(|| {
            Error::new(
                "continue_final_message",
                "the model's chat template leaves that message out",
            )
        })?;
        Ok(if rest.starts_with(' ') { kept } else { kept.trim_end() }.to_owned())
    }

    /// The messages, with calls and reasoning where this template looks for them.
    fn messages(&self, conversation: &Conversation, calls: Option<CallFormat>) -> Vec<Message> {
        let given = || conversation.messages.clone();
        let mut messages = match calls {
            None => generic::rewrite(conversation, self.supports_system),
            Some(CallFormat::Tagged | CallFormat::Xml) => given(),
            Some(CallFormat::Gemma) => history::with_stray_results_as_text(given()),
            Some(CallFormat::Bare) => history::with_single_calls(given()),
            Some(CallFormat::Listed | CallFormat::Named { .. }) => history::with_short_ids(given()),
        };
        if let Some(tags) = self.dialect.reasoning {
            for message in &mut messages {
                history::separate_reasoning(message, tags);
            }
        }
        if let Some(last) = messages.last_mut().filter(|_| conversation.continues) {
            last.content.push_str(CONTINUE_HERE);
        }
        messages
    }

    fn fill(
        &self,
        conversation: &Conversation,
        calls: Option<CallFormat>,
        messages: &[Message],
    ) -> Result<String, minijinja::Error> {
        let offered = conversation.offered_tools();
        let tools: Value = if offered.is_empty() || calls.is_none() {
            Value::Null
        } else {
            offered.iter().map(tool_json).collect()
        };
        let mut variables = conversation.template_variables.clone();
        if let Some(thinks) = self.dialect.thinks(conversation.reasoning_effort) {
            variables.entry("enable_thinking").or_insert(Value::Bool(thinks));
        }
        let [tools, variables] =
            [tools, variables.into()].map(|value| self.markup.escape_json(value));
        let messages: Value = messages.iter().map(|message| self.message_json(message)).collect();
        self.jinja.render(messages, tools, variables, !conversation.continues)
    }

    /// The rendered text from the last turn's content on. A template may trim, quote or wrap
    /// content, so this renders again with a letter before the content, and finds the first
    /// difference.
    fn text_from_last_turn<'a>(
        &self,
        conversation: &Conversation,
        mut plan: Plan,
        text: &'a str,
    ) -> Option<&'a str> {
        let mut marked = conversation.clone();
        let content = &mut marked.messages[conversation.last_turn()?].content;
        let letter = if content.trim_start().starts_with('X') { 'Y' } else { 'X' };
        content.insert(0, letter);
        let changed = self.text(&marked, &mut plan).ok()?;
        let mut pairs = text.char_indices().zip(changed.chars());
        pairs.find(|((_, was), is)| was != is).map(|((at, _), _)| &text[at..])
    }

    /// How the reply to this prompt is written.
    pub fn syntax(&self, conversation: &Conversation, prompt: &[Token]) -> Syntax {
        let format = self.dialect.native_calls(conversation).unwrap_or_default();
        let is_bare = format == CallFormat::Bare;
        // A bare call can only begin a message.
        let is_too_late = is_bare && conversation.continues;
        let calls =
            (!(conversation.offered_tools().is_empty() || is_too_late)).then(|| CallRules {
                format,
                several: conversation.may_call_several(),
                after_text: conversation.response_format == ResponseFormat::Text && !is_bare,
                with_text: conversation.offered_tools().iter().any(Tool::takes_text),
            });
        let reasoning = self.dialect.reasoning.filter(|_| !conversation.continues).map(|tags| {
            ReasoningRules { tags, start: dialect::reasoning_start(tags, prompt, &self.tokenizer) }
        });
        if calls.is_none() && reasoning.is_none() {
            return Syntax::Plain;
        }
        Syntax::Tagged(TaggedRules { reasoning, calls })
    }

    /// A message as transformers takes it, with all of the client's text escaped.
    fn message_json(&self, message: &Message) -> Value {
        let role = if message.role == Role::Developer { Role::System } else { message.role };
        // A template can write only calls whose arguments are JSON.
        let as_text = message.tool_calls.iter().any(|call| call.is_text);
        let content = if as_text { generic::with_calls(message) } else { message.content.clone() };
        let mut object = json!({"role": role.name(), "content": content});
        if let Some(reasoning) =
            message.reasoning.as_ref().filter(|_| self.dialect.thinks_in_blocks)
        {
            object["content"] = json!([
                {"type": "thinking", "thinking": reasoning},
                {"type": "text", "text": content},
            ]);
        }
        for (key, text) in [
            ("name", &message.name),
            ("reasoning_content", &message.reasoning),
            ("tool_call_id", &message.tool_call_id),
        ] {
            if let Some(text) = text {
                object[key] = json!(text);
            }
        }
        if !(as_text || message.tool_calls.is_empty()) {
            let calls = message.tool_calls.iter();
            object["tool_calls"] = calls
                .map(|call| json!({"id": call.id, "type": "function", "function": call_json(call)}))
                .collect();
        }
        self.markup.escape_json(object)
    }
}

/// The index of the first of the tokens that spell `tail`, the end of their text. White space is
/// not counted, because tokenizers add and drop it.
fn start_of_tail(tokens: &[Token], tail: &str, tokenizer: &Tokenizer) -> usize {
    let weight = |bytes: &[u8]| bytes.iter().filter(|byte| !byte.is_ascii_whitespace()).count();
    let (mut left, mut at) = (weight(tail.as_bytes()), tokens.len());
    while left > 0 && at > 0 {
        at -= 1;
        left = left.saturating_sub(weight(tokenizer.bytes(tokens[at])));
    }
    at
}

fn tool_json(tool: &Tool) -> Value {
    let mut function = function_json(tool);
    if let Some(strict) = tool.strict {
        function["strict"] = json!(strict);
    }
    json!({"type": "function", "function": function})
}

fn function_json(tool: &Tool) -> Value {
    let mut function = json!({"name": tool.name});
    if let Some(description) = tool.explanation() {
        function["description"] = json!(description);
    }
    if let Some(parameters) = &tool.parameters {
        function["parameters"] = parameters.clone();
    }
    function
}

/// Templates expect arguments as an object. Those that are not JSON stay a string.
fn call_json(call: &ToolCall) -> Value {
    let arguments: Value = match call.arguments.trim() {
        "" => json!({}),
        text => serde_json::from_slice(&mend_surrogates(text.as_bytes()))
            .unwrap_or_else(|_| json!(text)),
    };
    json!({"name": call.name, "arguments": arguments})
}
