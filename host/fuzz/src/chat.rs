//! Byte-level test models, and the invariants of their replies.

use std::sync::{Arc, LazyLock};

use ws_chat::{
    ChatFormat, Conversation, FormatOptions, Message, Prepared, Reply, Role, Tool, ToolCall,
};
use ws_core::reply::Delta;
use ws_core::{Family, Token};
use ws_tokenizer::Tokenizer;

pub struct Model {
    pub tokenizer: Arc<Tokenizer>,
    pub format: ChatFormat,
}

pub static HARMONY: LazyLock<Model> = LazyLock::new(|| {
    let markers = "<|return|> <|call|> <|start|> <|channel|> <|constrain|> <|message|> <|end|>";
    let markers: Vec<&str> = markers.split(' ').collect();
    Model::new(Family::GptOss, Tokenizer::of_bytes(&markers, &markers[..2], None))
});

pub static CHATML: LazyLock<Model> = LazyLock::new(|| {
    let template = "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>\
                    {% endfor %}<|im_start|>assistant\n";
    let markers = ["<|im_end|>", "<|im_start|>"];
    Model::new(Family::Llama, Tokenizer::of_bytes(&markers, &markers[..1], Some(template)))
});

const GEMMA_MARKERS: &str = r#"<|channel> <channel|> <|tool_call> <tool_call|> <|"|>"#;

/// A model for each other way of writing reasoning and calls. Its template only names the markers.
pub static DIALECTS: LazyLock<[Model; 5]> = LazyLock::new(|| {
    [
        "<think> <tool_call> <function= <parameter=",
        r#"<|start_header_id|>ipython '"parameters": '"#,
        "[TOOL_CALLS]",
        "[THINK] [TOOL_CALLS] [ARGS]",
        GEMMA_MARKERS,
    ]
    .map(|names| {
        let template = ["{# tools ", names, " #}{{ messages[0].content }}"].concat();
        let mut markers = vec!["<|im_end|>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"];
        markers.extend(GEMMA_MARKERS.split(' '));
        Model::new(Family::Llama, Tokenizer::of_bytes(&markers, &markers[..1], Some(&template)))
    })
});

impl Model {
    fn new(family: Family, tokenizer: Tokenizer) -> Self {
        let (tokenizer, date) = (Arc::new(tokenizer), Some(String::new()));
        let format = ChatFormat::new(tokenizer.clone(), family, FormatOptions { date });
        Self { tokenizer, format }
    }

    /// Markers become control tokens, and bytes that are not UTF-8 stay as they are.
    pub fn tokens(&self, output: &[u8]) -> Vec<Token> {
        let mut tokens = Vec::new();
        for chunk in output.utf8_chunks() {
            tokens.extend(self.tokenizer.encode_markup(chunk.valid()).unwrap());
            tokens.extend(chunk.invalid().iter().copied().map(Token::from));
        }
        tokens
    }
}

/// A question, with one tool on offer.
pub fn question() -> Conversation {
    Conversation {
        messages: vec![Message::new(Role::User, "?")],
        tools: vec![Tool { name: "tide".into(), ..Tool::default() }],
        ..Conversation::default()
    }
}

/// Parses a reply. What is streamed must add up to it.
pub fn read(prepared: &Prepared, tokens: &[Token]) -> Reply {
    let (mut parser, mut streamed) = (prepared.parser(), Reply::default());
    let pushed: Vec<Delta> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
    for delta in pushed.into_iter().chain(parser.finish()) {
        match delta {
            Delta::Reasoning(text) => streamed.reasoning += &text,
            Delta::Content(text) => streamed.content += &text,
            Delta::CallStart { index, name } => {
                assert!(index == streamed.calls.len() && !name.is_empty());
                streamed.calls.push(ToolCall { name, ..ToolCall::default() });
            }
            Delta::CallArguments { index, text } => streamed.calls[index].arguments += &text,
        }
    }
    assert_eq!(&streamed, parser.reply());
    streamed
}

/// A parser that is rewound half way must equal one that read only that far.
pub fn check_rewind(prepared: &Prepared, tokens: &[Token]) {
    let (mut parser, half) = (prepared.output_parser(false), tokens.len() / 2);
    for &token in tokens {
        parser.push(token);
    }
    parser.rewind(tokens.len() - half);
    assert_eq!(parser.finish().1, read(prepared, &tokens[..half]).into());
}
