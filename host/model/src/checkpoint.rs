//! From a path or a hub id to weights and a tokenizer.

use std::path::Path;
use std::sync::Arc;

use ws_core::files::GgufPart;
use ws_core::{Error, Result};
use ws_tokenizer::Tokenizer;

use crate::inventory::QuantLabel;
use crate::loaded::{Format, Loaded};
use crate::quantize::Encoder;
use crate::{DType, SamplingDefaults, Weights, gguf, hf};

/// How to load a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LoadOptions {
    /// Converts float and FP8 matrices to this type: F32, F16, BF16, Q8_0, Q4_0 or MXFP4. Routers,
    /// and matrices whose rows do not divide into its blocks, stay as they are.
    pub quantize: Option<DType>,
}

/// A model that is ready for a backend.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The hub id, the folder's name, or the file's name without `.gguf` and a part's number.
    pub name: String,
    /// Views of the mapped files, unless they were converted at load.
    pub weights: Weights,
    /// The vocabulary.
    pub tokenizer: Arc<Tokenizer>,
    /// The quantisation that was loaded, such as `BF16`, `Q4_K_M` or `MXFP4`.
    pub quant_kind: String,
    /// How to sample when a request does not say.
    pub sampling: SamplingDefaults,
}

impl Checkpoint {
    /// Opens a GGUF file or a Hugging Face folder. A `source` that does not exist on disk, and
    /// looks like `owner/name[:quant][@revision]`, is taken from the hub's cache or downloaded.
    pub fn open(source: &str, options: &LoadOptions) -> Result<Self> {
        Ok(Self::open_with_format(source, options)?.0)
    }

    pub(crate) fn open_with_format(source: &str, options: &LoadOptions) -> Result<(Self, Format)> {
        let encoder = options.quantize.map(Encoder::new).transpose()?;
        let (name, Loaded { mut weights, tokenizer, sampling, mut label, format }) = load(source)?;
        if let Some(encoder) = encoder
            && weights.quantize(encoder) > 0
        {
            label = Some(QuantLabel::uniform(encoder.dtype));
        }
        let quant_kind = weights.quant_kind(label).to_owned();
        Ok((Self { name, weights, tokenizer: Arc::new(tokenizer), quant_kind, sampling }, format))
    }
}

fn load(source: &str) -> Result<(String, Loaded)> {
    let path = Path::new(source);
    match path.metadata() {
        Ok(metadata) if metadata.is_dir() => Ok((local_name(path), hf::load(path)?)),
        Ok(_) => Ok((local_name(path), gguf::load(path)?)),
        Err(_) if ws_hub::is_hub_id(source) => {
            let path = ws_hub::fetch_model(source, &|config| hf::read_spec(config).map(drop))?;
            let loaded = if path.is_dir() { hf::load(&path) } else { gguf::load(&path) };
            Ok((source.to_owned(), loaded?))
        }
        Err(cause) => {
            let expected = "a GGUF file, a Hugging Face folder or a hub id such as owner/name or owner/name:Q4_K_M";
            Err(Error::not_found(source, format!("{cause}; expected {expected}")))
        }
    }
}

fn local_name(path: &Path) -> String {
    // Links are followed only for `.` and `..`: in the hub's cache they lead to a hash.
    let resolved = path.canonicalize().unwrap_or_default();
    let name = path.file_name().or(resolved.file_name()).unwrap_or(path.as_os_str());
    let name = name.to_string_lossy();
    let stem = GgufPart::parse(&name).map(|part| part.stem);
    stem.or(name.strip_suffix(".gguf")).unwrap_or(&name).to_owned()
}
