//! A file of plain text, or of one JSON document a line, as a stream of tokens.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use ws_chat::{Conversation, Role};
use ws_core::Token;
use ws_core::files::json::mend_surrogates;
use ws_runtime::config::{read_text, records};
use ws_server::parse_conversation;
use ws_tokenizer::Tokenizer;

use crate::train::replies::Renderer;

const MAX_FILE_BYTES: u64 = 1 << 30;
/// The tokenizer takes many times a text's size in memory, so it gets about this much at once.
const PIECE_BYTES: usize = 1 << 20;

enum Document {
    Text(String),
    /// With the index of the assistant's last turn.
    Conversation(Box<Conversation>, usize),
}

/// A file's documents, each with its file and line. There is at least one.
pub struct Documents(Vec<(String, Document)>);

impl Documents {
    /// Reads a file as JSONL if its name or its first line says so.
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, MAX_FILE_BYTES)?;
        let Some(first) = text.lines().find(|line| !line.trim().is_empty()) else {
            bail!("{}: expected some text, found none", path.display());
        };
        let extension = path.extension().unwrap_or_default();
        let named =
            ["jsonl", "ndjson", "json"].iter().any(|own| extension.eq_ignore_ascii_case(own));
        if !named && !serde_json::from_str::<Value>(first).is_ok_and(|value| value.is_object()) {
            return Ok(Self(vec![(path.display().to_string(), Document::Text(text))]));
        }
        let mut documents = Vec::new();
        for (location, line) in records(path, &text)? {
            let document = parse(line).with_context(|| location.clone())?;
            documents.push((location, document));
        }
        Ok(Self(documents))
    }

    /// Whether any is a conversation.
    pub fn has_conversations(&self) -> bool {
        self.0.iter().any(|(_, document)| matches!(document, Document::Conversation(..)))
    }

    /// All of them, each ending with a stop token. A conversation is written as the server would
    /// write it, up to the end of the assistant's last turn.
    pub fn tokens(&self, renderer: &Renderer) -> Result<Vec<Token>> {
        let mut stream = Vec::new();
        for (location, document) in &self.0 {
            match document {
                Document::Text(text) => {
                    stream.extend(
                        encode(&renderer.tokenizer, text).with_context(|| location.clone())?,
                    );
                    stream.extend(renderer.tokenizer.eos());
                }
                Document::Conversation(conversation, last) => {
                    let example =
                        renderer.example(conversation, *last).with_context(|| location.clone())?;
                    stream.extend(example.prompt.into_iter().chain(example.reply));
                }
            }
        }
        Ok(stream)
    }
}

fn parse(line: &str) -> Result<Document> {
    let mut value: Value = match serde_json::from_slice(&mend_surrogates(line.as_bytes())) {
        Ok(value) => value,
        Err(cause) => {
            // serde_json sees one line at a time, so its line number is always 1.
            let cause = cause.to_string().replace("line 1 ", "");
            bail!("not valid JSON: {cause}");
        }
    };
    if value.get("messages").is_some() {
        let conversation = parse_conversation(line.as_bytes())?;
        let last =
            conversation.messages.iter().rposition(|message| message.role == Role::Assistant);
        let last = last.unwrap_or(0);
        ensure!(last > 0, "expected a message and then an assistant's turn, found none");
        return Ok(Document::Conversation(Box::new(conversation), last));
    }
    match value.get_mut("text").map(Value::take) {
        Some(Value::String(text)) => Ok(Document::Text(text)),
        Some(other) => bail!("text: expected a string, found {:.60}", other.to_string()),
        None => bail!("expected an object with `text` or `messages`, found neither"),
    }
}

/// A plain text as the server would tokenise it. A long one is taken in pieces, cut after lines.
pub fn encode(tokenizer: &Tokenizer, mut text: &str) -> Result<Vec<Token>> {
    let mut tokens: Vec<Token> =
        tokenizer.bos().filter(|_| tokenizer.adds_bos()).into_iter().collect();
    while !text.is_empty() {
        let most = text.floor_char_boundary(PIECE_BYTES);
        let line_end = text[..most].rfind('\n').filter(|_| most < text.len());
        let (piece, rest) = text.split_at(line_end.map_or(most, |at| at + 1));
        tokens.extend(tokenizer.encode(piece)?);
        text = rest;
    }
    Ok(tokens)
}
