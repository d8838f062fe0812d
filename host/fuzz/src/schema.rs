//! Schema compilation. The input is the schema of an answer or of a required call. Any walk through
//! the tokens that its grammar allows must give JSON.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde::de::IgnoredAny;
use serde_json::Value;
use ws_chat::{Conversation, Reply, ResponseFormat, ToolChoice};
use ws_core::Token;

use crate::chat::{CHATML, DIALECTS, HARMONY, Model, question, read};

const MAX_TOKENS: usize = 160;
/// A walk favours these, so that it comes to an end.
const CLOSERS: &[u8] = b"\"]},";

pub fn check(input: &[u8]) -> bool {
    let Ok(schema) = serde_json::from_slice::<Value>(input) else { return false };
    let mut rng = StdRng::seed_from_u64(input.iter().copied().map(u64::from).sum());
    let mut conversation = question();
    let model: &Model = if rng.random() {
        conversation.tools[0].parameters = Some(schema);
        conversation.tool_choice = ToolChoice::Function("tide".into());
        if rng.random() { &HARMONY } else { &CHATML }
    } else {
        conversation.tools.clear();
        conversation.response_format =
            ResponseFormat::JsonSchema { name: "answer".into(), description: None, schema };
        &CHATML
    };
    let reply = walk(model, &conversation, &mut rng);
    // These two write arguments in grammars of their own, which their parsers turn into JSON.
    let dialect = [&DIALECTS[0], &DIALECTS[4]]
        .choose(&mut rng)
        .copied()
        .filter(|_| !conversation.tools.is_empty());
    let other = dialect.and_then(|model| walk(model, &conversation, &mut rng));
    for reply in reply.iter().chain(&other) {
        assert_eq!(reply.calls.len(), conversation.tools.len(), "{reply:?}");
        let json = reply.calls.first().map_or(&reply.content, |call| &call.arguments);
        assert!(serde_json::from_str::<IgnoredAny>(json).is_ok(), "{reply:?}");
    }
    reply.is_some()
}

/// None if the schema is refused, or if the reply does not end.
fn walk(model: &Model, conversation: &Conversation, rng: &mut StdRng) -> Option<Reply> {
    let prepared = model.format.prepare(conversation, &[]).ok()?;
    let (mut constraint, mut tokens) = (prepared.constraint().unwrap(), Vec::new());
    while tokens.len() < MAX_TOKENS {
        let mask = constraint.mask().ok()?;
        let allows = |&token: &Token| {
            mask.as_ref().is_none_or(|words| words[token as usize / 32] >> (token % 32) & 1 == 1)
        };
        let mut allowed: Vec<Token> =
            (0..model.tokenizer.vocab_size() as Token).filter(allows).collect();
        let closes = |&token: &Token| u8::try_from(token).map_or(true, |it| CLOSERS.contains(&it));
        if allowed.iter().any(closes) && rng.random_ratio(1, 3) {
            allowed.retain(closes);
        }
        let token = *allowed.choose(rng).expect("the grammar allows no token");
        tokens.push(token);
        if prepared.stop_tokens().contains(&token) {
            assert!(constraint.is_satisfied(false, true));
            return Some(read(&prepared, &tokens));
        }
        constraint.push(token).ok()?;
    }
    None
}
