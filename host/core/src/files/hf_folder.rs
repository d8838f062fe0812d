//! The files of a Hugging Face model folder.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value};

use super::Fields;
use crate::error::{Error, Result};

/// The model's architecture and sizes.
pub const CONFIG: &str = "config.json";
/// Its stop tokens and sampling defaults.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// Its vocabulary and the rules for splitting text.
pub const TOKENIZER: &str = "tokenizer.json";
/// Its special tokens, and in older folders its chat template.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// Its chat template.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Where older multimodal folders have their chat template.
pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";
/// Its weights, if they are in one file.
pub const WEIGHTS: &str = "model.safetensors";
/// Says which shard holds each tensor, if the weights are in several files.
pub const INDEX: &str = "model.safetensors.index.json";

/// The files that should hold a folder's weights.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    if folder.join(WEIGHTS).exists() {
        Ok(BTreeSet::from([WEIGHTS.to_owned()]))
    } else if folder.join(INDEX).exists() {
        indexed_files(&folder.join(INDEX))
    } else {
        Err(Error::invalid(
            folder.display(),
            format!("expected {WEIGHTS} or {INDEX}, found neither"),
        ))
    }
}

/// The files that an index names. It may not lead out of its folder.
pub fn indexed_files(path: &Path) -> Result<BTreeSet<String>> {
    let index = Fields::from_json(path)?;
    let plain = |name: &&str| name.ends_with(".safetensors") && is_plain_name(name);
    let shards = index.require::<&Map<String, Value>>("weight_map")?.values();
    shards
        .map(|shard| match shard.as_str().filter(plain) {
            Some(name) => Ok(name.to_owned()),
            None => {
                let complaint =
                    format!("should name .safetensors files in its own folder, found {shard}");
                Err(index.invalid("weight_map", complaint))
            }
        })
        .collect()
}

/// Whether a name is safe as one step of both a path and a URL.
pub fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
