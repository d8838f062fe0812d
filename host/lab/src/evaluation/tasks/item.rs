//! One problem: a conversation with steps that the model has to get right in turn.

use serde_json::{Value, json};
use ws_chat::{Conversation, Message, ReasoningEffort, Reply, Role, Tool, ToolCall, ToolChoice};

use super::facts::Fact;

const OFFICE: &str = "You are an office assistant. Answer in one short sentence.";

/// A problem, the same under every condition.
pub struct Item {
    /// What the user stated before, each in a request of its own.
    pub earlier: Vec<String>,
    /// The instructions and the tools.
    pub opening: Conversation,
    pub steps: Vec<Step>,
    /// A fact of the needed kind about someone else.
    pub wrong: String,
}

/// Something that the user asks.
pub struct Step {
    /// Scripted turns that precede the question.
    pub before: Vec<Message>,
    pub ask: String,
    /// The value that the answer, or the call's argument, must be.
    pub expected: String,
    /// Whether that value is in an earlier request, or outside the window.
    pub needs_memory: bool,
    /// The function to call, and what it returns for the right argument. None wants an answer.
    pub call: Option<(Function, String)>,
}

/// A tool that takes one argument.
#[derive(Clone, Copy)]
pub struct Function {
    pub name: &'static str,
    pub description: &'static str,
    pub parameter: &'static str,
    /// The parameter's type in JSON schema.
    pub kind: &'static str,
}

impl Function {
    /// The tool definition that a client would send.
    pub fn tool(&self) -> Tool {
        let schema = json!({
            "type": "object",
            "properties": {(self.parameter): {"type": self.kind}},
            "required": [self.parameter],
            "additionalProperties": false,
        });
        Tool {
            name: self.name.into(),
            description: Some(self.description.into()),
            parameters: Some(schema),
            strict: None,
            ..Tool::default()
        }
    }

    /// A call with a person's name as its argument, and its result.
    pub fn called_on(&self, fact: &Fact) -> [Message; 2] {
        self.called(format!(r#"{{"{}": "{}"}}"#, self.parameter, fact.name), fact.statement())
    }

    fn called(&self, arguments: String, result: String) -> [Message; 2] {
        // A result answers the latest call that has its id.
        let call =
            ToolCall { id: self.name.into(), name: self.name.into(), arguments, is_text: false };
        [
            Message { tool_calls: vec![call], ..Message::new(Role::Assistant, "") },
            Message { tool_call_id: Some(self.name.into()), ..Message::new(Role::Tool, result) },
        ]
    }
}

impl Item {
    /// A question about `fact`, after some given turns.
    pub fn question(fact: &Fact, before: Vec<Message>, wrong: &Fact) -> Self {
        let step = Step {
            before,
            ask: fact.question(),
            expected: fact.value.to_string(),
            needs_memory: true,
            call: None,
        };
        let opening = with_system_prompt(OFFICE);
        Self { earlier: Vec::new(), opening, steps: vec![step], wrong: wrong.statement() }
    }
}

/// A conversation with only a system message.
pub fn with_system_prompt(system: &str) -> Conversation {
    Conversation {
        messages: vec![Message::new(Role::System, system)],
        reasoning_effort: ReasoningEffort::Low,
        ..Conversation::default()
    }
}

impl Step {
    /// Adds the user's request, and requires the step's function if it has one.
    pub fn add_prompt(&self, conversation: &mut Conversation) {
        conversation.messages.push(Message::new(Role::User, self.ask.as_str()));
        if let Some((function, _)) = &self.call {
            conversation.tool_choice = ToolChoice::Function(function.name.into());
        }
    }

    /// Whether the call's argument, or else the first number in the answer, is the expected one.
    pub fn is_right(&self, reply: &Reply) -> bool {
        let Some((function, _)) = &self.call else {
            let mut numbers = reply.content.split(|character: char| !character.is_ascii_digit());
            return numbers.find(|number| !number.is_empty()) == Some(self.expected.as_str());
        };
        let arguments = reply.calls.first().map_or("", |call| call.arguments.as_str());
        let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
        match &arguments[function.parameter] {
            Value::String(text) => text.trim().eq_ignore_ascii_case(&self.expected),
            Value::Number(number) => {
                self.expected.parse::<u64>().is_ok_and(|n| number.as_u64() == Some(n))
            }
            _ => false,
        }
    }

    /// What a reply adds to the conversation: itself, and the result of its call.
    pub fn follow_up(&self, reply: &Reply) -> Vec<Message> {
        let (Some((function, result)), Some(call)) = (&self.call, reply.calls.first()) else {
            return vec![Message::new(Role::Assistant, reply.content.as_str())];
        };
        let result = match self.is_right(reply) {
            true => result.clone(),
            false => format!("Error: that is the wrong {}.", function.parameter),
        };
        function.called(call.arguments.clone(), result).into()
    }
}
