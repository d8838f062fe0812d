//! Reading a GGUF file.

mod config;
mod container;
pub mod control_vector;
mod cursor;
mod rope;

use std::path::Path;

use ws_core::{Error, Result};
use ws_tokenizer::Tokenizer;

use crate::assemble::assemble;
use crate::inventory::QuantLabel;
use crate::loaded::{Format, Loaded};
use crate::{DType, Matrix, SamplingDefaults, names};

pub(crate) fn load(path: &Path) -> Result<Loaded> {
    let (metadata, mut tensors) = container::read(path)?;
    if let Some(parts) = metadata.get::<usize>("split.count")?.filter(|&parts| parts > 1) {
        let feature =
            format!("split GGUF of {parts} parts; join them with `llama-gguf-split --merge`");
        return Err(Error::unsupported(path.display(), feature));
    }
    tensors.check_types()?;
    let (model_config, rope) = config::model_config(&metadata, &mut tensors)?;
    let weights = assemble(model_config, &names::GGUF, tensors)?;
    let tokenizer = Tokenizer::from_gguf(&metadata, &weights.spec)?;
    let label =
        metadata.value("general.file_type").and_then(|file_type| label(file_type.as_u64()?));
    let sampling = SamplingDefaults::from_gguf(&metadata);
    Ok(Loaded { weights, tokenizer, sampling, label, format: Format::Gguf(rope) })
}

/// One tensor of any GGUF file, whatever its architecture. The fastest axis gives the columns, and
/// the others the rows.
pub fn read_gguf_tensor(path: impl AsRef<Path>, name: &str) -> Result<Matrix> {
    let (_, tensors) = container::read(path.as_ref())?;
    tensors.get(name)?.matrix()
}

/// What llama.cpp means by a `general.file_type`.
fn label(file_type: u64) -> Option<QuantLabel> {
    let mix = |name, base, fallback| QuantLabel { name, base, fallback };
    Some(match file_type {
        0 => QuantLabel::uniform(DType::F32),
        1 => QuantLabel::uniform(DType::F16),
        2 => QuantLabel::uniform(DType::Q4_0),
        3 => QuantLabel::uniform(DType::Q4_1),
        7 => QuantLabel::uniform(DType::Q8_0),
        8 => QuantLabel::uniform(DType::Q5_0),
        9 => QuantLabel::uniform(DType::Q5_1),
        14 => mix("Q4_K_S", DType::Q4K, DType::Q5_0),
        15 => mix("Q4_K_M", DType::Q4K, DType::Q5_0),
        16 => mix("Q5_K_S", DType::Q5K, DType::Q5_1),
        17 => mix("Q5_K_M", DType::Q5K, DType::Q5_1),
        18 => mix("Q6_K", DType::Q6K, DType::Q8_0),
        32 => QuantLabel::uniform(DType::BF16),
        _ => return None,
    })
}
