//! The reply parser. The input's first line holds stop strings between commas, and the rest is a
//! model's output, which is read as a chat's and as a plain completion's.

use ws_chat::Conversation;

use crate::chat::{CHATML, DIALECTS, check_rewind, question, read};

pub fn check(input: &[u8]) -> bool {
    let Some(end) = input.iter().position(|&byte| byte == b'\n') else { return false };
    let stops: Vec<String> =
        String::from_utf8_lossy(&input[..end]).split(',').take(16).map(str::to_owned).collect();
    let tokens = CHATML.tokens(&input[end + 1..]);

    let conversation = Conversation { parallel_tool_calls: end % 2 == 0, ..question() };
    let Ok(chat) = CHATML.format.prepare(&conversation, &stops) else { return false };
    assert!(read(&chat, &tokens).calls.len() <= 1 || conversation.parallel_tool_calls);
    check_rewind(&chat, &tokens);
    for model in DIALECTS.iter() {
        let chat = model.format.prepare(&conversation, &stops).unwrap();
        let tokens = model.tokens(&input[end + 1..]);
        assert!(read(&chat, &tokens).calls.len() <= 1 || conversation.parallel_tool_calls);
        check_rewind(&chat, &tokens);
    }

    let completion = CHATML.format.prepare_completion(vec![0], &stops);
    // The engine passes on no token after one that ends the turn.
    let turn = tokens.split_inclusive(|token| completion.stop_tokens().contains(token)).next();
    let text = read(&completion, turn.unwrap_or_default()).content;
    let sent = stops.iter().find(|stop| !stop.is_empty() && text.contains(stop.as_str()));
    assert_eq!(sent, None, "a stop string is in {text:?}");
    true
}
