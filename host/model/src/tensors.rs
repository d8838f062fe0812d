//! A checkpoint's tensors by name, whatever the format. Each is taken once, and checked against the
//! shape that the spec implies.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use rayon::prelude::*;
use ws_core::{Error, Result};

use crate::bytes::Bytes;
use crate::{DType, Matrix, blocks};

/// What a tensor's bytes mean.
pub(crate) enum Encoding {
    Weights(DType),
    /// Plain bytes, which hold MXFP4 in safetensors.
    Raw,
    /// FP8 numbers that have not been joined with their scales.
    E4m3,
    /// An unsupported type, described for the error message.
    Unknown(String),
}

/// Unless the encoding is unknown, `bytes` has exactly the length that it and `shape` imply.
pub(crate) struct Tensor {
    pub(crate) file: Arc<str>,
    pub(crate) name: String,
    pub(crate) encoding: Encoding,
    /// The slowest axis first.
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Bytes,
}

impl Tensor {
    pub(crate) fn invalid(&self, message: impl Display) -> Error {
        Error::invalid(&self.file, format!("tensor `{}` {message}", self.name))
    }

    fn dtype(&self) -> Result<DType> {
        let found = match &self.encoding {
            Encoding::Weights(dtype) => return Ok(*dtype),
            Encoding::Raw => "U8",
            Encoding::E4m3 => "F8_E4M3, though config.json's `quant_method` is not fp8",
            Encoding::Unknown(found) => found.as_str(),
        };
        Err(Error::unsupported(&self.file, format!("type of tensor `{}`: {found}", self.name)))
    }

    /// The last axis gives the columns, and the others the rows.
    pub(crate) fn matrix(&self) -> Result<Matrix> {
        let dtype = self.dtype()?;
        let (&cols, outer) = self.shape.split_last().ok_or_else(|| self.invalid("has no axes"))?;
        Ok(Matrix::packed(dtype, outer.iter().product(), cols, self.bytes.clone()))
    }

    fn raw(self) -> Result<Bytes> {
        match self.encoding {
            Encoding::Raw => Ok(self.bytes),
            _ => Err(self.invalid("should have the type U8")),
        }
    }
}

/// The tensors that have not been taken yet.
pub(crate) struct Tensors {
    /// The file or folder.
    origin: String,
    by_name: BTreeMap<String, Tensor>,
}

impl Tensors {
    pub(crate) fn new(origin: impl Display) -> Self {
        Self { origin: origin.to_string(), by_name: BTreeMap::new() }
    }

    pub(crate) fn insert(&mut self, tensor: Tensor) -> Result<()> {
        if self.contains(&tensor.name) {
            return Err(tensor.invalid("appears twice"));
        }
        self.by_name.insert(tensor.name.clone(), tensor);
        Ok(())
    }

    /// Gives each tensor the name that `rename` returns for it, or drops it.
    pub(crate) fn rename(&mut self, rename: impl Fn(&str) -> Option<String>) -> Result<()> {
        for mut tensor in std::mem::take(&mut self.by_name).into_values() {
            if let Some(name) = rename(&tensor.name) {
                tensor.name = name;
                self.insert(tensor)?;
            }
        }
        Ok(())
    }

    pub(crate) fn append(&mut self, other: Self) -> Result<()> {
        other.by_name.into_values().try_for_each(|tensor| self.insert(tensor))
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Tensor> {
        self.by_name.values()
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub(crate) fn invalid(&self, cause: impl Display) -> Error {
        Error::invalid(&self.origin, cause)
    }

    fn missing(&self, name: &str) -> Error {
        Error::invalid(&self.origin, format!("tensor `{name}` is missing"))
    }

    pub(crate) fn get(&self, name: &str) -> Result<&Tensor> {
        self.by_name.get(name).ok_or_else(|| self.missing(name))
    }

    pub(crate) fn remove(&mut self, name: &str) -> Result<Tensor> {
        self.by_name.remove(name).ok_or_else(|| self.missing(name))
    }

    /// Drops a tensor, if it is there.
    pub(crate) fn discard(&mut self, name: &str) {
        self.by_name.remove(name);
    }

    /// Fails unless every tensor holds weights of a known type.
    pub(crate) fn check_types(&self) -> Result<()> {
        self.by_name.values().try_for_each(|tensor| tensor.dtype().map(drop))
    }

    /// `shape` must have no zero.
    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.remove(name)?;
        // GGUF writers may drop or add leading axes of length 1.
        let significant = |shape: &[usize]| -> Vec<usize> {
            shape.iter().copied().skip_while(|&axis| axis == 1).collect()
        };
        if significant(&tensor.shape) != significant(shape) {
            let found = &tensor.shape;
            return Err(tensor.invalid(format!(
                "does not fit the configuration: expected shape {shape:?}, found {found:?}"
            )));
        }
        Ok(tensor)
    }

    /// Takes a tensor as a view whose columns are its last axis.
    pub(crate) fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        self.take(name, shape)?.matrix()
    }

