//! llama.cpp's control vectors: a GGUF whose tensor `direction.N` is added to block N's output.

use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
use candle_core::{Device, Tensor};
use ws_core::{Error, Result};

use super::container;

const ARCHITECTURE: &str = "controlvector";

/// Each layer with its direction, by ascending layer. `file` is the name in errors.
pub fn read(bytes: &[u8], file: &str) -> Result<Vec<(usize, Vec<f32>)>> {
    let (metadata, tensors) = container::parse(bytes.to_vec().into(), file.into())?;
    if metadata.get::<&str>("general.architecture")?.is_some_and(|name| name != ARCHITECTURE) {
        return Err(metadata.unsupported("general.architecture", ARCHITECTURE));
    }
    let mut directions = Vec::new();
    for tensor in tensors.all() {
        let layer = tensor.name.strip_prefix("direction.").and_then(|layer| layer.parse().ok());
        let (Some(layer @ 1..), &[width]) = (layer, &tensor.shape[..]) else {
            let cause =
                format!("expected vectors named `direction.1` and up, found `{}`", tensor.name);
            return Err(Error::invalid(file, cause));
        };
        let mut values = vec![0.0; width];
        tensor.matrix()?.dequantize_row(0, &mut values);
        directions.push((layer, values));
    }
    directions.sort_by_key(|direction| direction.0);
    Ok(directions)
}

/// The file for these layers' directions. `model_hint` names the model, for people.
pub fn write(directions: &[(usize, Vec<f32>)], model_hint: &str) -> Result<Vec<u8>> {
    let encode = || -> candle_core::Result<Vec<u8>> {
        let mut tensors = Vec::new();
        for (layer, values) in directions {
            let tensor = Tensor::new(values.as_slice(), &Device::Cpu)?;
            tensors
                .push((format!("direction.{layer}"), QTensor::quantize(&tensor, GgmlDType::F32)?));
        }
        let metadata = [
            ("general.architecture", &gguf_file::Value::String(ARCHITECTURE.into())),
            ("controlvector.model_hint", &gguf_file::Value::String(model_hint.into())),
            ("controlvector.layer_count", &gguf_file::Value::U32(directions.len() as u32)),
        ];
        let tensors: Vec<_> =
            tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let mut file = std::io::Cursor::new(Vec::new());
        gguf_file::write(&mut file, &metadata, &tensors)?;
        Ok(file.into_inner())
    };
    encode().map_err(|error| Error::Argument(format!("cannot write a control vector: {error}")))
}
