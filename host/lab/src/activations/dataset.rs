//! A file of prompts, one a line.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use serde_json::Value;
use sha2::{Digest, Sha256};
use ws_chat::Conversation;
use ws_core::Token;
use ws_core::files::json::mend_surrogates;
use ws_runtime::Runtime;
use ws_runtime::config::{read_text, records};
use ws_runtime::request::encode_prompt;

/// The activations of this much text take terabytes.
const MAX_FILE_BYTES: u64 = 2 << 30;

pub enum Record {
    Text(String),
    Tokens(Vec<Token>),
    Chat(Box<Conversation>),
}

/// Each record, with its file and line. The file is JSON if its name or its first character says so.
pub fn read(path: &Path) -> Result<Vec<(String, Record)>> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    let is_json =
        match path.extension().and_then(|end| end.to_str()).map(str::to_ascii_lowercase).as_deref()
        {
            Some("jsonl" | "ndjson" | "json") => true,
            Some("txt") => false,
            _ => text.trim_start().starts_with(['{', '[']),
        };
    let lines = if is_json { records(path, &text)? } else { exact_lines(path, &text) };
    ensure!(!lines.is_empty(), "{}: expected one prompt a line, found none", path.display());
    let parse = |(location, line): (String, &str)| {
        let record = if is_json { parse_json(line) } else { Ok(Record::Text(line.into())) };
        record.with_context(|| location.clone()).map(|record| (location, record))
    };
    lines.into_iter().map(parse).collect()
}

/// The lines that are not blank. An indent is part of the text; spaces at the end, which nobody sees,
/// are not.
fn exact_lines<'a>(path: &Path, text: &'a str) -> Vec<(String, &'a str)> {
    let kept = (1..).zip(text.lines().map(str::trim_end)).filter(|(_, line)| !line.is_empty());
    let kept: Vec<(usize, &str)> = kept.collect();
    let skipped = kept.last().map_or(0, |last| last.0 - kept.len());
    if skipped > 0 {
        eprintln!("{}: {skipped} blank lines are skipped, and not numbered", path.display());
    }
    kept.into_iter().map(|(at, line)| (format!("{}, line {at}", path.display()), line)).collect()
}

fn parse_json(line: &str) -> Result<Record> {
    let mut value: Value = serde_json::from_slice(&mend_surrogates(line.as_bytes()))?;
    if let Value::Object(fields) = &mut value {
        fields.retain(|key, value| {
            ["text", "tokens", "messages"].contains(&key.as_str()) && !value.is_null()
        });
        ensure!(fields.len() == 1, "expected exactly one of `text`, `tokens` and `messages`");
        if fields.contains_key("messages") {
            return Ok(Record::Chat(ws_server::parse_conversation(line.as_bytes())?.into()));
        }
        value = fields.values_mut().map(Value::take).next().unwrap_or_default();
    }
    match value {
        Value::String(text) => Ok(Record::Text(text)),
        Value::Array(_) => {
            Ok(Record::Tokens(serde_json::from_value(value).context("expected token ids")?))
        }
        other => bail!("expected a text or token ids, found {other}"),
    }
}

/// All of it is checked here, so that a long run does not stop at a bad line.
pub fn tokenise(
    records: Vec<(String, Record)>,
    runtime: &Runtime,
    most: Option<usize>,
) -> Result<Vec<Vec<Token>>> {
    let (context, vocab) = (runtime.engine.context_length(), runtime.engine.info().spec.vocab_size);
    let tokens_of = |record: Record| -> Result<Vec<Token>> {
        let mut tokens = match record {
            Record::Text(text) => encode_prompt(&runtime.tokenizer, &text, &|_| true)?,
            Record::Tokens(tokens) => tokens,
            Record::Chat(conversation) => runtime.chat.render(&conversation, &|_| true)?.tokens,
        };
        tokens.truncate(most.unwrap_or(usize::MAX));
        tokens.shrink_to_fit();
        ensure!(!tokens.is_empty(), "the prompt is empty");
        let found = tokens.len();
        ensure!(
            found <= context,
            "the prompt has {found} tokens, and the context holds {context}; --max-tokens cuts it"
        );
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab) {
            bail!("expected token ids below {vocab}, found {token}");
        }
        Ok(tokens)
    };
    let all = records.into_par_iter().map(|(location, record)| tokens_of(record).context(location));
    all.collect::<Vec<_>>().into_iter().collect()
}

/// The SHA-256 of the prompts, in hex.
pub fn digest(prompts: &[Vec<Token>]) -> String {
    let mut hasher = Sha256::new();
    for prompt in prompts {
        let words = [prompt.len() as u32].into_iter().chain(prompt.iter().copied());
        words.for_each(|word| hasher.update(word.to_le_bytes()));
    }
    format!("{:x}", hasher.finalize())
}