    /// Takes a tensor as finite numbers.
    pub(crate) fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.take(name, shape)?;
        let dtype = tensor.dtype()?;
        let mut values = vec![0.0_f32; shape.iter().product()];
        blocks::dequantize(dtype, &tensor.bytes, &[], &mut values);
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(tensor.invalid(format!("should be finite, found {value}"))),
            None => Ok(values),
        }
    }

    /// Takes `NAME_blocks` and `NAME_scales` as a view of `[count * rows, cols]`.
    pub(crate) fn mxfp4_stack(
        &mut self,
        name: &str,
        [count, rows, cols]: [usize; 3],
    ) -> Result<Matrix> {
        if !cols.is_multiple_of(32) {
            let cause = format!(
                "`{name}` has rows of {cols}, which do not divide into MXFP4's blocks of 32"
            );
            return Err(Error::invalid(&self.origin, cause));
        }
        let blocks = self.take(&format!("{name}_blocks"), &[count, rows, cols / 32, 16])?.raw()?;
        let scales = self.take(&format!("{name}_scales"), &[count, rows, cols / 32])?.raw()?;
        Ok(Matrix::mxfp4_hf(count * rows, cols, blocks, scales))
    }

    /// Takes floats stored as `[count, cols, rows]`, and copies them to `[count * rows, cols]`.
    pub(crate) fn transposed_stack(
        &mut self,
        name: &str,
        [count, rows, cols]: [usize; 3],
    ) -> Result<Matrix> {
        let tensor = self.take(name, &[count, cols, rows])?;
        let dtype = tensor.dtype()?;
        let bytes = match dtype {
            DType::F32 => transpose::<4>(&tensor.bytes, rows, cols),
            DType::F16 | DType::BF16 => transpose::<2>(&tensor.bytes, rows, cols),
            _ => return Err(tensor.invalid(format!("should hold floats, found {dtype}"))),
        };
        Ok(Matrix::packed(dtype, count * rows, cols, bytes.into()))
    }

    /// Fails if a tensor was not used, because ignoring it would silently run a different model.
    pub(crate) fn finish(self) -> Result<()> {
        // Older checkpoints store RoPE's frequencies, which transformers recomputes too.
        match self.by_name.values().find(|tensor| !tensor.name.ends_with("rotary_emb.inv_freq")) {
            Some(tensor) => {
                Err(tensor.invalid("has no place in the model that the configuration describes"))
            }
            None => Ok(()),
        }
    }
}

/// Turns each `[cols, rows]` of `WIDTH`-byte numbers into `[rows, cols]`.
fn transpose<const WIDTH: usize>(source: &[u8], rows: usize, cols: usize) -> Vec<u8> {
    /// Rows that are written together, so that each cache line is read once.
    const BAND: usize = 32;
    let mut bytes = vec![0_u8; source.len()];
    let targets = bytes.as_chunks_mut::<WIDTH>().0.par_chunks_mut(rows * cols);
    targets.zip(source.as_chunks::<WIDTH>().0.par_chunks(rows * cols)).for_each(
        |(target, source)| {
            for (band, target) in target.chunks_mut(BAND * cols).enumerate() {
                for (col, column) in source.chunks(rows).enumerate() {
                    for (row, number) in column[band * BAND..].iter().take(BAND).enumerate() {
                        target[row * cols + col] = *number;
                    }
                }
            }
        },
    );
    bytes
}
