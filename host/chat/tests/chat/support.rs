use std::sync::Arc;

use serde_json::json;
use ws_chat::{
    ChatFormat, Conversation, FormatOptions, Message, Prepared, Reply, Role, Tool, ToolCall,
};
use ws_core::policy::Constraint;
use ws_core::reply::Delta;
use ws_core::{Family, Token};
use ws_tokenizer::Tokenizer;

pub const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}\
    <|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}";
pub const HARMONY_MARKERS: [&str; 7] = [
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
    "<|return|>",
];
pub const GEMMA_MARKERS: [&str; 6] =
    ["<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"];
pub const OBAN: &str = r#"{"port":"Oban"}"#;

pub struct Model {
    pub tokenizer: Arc<Tokenizer>,
    pub format: ChatFormat,
}

impl Model {
    pub fn new(family: Family, specials: &[&str], stops: &[&str], template: Option<&str>) -> Self {
        let tokenizer = Arc::new(Tokenizer::of_bytes(specials, stops, template));
        let options = FormatOptions { date: Some("2026-01-02".to_owned()) };
        Self { format: ChatFormat::new(tokenizer.clone(), family, options), tokenizer }
    }

    pub fn harmony() -> Self {
        Self::new(Family::GptOss, &HARMONY_MARKERS, &["<|return|>", "<|call|>"], None)
    }

    /// Its template only names the markers.
    pub fn gemma() -> Self {
        let template =
            ["{# tools ", &GEMMA_MARKERS.concat(), " #}{{ messages[0].content }}"].concat();
        Self::new(Family::Llama, &GEMMA_MARKERS, &GEMMA_MARKERS[..1], Some(&template))
    }

    pub fn with_template(template: &str) -> Self {
        let specials = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"];
        Self::new(Family::Llama, &specials, &specials[1..], Some(template))
    }

    pub fn prepare(&self, conversation: &Conversation) -> Prepared {
        self.format.prepare(conversation, &[]).unwrap()
    }

    /// The field that is blamed for a refusal.
    pub fn refusal(&self, conversation: &Conversation) -> String {
        self.format.prepare(conversation, &[]).err().expect("a refusal").field
    }

    pub fn prompt(&self, conversation: &Conversation) -> String {
        let prepared = self.prepare(conversation);
        let bytes = prepared.prompt().iter().flat_map(|&token| self.tokenizer.bytes(token));
        String::from_utf8(bytes.copied().collect()).unwrap()
    }

    pub fn control_tokens(&self, conversation: &Conversation) -> usize {
        let prepared = self.prepare(conversation);
        prepared.prompt().iter().filter(|&&token| self.tokenizer.is_special(token)).count()
    }

    pub fn tokens(&self, markup: &str) -> Vec<Token> {
        self.tokenizer.encode_markup(markup).unwrap()
    }

    pub fn reply(&self, conversation: &Conversation, output: &str) -> Reply {
        read(&self.prepare(conversation), &self.tokens(output))
    }
}

/// Parses a reply, and checks that its deltas are well formed and add up to it.
pub fn read(prepared: &Prepared, tokens: &[Token]) -> Reply {
    let mut parser = prepared.parser();
    let mut deltas: Vec<Delta> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
    deltas.extend(parser.finish());
    let mut sum = Reply::default();
    for delta in deltas {
        let (field, text) = match delta {
            Delta::Reasoning(text) => (&mut sum.reasoning, text),
            Delta::Content(text) => (&mut sum.content, text),
            Delta::CallStart { index, name } => {
                assert_eq!(index, sum.calls.len());
                sum.calls.push(ToolCall::default());
                (&mut sum.calls[index].name, name)
            }
            Delta::CallArguments { index, text } => (&mut sum.calls[index].arguments, text),
        };
        assert!(!text.is_empty());
        field.push_str(&text);
    }
    assert_eq!(&sum, parser.reply());
    sum
}

pub fn allowed(constraint: &mut dyn Constraint, model: &Model) -> Vec<Token> {
    let (mask, size) = (constraint.mask().unwrap().unwrap(), model.tokenizer.vocab_size());
    assert_eq!(mask.len(), size.div_ceil(32));
    (0..size as Token)
        .filter(|&token| (mask[token as usize / 32] >> (token % 32)) & 1 == 1)
        .collect()
}

/// Whether the masks let the model write this and then end its turn.
pub fn accepts(model: &Model, conversation: &Conversation, output: &str) -> bool {
    let prepared = model.prepare(conversation);
    let mut constraint = prepared.constraint().expect("a constraint");
    for token in model.tokens(output) {
        if !allowed(constraint.as_mut(), model).contains(&token) {
            return false;
        }
        constraint.push(token).unwrap();
    }
    let last = allowed(constraint.as_mut(), model);
    prepared.stop_tokens().iter().all(|token| last.contains(token))
}

pub fn reply(reasoning: &str, content: &str, calls: &[(&str, &str)]) -> Reply {
    let calls = calls.iter().map(|&(name, arguments)| ToolCall {
        is_text: false,
        id: String::new(),
        name: name.to_owned(),
        arguments: arguments.to_owned(),
    });
    Reply { reasoning: reasoning.to_owned(), content: content.to_owned(), calls: calls.collect() }
}

pub fn ask(question: &str) -> Conversation {
    Conversation { messages: vec![Message::new(Role::User, question)], ..Conversation::default() }
}

/// A question, with the `tide` tool on offer.
pub fn ask_tide() -> Conversation {
    let schema =
        json!({"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]});
    let tide = Tool { name: "tide".to_owned(), parameters: Some(schema), ..Tool::default() };
    Conversation { tools: vec![tide], ..ask("Tide at Oban?") }
}

/// That question, a call with reasoning and a preamble, and its result.
pub fn tide_loop(result: &str) -> Conversation {
    let mut conversation = ask_tide();
    let call = ToolCall {
        id: "c1".to_owned(),
        name: "tide".to_owned(),
        arguments: OBAN.to_owned(),
        is_text: false,
    };
    conversation.messages.extend([
        Message {
            reasoning: Some("Use the tool.".to_owned()),
            tool_calls: vec![call],
            ..Message::new(Role::Assistant, "Checking.")
        },
        Message { tool_call_id: Some("c1".to_owned()), ..Message::new(Role::Tool, result) },
    ]);
    conversation
}

/// That loop, with this text in every place where a client can put text.
pub fn filled_with(text: &str) -> Conversation {
    let mut conversation = tide_loop(text);
    conversation.messages.insert(0, Message::new(Role::System, text));
    for message in &mut conversation.messages {
        message.content = text.to_owned();
        message.name = Some(text.to_owned());
        message.reasoning = Some(text.to_owned());
        for call in &mut message.tool_calls {
            call.name = text.to_owned();
            call.arguments = json!({text: text}).to_string();
        }
    }
    conversation.tools[0].description = Some(text.to_owned());
    conversation.tools[0].parameters =
        Some(json!({"type": "object", "properties": {text: {"description": text}}}));
    conversation
}

pub fn tagged(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}
