//! The files that an exported folder needs besides its tensors.

use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use ws_core::files::hf_folder::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, PROCESSOR_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG,
};
use ws_core::files::read_text;
use ws_core::{Error, Result};

use super::config::{self, Config};
use crate::Checkpoint;
use crate::bytes::Bytes;
use crate::loaded::RopeSettings;

/// Files that are copied if the source has them. Only other programs read the last five.
const COPIED_FILES: [&str; 10] = [
    TOKENIZER,
    TOKENIZER_CONFIG,
    GENERATION_CONFIG,
    CHAT_TEMPLATE,
    PROCESSOR_TEMPLATE,
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
];

/// A checkpoint's `config.json` and tokenizer files. It holds copies, and so outlives its source.
#[derive(Clone)]
pub struct Origin {
    pub(super) config: Config,
    pub(super) files: Vec<(&'static str, Vec<u8>)>,
    folder: Option<PathBuf>,
}

impl Origin {
    /// The Hugging Face folder that it was read from; none for a GGUF file.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    pub(super) fn of_folder(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        let config = serde_json::from_str(&read_text(&path)?)
            .map_err(|cause| Error::invalid(path.display(), cause))?;
        let mut files = Vec::new();
        for name in COPIED_FILES.into_iter().filter(|name| folder.join(name).exists()) {
            files.push((name, Bytes::map(&folder.join(name))?.to_vec()));
        }
        Ok(Self { config, files, folder: Some(folder.to_owned()) })
    }

    pub(super) fn of_gguf(file: &str, checkpoint: &Checkpoint, rope: RopeSettings) -> Result<Self> {
        let config = config::from_gguf(checkpoint, rope);
        if !config::describes(&config, &checkpoint.weights.spec) {
            let feature = "RoPE scaling for an export: config.json has no way to state it";
            return Err(Error::unsupported(file, feature));
        }
        let texts = checkpoint.tokenizer.to_files();
        let texts = texts.map_err(|cause| Error::invalid(file, format!("tokenizer: {cause}")))?;
        let files = texts.into_iter().map(|(name, text)| (name, text.into_bytes())).collect();
        Ok(Self { config, files, folder: None })
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let model_type = self.config.get("model_type").unwrap_or(&Value::Null);
        write!(formatter, "Origin({model_type}, {} files)", self.files.len())
    }
}
