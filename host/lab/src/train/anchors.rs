//! Cuts prose into the examples on which an adapter should change nothing.

use std::path::Path;

use anyhow::{Result, ensure};
use ws_chat::{Conversation, Message, Role};
use ws_core::Token;
use ws_runtime::config::read_text;
use ws_train::Example;

use super::replies::Renderer;

const MAX_FILE_BYTES: u64 = 16 << 20;
const PASSAGE_TOKENS: usize = 128;
/// A text's first tokens have outsized residuals, so the adapter does not act on them.
const PROMPT_TOKENS: usize = 8;
/// One passage in this many is held out.
const HELD_OUT_EVERY: usize = 10;
/// One passage in this many is read as it stands, and the others as an assistant's reply.
const PLAIN_EVERY: usize = 4;
/// Varied, so that the adapter cannot take any system message for its cue.
const SYSTEMS: [Option<&str>; 3] = [
    None,
    Some("You are a careful assistant. Keep your answers short."),
    Some("Answer in plain English, and do as the user asks."),
];
const REQUESTS: [&str; 4] = [
    "Continue this text:",
    "What does this mean?",
    "Who might have written this?",
    "Please write a paragraph that follows on from",
];

/// How much of the prose is used.
pub struct Plan {
    /// The most passages.
    pub passages: usize,
    /// The most short chats. They add weight to the first steps of a reply.
    pub chats: usize,
    /// Tokens in such a chat's reply; at most 120.
    pub chat_tokens: usize,
}

/// The anchors to train on, and those that are held out.
pub fn read(path: &Path, renderer: &Renderer, plan: &Plan) -> Result<(Vec<Example>, Vec<Example>)> {
    let tokenizer = &renderer.tokenizer;
    let tokens = tokenizer.encode(&read_text(path, MAX_FILE_BYTES)?)?;
    let (passages, _) = tokens.as_chunks::<PASSAGE_TOKENS>();
    let (name, found) = (path.display(), tokens.len());
    ensure!(
        !passages.is_empty(),
        "{name}: expected at least {PASSAGE_TOKENS} tokens, found {found}"
    );

    let (mut anchors, mut held_out) = (Vec::new(), Vec::new());
    let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
    for (index, passage) in spread(passages, plan.passages).enumerate() {
        let (start, reply) = passage.split_at(PROMPT_TOKENS);
        let prompt = if index.is_multiple_of(PLAIN_EVERY) {
            bos.iter().chain(start).copied().collect()
        } else {
            chat_prompt(renderer, start, index)?
        };
        let is_held_out = index % HELD_OUT_EVERY == HELD_OUT_EVERY / 2;
        let side = if is_held_out { &mut held_out } else { &mut anchors };
        side.push(Example { prompt, reply: reply.to_vec() });
    }
    for (index, passage) in spread(passages, plan.chats).enumerate() {
        let (start, reply) = passage.split_at(PROMPT_TOKENS);
        let prompt = chat_prompt(renderer, start, index)?;
        anchors.push(Example { prompt, reply: reply[..plan.chat_tokens].to_vec() });
    }
    Ok((anchors, held_out))
}

/// A request about an excerpt. Only the divergence is measured on its reply, which need not answer
/// it.
fn chat_prompt(renderer: &Renderer, excerpt: &[Token], index: usize) -> Result<Vec<Token>> {
    let system = SYSTEMS[index % SYSTEMS.len()].map(|text| Message::new(Role::System, text));
    let request =
        format!("{} {}", REQUESTS[index % REQUESTS.len()], renderer.decode(excerpt).trim());
    let messages = system.into_iter().chain([Message::new(Role::User, request)]).collect();
    let chat = Conversation { messages, ..Conversation::default() };
    Ok(renderer.chat.prepare(&chat, &[])?.prompt().to_vec())
}

/// At most `count` items, evenly spaced.
fn spread<T>(items: &[T], count: usize) -> impl Iterator<Item = &T> {
    let count = count.min(items.len());
    (0..count).map(move |index| &items[index * items.len() / count])
}

#[cfg(test)]
mod tests {
    use ws_core::Family;

    use super::*;
    use crate::train::replies::tests::renderer;

    fn read_saved(text: &str) -> Result<(Vec<Example>, Vec<Example>)> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), text).unwrap();
        read(
            file.path(),
            &renderer(Family::Llama),
            &Plan { passages: 10, chats: 2, chat_tokens: 5 },
        )
    }

    #[test]
    fn passages_come_from_the_whole_file_and_one_in_ten_is_held_out() {
        let text: String =
            ('a'..='t').map(|letter| letter.to_string().repeat(PASSAGE_TOKENS)).collect();
        let (anchors, held_out) = read_saved(&text).unwrap();
        let letters = |examples: &[Example]| -> String {
            examples.iter().map(|example| char::from(example.reply[0] as u8)).collect()
        };
        assert_eq!([letters(&anchors[..9]), letters(&held_out)], ["acegimoqs", "k"]);
        assert_eq!((anchors.len(), anchors[10].reply.len()), (11, 5));
    }

    #[test]
    fn too_little_prose_is_refused() {
        assert!(read_saved("Short.").unwrap_err().to_string().contains("128 tokens, found 6"));
    }
}
