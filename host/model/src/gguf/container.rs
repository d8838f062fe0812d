//! Parses a GGUF file's metadata and tensor table, whatever the architecture.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};
use ws_core::files::Fields;
use ws_core::{Error, Result};

use super::cursor::{Cursor, Parsed};
use crate::DType;
use crate::bytes::Bytes;
use crate::tensors::{Encoding, Tensor, Tensors};

/// The most keys, and the most tensors.
const MAX_ENTRIES: usize = 1 << 16;
const MAX_AXES: u32 = 4;

/// A line of the tensor table.
struct Entry {
    name: String,
    /// The slowest axis first, which is the reverse of the file's order.
    shape: Vec<usize>,
    type_id: u32,
    /// From the start of the tensor data.
    offset: usize,
}

struct Header {
    metadata: Map<String, Value>,
    entries: Vec<Entry>,
    len: usize,
}

/// Maps a file, and checks that its tensors lie within it and apart from each other.
pub(super) fn read(path: &Path) -> Result<(Fields, Tensors)> {
    parse(Bytes::map(path)?, path.display().to_string().into())
}

/// The same for a file's bytes. `file` is its name in errors.
pub(super) fn parse(bytes: Bytes, file: Arc<str>) -> Result<(Fields, Tensors)> {
    let Header { metadata, mut entries, len } =
        header(&mut Cursor::new(&bytes)).map_err(|cause| Error::invalid(&file, cause))?;
    // The header holds the vocabulary, which is megabytes, and has now been copied.
    bytes.release_first(len);
    let metadata = Fields::new(&file, metadata);
    let alignment = metadata.get::<usize>("general.alignment")?.unwrap_or(32);
    if !alignment.is_power_of_two() {
        let message = format!("should be a power of two, found {alignment}");
        return Err(metadata.invalid("general.alignment", message));
    }
    let data_start = len.next_multiple_of(alignment);

    let mut tensors = Tensors::new(&file);
    let mut free_from = 0;
    entries.sort_by_key(|entry| entry.offset);
    for Entry { name, shape, type_id, offset } in entries {
        let invalid = |message: String| Error::invalid(&file, format!("tensor `{name}` {message}"));
        let encoding = encoding(type_id);
        let size = match encoding {
            Encoding::Weights(dtype) => size_bytes(dtype, &shape).map_err(invalid)?,
            _ => 0,
        };
        let start = data_start.saturating_add(offset);
        let Some(data) = bytes.slice(start, size) else {
            let (end, found) = (start.saturating_add(size), bytes.len());
            return Err(invalid(format!(
                "ends at offset {end}, past the end of the file at {found}: the file is truncated or damaged"
            )));
        };
        if !offset.is_multiple_of(alignment) {
            return Err(invalid(format!(
                "has offset {offset}, which is not aligned to {alignment}"
            )));
        }
        if offset < free_from {
            return Err(invalid(format!(
                "at offset {offset} overlaps a tensor that ends at {free_from}"
            )));
        }
        free_from = offset + size;
        tensors.insert(Tensor { file: Arc::clone(&file), name, encoding, shape, bytes: data })?;
    }
    Ok((metadata, tensors))
}

fn header(cursor: &mut Cursor<'_>) -> Parsed<Header> {
    let magic = cursor.bytes::<4>()?;
    if &magic != b"GGUF" {
        return Err(format!(
            "not a GGUF file: expected the magic `GGUF`, found `{}` (for safetensors, name the folder)",
            magic.escape_ascii()
        ));
    }
    match cursor.u32()? {
        // These two differ only in that version 3 can be big-endian.
        2 | 3 => {}
        0x0300_0000 => return Err("unsupported big-endian GGUF".to_owned()),
        version => return Err(format!("unsupported GGUF version {version}; expected 2 or 3")),
    }
    let tensor_count = cursor.count("tensors", MAX_ENTRIES)?;
    let key_count = cursor.count("metadata keys", MAX_ENTRIES)?;

    let mut metadata = Map::new();
    for index in 0..key_count {
        let key = cursor.string().map_err(|cause| format!("metadata key {index}: {cause}"))?;
        let value = cursor.value().map_err(|cause| format!("metadata `{key:.80}`: {cause}"))?;
        if metadata.contains_key(&key) {
            return Err(format!("metadata `{key:.80}` appears twice"));
        }
        metadata.insert(key, value);
    }
    let mut entries = Vec::new();
    for index in 0..tensor_count {
        let name = cursor.string().map_err(|cause| format!("name of tensor {index}: {cause}"))?;
        entries
            .push(entry(cursor, &name).map_err(|cause| format!("tensor `{name:.80}`: {cause}"))?);
    }
    Ok(Header { metadata, entries, len: cursor.position() })
}

fn entry(cursor: &mut Cursor<'_>, name: &str) -> Parsed<Entry> {
    let axes = cursor.u32()?;
    if !(1..=MAX_AXES).contains(&axes) {
        return Err(format!("expected 1 to {MAX_AXES} dimensions, found {axes}"));
    }
    let mut shape = (0..axes).map(|_| cursor.size()).collect::<Parsed<Vec<usize>>>()?;
    shape.reverse();
    Ok(Entry { name: name.to_owned(), shape, type_id: cursor.u32()?, offset: cursor.size()? })
}

/// `shape` has at least one axis.
fn size_bytes(dtype: DType, shape: &[usize]) -> Parsed<usize> {
    let (outer, cols, block) =
        (&shape[..shape.len() - 1], shape[shape.len() - 1], dtype.block_len());
    if shape.contains(&0) {
        return Err(format!("is empty: its shape is {shape:?}"));
    }
    if !cols.is_multiple_of(block) {
        return Err(format!(
            "has rows of {cols}, which do not divide into {dtype}'s blocks of {block}"
        ));
    }
    dtype
        .row_bytes(cols)
        .and_then(|row| outer.iter().try_fold(row, |size, &axis| size.checked_mul(axis)))
        .ok_or_else(|| format!("is too large: the size of shape {shape:?} overflows"))
}

fn encoding(type_id: u32) -> Encoding {
    Encoding::Weights(match type_id {
        0 => DType::F32,
        1 => DType::F16,
        2 => DType::Q4_0,
        3 => DType::Q4_1,
        6 => DType::Q5_0,
        7 => DType::Q5_1,
        8 => DType::Q8_0,
        10 => DType::Q2K,
        11 => DType::Q3K,
        12 => DType::Q4K,
        13 => DType::Q5K,
        14 => DType::Q6K,
        18 => DType::Iq3Xxs,
        20 => DType::Iq4Nl,
        21 => DType::Iq3S,
        23 => DType::Iq4Xs,
        30 => DType::BF16,
        39 => DType::Mxfp4,
        _ => return Encoding::Unknown(describe_unknown(type_id)),
    })
}

fn describe_unknown(type_id: u32) -> String {
    let name = match type_id {
        4 => return "GGUF type 4, Ollama's own MXFP4; use a GGUF made by llama.cpp".to_owned(),
        9 => " (Q8_1)",
        15 => " (Q8_K)",
        16 => " (IQ2_XXS)",
        17 => " (IQ2_XS)",
        19 => " (IQ1_S)",
        22 => " (IQ2_S)",
        29 => " (IQ1_M)",
        _ => "",
    };
    let known = DType::list(DType::ALL.into_iter().filter(|&dtype| dtype != DType::Fp8));
    format!("GGUF type {type_id}{name}; expected one of {known}")
}
