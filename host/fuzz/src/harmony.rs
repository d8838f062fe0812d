//! Harmony. The input is read as a model's output, and its lines as the texts of a conversation.

use serde_json::json;
use ws_chat::{Conversation, Message, Role, ToolCall};
use ws_core::Token;

use crate::chat::{HARMONY, check_rewind, question, read};

pub fn check(input: &[u8]) -> bool {
    let prepared = HARMONY.format.prepare(&question(), &[]).unwrap();
    let tokens = HARMONY.tokens(input);
    read(&prepared, &tokens);
    check_rewind(&prepared, &tokens);

    let text = String::from_utf8_lossy(input);
    let lines: Vec<&str> = text.split('\n').collect();
    let given = agent_loop(|index| lines[index % lines.len()].into());
    let harmless = agent_loop(|index| lines[index % lines.len()].replace('|', "!"));
    let render = |conversation| HARMONY.format.render(conversation, &|_| true);
    let (Ok(prompt), Ok(expected)) = (render(&given), render(&harmless)) else { return false };
    assert_eq!(markers(&prompt.tokens), markers(&expected.tokens), "text became a marker");

    let window = prompt.tokens.len().saturating_sub(input.len());
    let whole = prompt.tokens.clone();
    if let Some(slid) = HARMONY.format.slide(&given, prompt, |_, _| window, &|_| true) {
        assert!(slid.prompt.tokens.len() < window);
        // The third message follows the system's and the developer's, which holds the tools.
        let instructions = (0..whole.len()).filter(|&at| whole[at] == whole[0]).nth(2).unwrap();
        assert!((instructions..=slid.prompt.tokens.len()).contains(&slid.pinned));
        assert_eq!(slid.prompt.tokens[..instructions], whole[..instructions]);
    }
    true
}

fn markers(prompt: &[Token]) -> Vec<Token> {
    prompt.iter().copied().filter(|&token| HARMONY.tokenizer.is_special(token)).collect()
}

/// A conversation with a text in every place where a client can put one.
fn agent_loop(text: impl Fn(usize) -> String) -> Conversation {
    let call = ToolCall { id: "1".into(), name: text(0), arguments: text(1), is_text: false };
    let mut conversation = question();
    conversation.messages = vec![
        Message::new(Role::System, text(2)),
        Message { name: Some(text(3)), ..Message::new(Role::User, text(4)) },
        Message {
            reasoning: Some(text(5)),
            tool_calls: vec![call],
            ..Message::new(Role::Assistant, text(6))
        },
        Message { tool_call_id: Some("1".into()), ..Message::new(Role::Tool, text(7)) },
    ];
    let property = serde_json::from_str(&text(8)).unwrap_or_else(|_| json!({"title": text(8)}));
    conversation.tools[0].description = Some(text(9));
    conversation.tools[0].parameters =
        Some(json!({"type": "object", "properties": {text(10): property}}));
    conversation
}
