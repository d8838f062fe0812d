//! Reading a Hugging Face folder, and filling one from the hub.

mod describe;
mod hub;
mod rope;
mod shards;

use std::path::Path;

pub use self::hub::fetch_files;
pub(crate) use self::hub::{fetch, is_hub_id};
use crate::assemble::assemble;
use crate::checkpoint::{Format, Loaded};
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::{ModelSpec, SamplingDefaults, Tokenizer, names};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

pub(crate) fn load(folder: &Path) -> Result<Loaded> {
    if !folder.join(CONFIG).exists() {
        let cause =
            format!("expected a Hugging Face folder, found no {CONFIG} (for GGUF, name the file)");
        return Err(Error::invalid(folder.display(), cause));
    }
    let config = Fields::from_json(&folder.join(CONFIG))?;
    let blueprint = describe::blueprint(&config)?;
    let weights = assemble(blueprint, &names::HF, shards::read(folder)?)?;
    let generation = Fields::from_optional_json(&folder.join(GENERATION_CONFIG))?;
    let tokenizer = Tokenizer::from_folder(folder, &config, &generation, weights.spec.vocab_size)?;
    let sampling = SamplingDefaults::from_generation_config(&generation);
    Ok(Loaded {
        weights,
        tokenizer,
        sampling,
        label: None,
        format: Format::Folder(folder.to_owned()),
    })
}

/// The model that a `config.json` describes.
pub(crate) fn read_spec(config: &Fields) -> Result<ModelSpec> {
    Ok(describe::blueprint(config)?.spec)
}

/// Whether a name is safe as one step of both a path and a URL.
fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
