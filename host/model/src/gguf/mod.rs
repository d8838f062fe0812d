//! Reading a GGUF file.

mod config;
mod container;
pub mod control_vector;
mod cursor;
mod delta;
mod gemma4;
mod rope;
mod split;

use std::path::Path;

use ws_core::Result;
use ws_tokenizer::Tokenizer;

use crate::assemble::assemble;
use crate::inventory::QuantLabel;
use crate::loaded::{Format, Loaded};
use crate::{DType, Matrix, SamplingDefaults, names};

pub(crate) fn load(path: &Path) -> Result<Loaded> {
    let (metadata, mut tensors) = split::read(path)?;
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
    let (_, tensors) = split::read(path.as_ref())?;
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
        10 => mix("Q2_K", DType::Q2K, DType::Q4_0),
        11 => mix("Q3_K_S", DType::Q3K, DType::Q4_0),
        12 => mix("Q3_K_M", DType::Q3K, DType::Q4_0),
        13 => mix("Q3_K_L", DType::Q3K, DType::Q4_0),
        14 => mix("Q4_K_S", DType::Q4K, DType::Q5_0),
        15 => mix("Q4_K_M", DType::Q4K, DType::Q5_0),
        16 => mix("Q5_K_S", DType::Q5K, DType::Q5_1),
        17 => mix("Q5_K_M", DType::Q5K, DType::Q5_1),
        18 => mix("Q6_K", DType::Q6K, DType::Q8_0),
        21 => mix("Q2_K_S", DType::Q2K, DType::Q4_0),
        22 => mix("IQ3_XS", DType::Iq3S, DType::Iq4Nl),
        23 => mix("IQ3_XXS", DType::Iq3Xxs, DType::Iq4Nl),
        25 => QuantLabel::uniform(DType::Iq4Nl),
        26 => mix("IQ3_S", DType::Iq3S, DType::Iq4Nl),
        27 => mix("IQ3_M", DType::Iq3S, DType::Iq4Nl),
        30 => mix("IQ4_XS", DType::Iq4Xs, DType::Iq4Nl),
        32 => QuantLabel::uniform(DType::BF16),
        _ => return None,
    })
}
