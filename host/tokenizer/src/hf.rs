//! A tokenizer from `tokenizer.json` and the files beside it.

use std::path::Path;

use serde_json::Value;
use tokenizers::AddedToken;
use ws_core::files::hf_folder::{CHAT_TEMPLATE, PROCESSOR_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG};
use ws_core::files::{Fields, read_text};
use ws_core::{Error, Result, Token};

use super::pipeline::{Pipeline, catch_panics};
use super::{Tokenizer, TokenizerConfig};

impl Tokenizer {
    /// Reads a Hugging Face folder. `config` and `generation` are its `config.json` and
    /// `generation_config.json`.
    pub fn from_folder(
        folder: &Path,
        config: &Fields,
        generation: &Fields,
        vocab_size: usize,
    ) -> Result<Self> {
        let path = folder.join(TOKENIZER);
        let mut json = read_text(&path)?;
        if config.get::<&str>("model_type")? == Some("gemma3_text") {
            json = without_image_token(&json)
                .map_err(|cause| Error::invalid(path.display(), cause))?;
        }
        let settings = Fields::from_optional_json(&folder.join(TOKENIZER_CONFIG))?;
        let chat_template = chat_template(folder, &settings)?;
        let adds_bos = settings.get::<bool>("add_bos_token")?;
        let ids = |key: &str| [generation.tokens(key), config.tokens(key)].concat();

        catch_panics(|| {
            let mut inner: tokenizers::Tokenizer = json.parse()?;
            inner.with_truncation(None)?.with_padding(None);
            let prefix_token = prefix_token(&inner);
            let bos = named_special(&mut inner, &settings, "bos_token")?;
            let eos = named_special(&mut inner, &settings, "eos_token")?;
            let stops = ids("eos_token_id");
            let tokenizer_config = TokenizerConfig {
                bos: prefix_token.or(bos).or(ids("bos_token_id").first().copied()),
                eos: eos.or(stops.first().copied()),
                adds_bos: adds_bos.unwrap_or(prefix_token.is_some()),
                stops,
                chat_template,
            };
            Self::new("hf-json", Pipeline::new(inner)?, tokenizer_config, vocab_size)
        })
        .map_err(|cause| Error::invalid(path.display(), cause))
    }
}

/// Gemma's text models share the multimodal tokenizer, but may have no row for its last token.
fn without_image_token(json: &str) -> serde_json::Result<String> {
    let mut tokenizer: Value = serde_json::from_str(json)?;
    if let Some(Value::Array(added)) = tokenizer.get_mut("added_tokens") {
        added.retain(|token| token["content"] != "<image_soft_token>");
    }
    Ok(tokenizer.to_string())
}

/// The token that the post-processor puts before a text.
fn prefix_token(inner: &tokenizers::Tokenizer) -> Option<Token> {
    let first =
        |processed: bool| inner.encode_fast("a", processed).ok()?.get_ids().first().copied();
    first(true).filter(|&token| Some(token) != first(false))
}

/// The token that a setting names. Being named there makes it special.
fn named_special(
    inner: &mut tokenizers::Tokenizer,
    settings: &Fields,
    key: &str,
) -> tokenizers::Result<Option<Token>> {
    let name = settings.value(key).and_then(|value| value.as_str().or(value["content"].as_str()));
    let Some(name) = name else { return Ok(None) };
    let token = inner.token_to_id(name);
    if token.is_some() && !inner.get_added_vocabulary().get_vocab().contains_key(name) {
        inner.add_special_tokens([AddedToken::from(name, true)])?;
    }
    Ok(token)
}

/// The template's own file wins, and a processor's comes last. Of a list, the one called `default`
/// is taken, or else the first.
fn chat_template(folder: &Path, settings: &Fields) -> Result<Option<String>> {
    let path = folder.join(CHAT_TEMPLATE);
    if path.exists() {
        return read_text(&path).map(Some);
    }
    let processor;
    let settings = if settings.value("chat_template").is_some() {
        settings
    } else {
        processor = Fields::from_optional_json(&folder.join(PROCESSOR_TEMPLATE))?;
        &processor
    };
    let template = match settings.value("chat_template") {
        Some(Value::Array(named)) => {
            let chosen = named.iter().find(|entry| entry["name"] == "default").or(named.first());
            chosen.and_then(|entry| entry["template"].as_str())
        }
        _ => settings.get::<&str>("chat_template")?,
    };
    Ok(template.map(str::to_owned))
}
