//! What a chat request says, apart from sampling.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Map, Value};
use ws_core::files::json::{MAX_VALUES, depth_and_values};

use crate::{Error, Grammar};

const MAX_NAME_BYTES: usize = 128;

/// Who wrote a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Instructions.
    System,
    /// Instructions, under their newer name.
    Developer,
    /// The person.
    #[default]
    User,
    /// The model.
    Assistant,
    /// The result of a call.
    Tool,
}

impl Role {
    /// OpenAI's name for the role.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }

    pub(crate) fn is_instruction(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

/// A call that the assistant made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// What the result refers to. Empty in a [`Reply`](crate::Reply), whose reader assigns it.
    pub id: String,
    /// The function.
    pub name: String,
    /// Usually a JSON object, though a model may write anything.
    pub arguments: String,
    /// Whether the tool takes [`ToolInput::Text`].
    pub is_text: bool,
}

/// One message of a conversation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its text parts, joined. Null and absent content are empty.
    pub content: String,
    /// The writer's name; for a result with no `tool_call_id`, the function's.
    pub name: Option<String>,
    /// The assistant's reasoning.
    pub reasoning: Option<String>,
    /// The assistant's calls.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a result answers.
    pub tool_call_id: Option<String>,
    /// How many parts of a result were not text. The content has a line in place of each.
    pub unread_parts: usize,
}

impl Message {
    /// A message with text alone.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }
}

/// A function that the model may call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tool {
    /// Letters, digits, `_`, `-` and `.`.
    pub name: String,
    /// What it does.
    pub description: Option<String>,
    /// The JSON schema of its arguments.
    pub parameters: Option<Value>,
    /// Whether the arguments must fit the schema even when the call is optional. None is false,
    /// but only what the client said is shown to a template.
    pub strict: Option<bool>,
    /// What its arguments are.
    pub input: ToolInput,
    /// Where the request declares it, unless that is its own index in `tools`.
    pub path: Option<String>,
}

impl Tool {
    /// The path of one of the fields of the tool at `index`.
    pub(crate) fn field(&self, index: usize, leaf: &str) -> String {
        match &self.path {
            Some(path) => format!("{path}{leaf}"),
            None => format!("tools[{index}].function.{leaf}"),
        }
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.strict == Some(true)
    }

    pub(crate) fn takes_text(&self) -> bool {
        self.input != ToolInput::Json
    }

    /// Its description, and how to write its input if that is text.
    pub(crate) fn explanation(&self) -> Option<String> {
        let ToolInput::Text(grammar) = &self.input else { return self.description.clone() };
        let form = match grammar {
            Some(Grammar::Lark(rules)) => format!(" It follows this Lark grammar:\n{rules}"),
            Some(Grammar::Regex(pattern)) => format!(" It matches this regex:\n{pattern}"),
            _ => String::new(),
        };
        let about = self.description.as_deref().unwrap_or_default();
        Some(format!("{about}\nThe input is plain text, not JSON.{form}").trim().to_owned())
    }
}

/// What a tool is called with.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolInput {
    /// An object, as its parameters describe.
    #[default]
    Json,
    /// Text, which follows the grammar if there is one.
    Text(Option<Grammar>),
}

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It must not; the tools are left out of the prompt.
    None,
    /// It must call at least one.
    Required,
    /// It must call this one, once.
    Function(String),
}

/// The shape of the answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ResponseFormat {
    /// Any text.
    #[default]
    Text,
    /// Any JSON object.
    JsonObject,
    /// JSON that fits a schema.
    JsonSchema {
        /// The schema's name.
        name: String,
        /// What the answer is for.
        description: Option<String>,
        /// The schema.
        schema: Value,
    },
    /// Text that follows a grammar, of which the prompt says nothing.
    Grammar(Grammar),
}

/// How long a model thinks. Only Harmony has degrees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReasoningEffort {
    /// As its template does when it is not told. To Harmony, this is `Medium`.
    #[default]
    Unset,
    /// Not at all, if its template has a switch for that. To Harmony, this is `Low`.
    Off,
    /// Briefly.
    Low,
    /// For a while.
    Medium,
    /// At length.
    High,
}

/// Everything in a chat request that shapes the prompt or the reply's format.
#[derive(Clone, Debug, PartialEq)]
pub struct Conversation {
    /// Oldest first.
    pub messages: Vec<Message>,
    /// The functions on offer.
    pub tools: Vec<Tool>,
    /// Whether one must be called.
    pub tool_choice: ToolChoice,
    /// Whether a reply may hold several calls, where the model's format has them. True by default.
    pub parallel_tool_calls: bool,
    /// The shape of the answer.
    pub response_format: ResponseFormat,
    /// How long the model thinks.
    pub reasoning_effort: ReasoningEffort,
    /// How many tokens of the last turn are recalled text, which a sliding window holds on top.
    pub recalled_tokens: usize,
    /// Whether the reply carries on from the last message, which is the assistant's.
    pub continues: bool,
    /// More variables for the model's Jinja template.
    pub template_variables: Map<String, Value>,
}

