//! Reads LoCoMo's conversations (Maharana and others, ACL 2024).

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use chrono::NaiveDateTime;
use serde::Deserialize;
use serde_json::{Map, Value};
use ws_chat::{Message, Role};
use ws_memory::text::{asks, sentences};

/// Category 5 has no answer in the conversation.
const CATEGORIES: std::ops::RangeInclusive<u8> = 1..=4;

#[derive(Deserialize)]
struct Turn {
    speaker: String,
    dia_id: String,
    text: String,
}

#[derive(Deserialize)]
struct Labelled {
    question: String,
    /// A text or a number.
    #[serde(default)]
    answer: Value,
    category: u8,
    #[serde(default)]
    evidence: Vec<String>,
}

pub struct Question {
    pub text: String,
    pub answer: String,
    pub category: u8,
    /// For each evidence turn, the sentence that has to be recalled.
    pub evidence: Vec<String>,
}

pub struct Sample {
    pub name: String,
    /// Each session's time and messages. The first speaker is the user.
    pub sessions: Vec<(i64, Vec<Message>)>,
    /// Those of categories 1 to 4 whose evidence exists.
    pub questions: Vec<Question>,
}

/// Reads a file of one conversation, or a list of them as in the authors' `locomo10.json`.
pub fn read(path: &Path) -> Result<Vec<Sample>> {
    let read = || -> Result<Vec<Sample>> {
        let text = std::fs::read_to_string(path)?;
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        match serde_json::from_str(text.trim_start_matches('\u{feff}'))? {
            Value::Array(all) => (1..)
                .zip(all)
                .map(|(number, one)| sample(format!("{stem} {number}"), one))
                .collect(),
            one => Ok(vec![sample(stem.into(), one)?]),
        }
    };
    read().with_context(|| format!("cannot read {} as LoCoMo", path.display()))
}

fn sample(name: String, value: Value) -> Result<Sample> {
    let mut fields: Map<String, Value> = serde_json::from_value(value)?;
    if let Some(Value::Object(conversation)) = fields.remove("conversation") {
        fields.extend(conversation);
    }
    let mut numbers: Vec<u32> =
        fields.keys().filter_map(|key| key.strip_prefix("session_")?.parse().ok()).collect();
    numbers.sort_unstable();
    let user: String = take(&mut fields, "speaker_a")?;
    let (mut sessions, mut key_sentences) = (Vec::new(), HashMap::new());
    for number in numbers {
        let key = format!("session_{number}_date_time");
        let date: String = take(&mut fields, &key)?;
        let time =
            NaiveDateTime::parse_from_str(&date, "%I:%M %p on %d %B, %Y").with_context(|| {
                format!("`{key}`: expected a time like \"1:56 pm on 8 May, 2023\", found {date:?}")
            })?;
        let mut messages = Vec::new();
        for Turn { speaker, dia_id, text } in
            take::<Vec<Turn>>(&mut fields, &format!("session_{number}"))?
        {
            key_sentences.insert(dia_id, key_sentence(&text).to_owned());
            let role = if speaker == user { Role::User } else { Role::Assistant };
            messages.push(Message { name: Some(speaker), ..Message::new(role, text) });
        }
        sessions.push((time.and_utc().timestamp(), messages));
    }

    let question = |Labelled { question, answer, category, mut evidence }| {
        evidence.sort();
        evidence.dedup();
        let evidence: Vec<String> =
            evidence.iter().filter_map(|id| key_sentences.get(id).cloned()).collect();
        let answer = answer.as_str().map_or_else(|| answer.to_string(), str::to_owned);
        (CATEGORIES.contains(&category) && !evidence.is_empty()).then_some(Question {
            text: question,
            answer,
            category,
            evidence,
        })
    };
    let questions: Vec<Question> =
        take::<Vec<Labelled>>(&mut fields, "qa")?.into_iter().filter_map(question).collect();
    ensure!(
        !questions.is_empty(),
        "expected a question of categories 1 to 4 whose evidence exists"
    );
    Ok(Sample { name, sessions, questions })
}

fn take<T: serde::de::DeserializeOwned>(fields: &mut Map<String, Value>, key: &str) -> Result<T> {
    let value = fields.remove(key).with_context(|| format!("expected the field `{key}`"))?;
    serde_json::from_value(value).with_context(|| format!("`{key}`"))
}

/// A turn's longest sentence that is not a question, or else its longest.
fn key_sentence(text: &str) -> &str {
    sentences(text).rev().max_by_key(|sentence| (!asks(sentence), sentence.len())).unwrap_or(text)
}
