//! The safetensors files of a folder.

use std::path::Path;
use std::sync::Arc;

use safetensors::{Dtype, SafeTensorError, SafeTensors};
use ws_core::files::hf_folder::weight_files;
use ws_core::{Error, Result};

use crate::DType;
use crate::bytes::Bytes;
use crate::tensors::{Encoding, Tensor, Tensors};

pub(super) fn read(folder: &Path) -> Result<Tensors> {
    let mut tensors = Tensors::new(folder.display());
    for name in weight_files(folder)? {
        let path = folder.join(name);
        parse(&path, Bytes::map(&path)?, &mut tensors)?;
    }
    Ok(tensors)
}

/// Adds the tensors in one file's bytes.
pub(super) fn parse(path: &Path, bytes: Bytes, tensors: &mut Tensors) -> Result<()> {
    let file: Arc<str> = path.display().to_string().into();
    let (header_len, metadata) = SafeTensors::read_metadata(&bytes)
        .map_err(|cause| Error::invalid(&file, explain(&cause, &bytes)))?;
    for (name, info) in metadata.tensors() {
        let (start, end) = info.data_offsets;
        let data = start.checked_add(size_of::<u64>() + header_len);
        let data = data.and_then(|first| bytes.slice(first, end - start)).ok_or_else(|| {
            Error::invalid(&file, format!("tensor `{name}` lies past the end of the file"))
        })?;
        let encoding = match info.dtype {
            Dtype::F32 => Encoding::Weights(DType::F32),
            Dtype::F16 => Encoding::Weights(DType::F16),
            Dtype::BF16 => Encoding::Weights(DType::BF16),
            Dtype::U8 | Dtype::F8_E8M0 => Encoding::Raw,
            Dtype::F8_E4M3 => Encoding::E4m3,
            other => Encoding::Unknown(format!("{other:?}; expected F32, F16, BF16 or F8_E4M3")),
        };
        let shape = info.shape.clone();
        tensors.insert(Tensor { file: Arc::clone(&file), name, encoding, shape, bytes: data })?;
    }
    Ok(())
}

fn explain(cause: &SafeTensorError, file: &[u8]) -> String {
    match cause {
        _ if file.starts_with(b"version https://git-lfs") => {
            "expected weights, found a Git LFS pointer; run `git lfs pull`".to_owned()
        }
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => {
            format!(
                "truncated or damaged: its {} bytes are not the size that its header gives",
                file.len()
            )
        }
        _ => format!("damaged safetensors header: {cause}"),
    }
}
