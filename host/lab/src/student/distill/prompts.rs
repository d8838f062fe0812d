//! The prompts that a student continues after each phase.

use anyhow::{Result, ensure};
use serde::Serialize;
use ws_chat::{Conversation, Message, Role};
use ws_core::Token;

use super::documents;
use crate::train::replies::Renderer;

const QUESTIONS: [&str; 3] = [
    "Why is the sky blue?",
    "Give me a tip for keeping houseplants alive.",
    "Tell me a story about a lighthouse.",
];
const BEGINNINGS: [&str; 3] =
    ["The sky is blue because", "To keep a houseplant alive,", "Once upon a time,"];

#[derive(Serialize)]
pub struct Prompt {
    text: String,
    tokens: Vec<Token>,
}

/// With `chat`, each is a user's message. Built-in ones stand in for an empty list.
pub fn tokenise(given: &[String], chat: bool, renderer: &Renderer) -> Result<Vec<Prompt>> {
    let built_in = if chat { QUESTIONS } else { BEGINNINGS }.map(str::to_owned);
    let mut prompts = Vec::new();
    for text in if given.is_empty() { built_in.as_slice() } else { given } {
        ensure!(!text.is_empty(), "--prompt: expected some text, found none");
        let tokens = if chat {
            let messages = vec![Message::new(Role::User, text.as_str())];
            let conversation = Conversation { messages, ..Conversation::default() };
            renderer.chat.render(&conversation, &|_| true)?.tokens
        } else {
            documents::encode(&renderer.tokenizer, text)?
        };
        prompts.push(Prompt { text: text.clone(), tokens });
    }
    Ok(prompts)
}