impl Default for Conversation {
    fn default() -> Self {
        Self {
            messages: Vec::new(),
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            response_format: ResponseFormat::Text,
            recalled_tokens: 0,
            continues: false,
            template_variables: Map::new(),
            reasoning_effort: ReasoningEffort::Unset,
        }
    }
}

impl Conversation {
    /// The messages as guests see them, each result joined to the call that it answers.
    pub fn engine_messages<'a>(&'a self) -> Vec<ws_core::policy::Message> {
        let mut made = HashMap::new();
        let convert = |message: &'a Message| {
            let mut calls = Vec::new();
            for call in &message.tool_calls {
                let pair = (Arc::from(call.name.as_str()), Arc::from(call.arguments.as_str()));
                made.insert(call.id.as_str(), pair.clone());
                calls.push(pair);
            }
            calls.extend(message.tool_call_id.as_deref().and_then(|id| made.get(id).cloned()));
            ws_core::policy::Message {
                role: message.role.name().to_owned(),
                name: message.name.clone(),
                text: message.content.clone(),
                reasoning: message.reasoning.clone(),
                calls,
            }
        };
        self.messages.iter().map(convert).collect()
    }

    /// The index of the last user message or tool result, at whose start recalled text is read.
    pub fn last_turn(&self) -> Option<usize> {
        self.messages.iter().rposition(|message| matches!(message.role, Role::User | Role::Tool))
    }

    /// Each message, with the latest earlier call that has its `tool_call_id`.
    pub(crate) fn with_answered_calls(
        &self,
    ) -> impl Iterator<Item = (&Message, Option<&ToolCall>)> {
        let mut calls: HashMap<&str, &ToolCall> = HashMap::new();
        self.messages.iter().map(move |message| {
            calls.extend(message.tool_calls.iter().map(|call| (call.id.as_str(), call)));
            (message, message.tool_call_id.as_deref().and_then(|id| calls.get(id).copied()))
        })
    }

    /// The same request with other messages.
    pub(crate) fn with_messages(&self, messages: Vec<Message>) -> Self {
        Self {
            continues: self.continues && can_continue(&messages),
            template_variables: self.template_variables.clone(),
            messages,
            tools: self.tools.clone(),
            tool_choice: self.tool_choice.clone(),
            response_format: self.response_format.clone(),
            ..*self
        }
    }

    /// The tools that the prompt describes.
    pub(crate) fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    pub(crate) fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Function(_))
    }

    pub(crate) fn may_call_several(&self) -> bool {
        self.parallel_tool_calls && !matches!(self.tool_choice, ToolChoice::Function(_))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.messages.is_empty() {
            return Err(Error::new("messages", "expected at least one message, found none"));
        }
        if self.continues && !can_continue(&self.messages) {
            let expected = "expected the last message to be the assistant's, with no calls";
            return Err(Error::new("continue_final_message", expected));
        }
        for (index, (message, answered)) in self.with_answered_calls().enumerate() {
            if message.role == Role::Tool && answered.is_none() && message.name.is_none() {
                let found = message.tool_call_id.as_deref().unwrap_or_default();
                return Err(Error::new(
                    format!("messages[{index}].tool_call_id"),
                    format!("expected the id of an earlier tool call, found {found:?}"),
                ));
            }
        }
        let calls = self.messages.iter().flat_map(|message| &message.tool_calls);
        let values: usize = calls.map(|call| depth_and_values(call.arguments.as_bytes()).1).sum();
        if values > MAX_VALUES {
            let expected = format!("at most {MAX_VALUES} JSON values in the calls' arguments");
            return Err(Error::new("messages", format!("expected {expected}, found {values}")));
        }
        let mut names = HashSet::new();
        for (index, tool) in self.tools.iter().enumerate() {
            let field = |leaf: &str| tool.field(index, leaf);
            let name = tool.name.as_str();
            if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_char) {
                let expected = format!("1 to {MAX_NAME_BYTES} letters, digits, `_`, `-` or `.`");
                let message = format!("expected a name of {expected}, found {name:?}");
                return Err(Error::new(field("name"), message));
            }
            if !names.insert(name) {
                return Err(Error::new(field("name"), format!("two tools are named {name:?}")));
            }
            if tool.parameters.as_ref().is_some_and(|schema| !schema.is_object()) {
                return Err(Error::new(field("parameters"), "expected a JSON schema object"));
            }
        }
        match &self.tool_choice {
            ToolChoice::Required if names.is_empty() => {
                Err(Error::new("tool_choice", "a call is required, but there are no tools"))
            }
            ToolChoice::Function(name) if !names.contains(name.as_str()) => Err(Error::new(
                "tool_choice",
                format!("expected the name of one of the tools, found {name:?}"),
            )),
            _ => Ok(()),
        }
    }
}

fn can_continue(messages: &[Message]) -> bool {
    messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty())
}

/// Whether a function's name may hold this character.
pub(crate) fn is_name_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '-' | '.')
}
