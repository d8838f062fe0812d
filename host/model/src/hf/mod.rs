//! Reading a Hugging Face folder.

mod config;
mod delta;
mod fp8;
mod gemma4;
pub mod lora;
mod multimodal;
mod rope;
mod shards;

use std::path::Path;

use ws_core::files::Fields;
use ws_core::files::hf_folder::{CONFIG, GENERATION_CONFIG};
use ws_core::{Error, ModelSpec, Result};
use ws_tokenizer::Tokenizer;

use crate::assemble::assemble;
use crate::inventory::QuantLabel;
use crate::loaded::{Format, Loaded};
use crate::{DType, SamplingDefaults, names};

pub(crate) fn load(folder: &Path) -> Result<Loaded> {
    if !folder.join(CONFIG).exists() {
        let cause =
            format!("expected a Hugging Face folder, found no {CONFIG} (for GGUF, name the file)");
        return Err(Error::invalid(folder.display(), cause));
    }
    let config = Fields::from_json(&folder.join(CONFIG))?;
    let model_config = config::model_config(&config)?;
    let mut tensors = shards::read(folder)?;
    if multimodal::text_config(&config)?.is_some() {
        tensors.rename(multimodal::text_name)?;
    }
    if model_config.spec.delta.is_some() {
        // These predict further tokens, and transformers ignores them too.
        let is_spare = |name: &str| name.trim_start_matches("model.").starts_with("mtp.");
        tensors.rename(|name| (!is_spare(name)).then(|| name.to_owned()))?;
    }
    let tile = fp8::tile(&config)?;
    if let Some(tile) = tile {
        fp8::join_scales(&mut tensors, tile)?;
    }
    let weights = assemble(model_config, &names::HF, tensors)?;
    let generation = Fields::from_optional_json(&folder.join(GENERATION_CONFIG))?;
    let tokenizer = Tokenizer::from_folder(folder, &config, &generation, weights.spec.vocab_size)?;
    let sampling = SamplingDefaults::from_generation_config(&generation);
    let format = Format::Folder(folder.to_owned());
    let label = tile.map(|_| QuantLabel::uniform(DType::Fp8));
    Ok(Loaded { weights, tokenizer, sampling, label, format })
}

/// The model that a `config.json` describes.
pub(crate) fn read_spec(config: &Fields) -> Result<ModelSpec> {
    Ok(config::model_config(config)?.spec)
}
