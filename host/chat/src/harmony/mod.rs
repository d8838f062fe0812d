//! Harmony, the format of gpt-oss.

mod header;
mod parser;
mod render;
mod typescript;

use std::sync::Arc;

pub(crate) use parser::HarmonyParser;
use ws_core::Token;
use ws_core::reply::ReasoningMarkup;
use ws_tokenizer::Tokenizer;

use crate::Error;

/// The control tokens.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Markers {
    pub start: Token,
    pub channel: Token,
    pub constrain: Token,
    pub message: Token,
    pub end: Token,
    pub call: Token,
    /// `<|return|>`.
    pub done: Token,
}

pub(crate) struct Harmony {
    tokenizer: Arc<Tokenizer>,
    pub markers: Markers,
    pub reasoning: Arc<ReasoningMarkup>,
    /// See [`FormatOptions::date`](crate::FormatOptions::date).
    date: Option<String>,
}

impl Harmony {
    pub fn new(tokenizer: Arc<Tokenizer>, date: Option<String>) -> Result<Self, Error> {
        let find = |name: &str| {
            tokenizer.special(name).ok_or_else(|| {
                let message =
                    format!("this model cannot chat: its tokenizer lacks Harmony's {name}");
                Error::new("model", message)
            })
        };
        let markers = Markers {
            start: find("<|start|>")?,
            channel: find("<|channel|>")?,
            constrain: find("<|constrain|>")?,
            message: find("<|message|>")?,
            end: find("<|end|>")?,
            call: find("<|call|>")?,
            done: find("<|return|>")?,
        };
        let encode = |markup: &str| {
            tokenizer.encode_markup(markup).map_err(|error| Error::new("model", error.to_string()))
        };
        // A prompt ends inside the reply's first header.
        let reasoning = Arc::new(ReasoningMarkup {
            open: encode("<|channel|>analysis<|message|>")?,
            close: encode("<|end|><|start|>assistant<|channel|>final<|message|>")?,
        });
        Ok(Self { tokenizer, markers, reasoning, date })
    }
}
