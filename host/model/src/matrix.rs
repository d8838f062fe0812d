//! A matrix in its stored type, as a view of a file or a buffer.

use std::fmt;

use ws_core::{Error, Result};

use crate::bytes::Bytes;
use crate::{DType, blocks};

/// Equally spaced rows of bytes.
#[derive(Clone)]
struct StridedRows {
    bytes: Bytes,
    start: usize,
    stride: usize,
    row_bytes: usize,
}

impl StridedRows {
    fn packed(bytes: Bytes, start: usize, row_bytes: usize) -> Self {
        Self { bytes, start, stride: row_bytes, row_bytes }
    }

    #[inline]
    fn row(&self, row: usize) -> &[u8] {
        &self.bytes[self.start + row * self.stride..][..self.row_bytes]
    }

    fn select(&self, first: usize, step: usize) -> Self {
        Self { start: self.start + first * self.stride, stride: self.stride * step, ..self.clone() }
    }
}

/// `[rows, cols]` weights. Clones share their bytes. Rows need be neither adjacent nor aligned.
///
/// The row methods panic on a row that does not exist, or on a buffer of the wrong length.
#[derive(Clone)]
pub struct Matrix {
    dtype: DType,
    rows: usize,
    cols: usize,
    blocks: StridedRows,
    /// Rows are empty unless the type is [`DType::Mxfp4Hf`].
    scales: StridedRows,
}

impl Matrix {
    /// Copies `values`, which are row after row.
    ///
    /// # Panics
    /// Unless there are `rows * cols` values.
    pub fn from_f32(rows: usize, cols: usize, values: &[f32]) -> Self {
        assert_eq!(values.len(), rows * cols, "values for a {rows} x {cols} matrix");
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self::packed(DType::F32, rows, cols, bytes.into())
    }

    /// Takes encoded rows, one after another. For [`DType::Mxfp4Hf`], all rows' blocks are followed
    /// by all rows' exponents.
    pub fn from_bytes(dtype: DType, rows: usize, cols: usize, bytes: Vec<u8>) -> Result<Self> {
        let expected = dtype
            .row_bytes(cols)
            .and_then(|blocks| blocks.checked_add(scale_bytes(dtype, cols))?.checked_mul(rows));
        let cause = match expected {
            Some(expected) if expected == bytes.len() => {
                return Ok(Self::packed(dtype, rows, cols, bytes.into()));
            }
            Some(expected) => format!("takes {expected} bytes, found {}", bytes.len()),
            None => format!("does not divide into blocks of {}", dtype.block_len()),
        };
        Err(Error::Argument(format!("a {rows} x {cols} {dtype} matrix {cause}")))
    }

    /// A view of bytes laid out as for [`Matrix::from_bytes`], whose length is known to be right.
    pub(crate) fn packed(dtype: DType, rows: usize, cols: usize, bytes: Bytes) -> Self {
        let row_bytes = cols / dtype.block_len() * dtype.block_bytes();
        let scales = StridedRows::packed(bytes.clone(), rows * row_bytes, scale_bytes(dtype, cols));
        Self { dtype, rows, cols, blocks: StridedRows::packed(bytes, 0, row_bytes), scales }
    }

    /// A view of Hugging Face's two MXFP4 tensors, whose lengths are known to be right.
    pub(crate) fn mxfp4_hf(rows: usize, cols: usize, blocks: Bytes, scales: Bytes) -> Self {
        let scales = StridedRows::packed(scales, 0, cols / 32);
        Self { scales, ..Self::packed(DType::Mxfp4Hf, rows, cols, blocks) }
    }

    /// A view of `count` rows: `first`, `first + step` and so on.
    pub(crate) fn select(&self, first: usize, count: usize, step: usize) -> Self {
        let (blocks, scales) = (self.blocks.select(first, step), self.scales.select(first, step));
        Self { dtype: self.dtype, rows: count, cols: self.cols, blocks, scales }
    }

    /// The number of outputs.
    #[inline]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of inputs, a multiple of the type's block length.
    #[inline]
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The stored type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Bytes in all rows, separate exponents included.
    pub fn size_bytes(&self) -> usize {
        self.rows * (self.blocks.row_bytes + self.scales.row_bytes)
    }

    /// A row's blocks, as stored.
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        assert!(row < self.rows, "row {row} of {}", self.rows);
        self.blocks.row(row)
    }

    /// A row's exponents, one for each block, if the type is [`DType::Mxfp4Hf`]; otherwise empty.
    #[inline]
    pub fn row_scales(&self, row: usize) -> &[u8] {
        assert!(row < self.rows, "row {row} of {}", self.rows);
        self.scales.row(row)
    }

    /// Writes a row's weights to `out`, which is `[cols]`.
    pub fn dequantize_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.cols);
        blocks::dequantize(self.dtype, self.row(row), self.row_scales(row), out);
    }

    /// Unpacks a row of a Q or IQ type, so that weight `i` is
    /// `quants[i] * scales[i / 16] + mins[i / 16]`.
    ///
    /// `quants` is `[cols]`, and gets signed bytes for Q8_0 and the IQ4 types, 6-bit codes around
    /// 32 for Q3_K and IQ3_XXS, 4-bit codes for IQ3_S, and otherwise the stored codes. `scales` and
    /// `mins` are `[cols / 16]`.
    ///
    /// # Panics
    /// If the type is a float, FP8 or MXFP4.
    pub fn integer_row(&self, row: usize, quants: &mut [i8], scales: &mut [f32], mins: &mut [f32]) {
        let groups = self.cols / 16;
        assert_eq!((quants.len(), scales.len(), mins.len()), (self.cols, groups, groups));
        blocks::unpack_integers(self.dtype, self.row(row), quants, scales, mins);
    }

    /// Unpacks a row of either MXFP4 layout. `codes` is `[cols]`, and gets one E2M1 code in each
    /// byte, in the weights' order. `exponents` is `[cols / 32]`, and gets the E8M0 bytes.
    ///
    /// # Panics
    /// If the type is not MXFP4.
    pub fn mxfp4_row(&self, row: usize, codes: &mut [u8], exponents: &mut [u8]) {
        assert_eq!((codes.len(), exponents.len()), (self.cols, self.cols / 32));
        blocks::unpack_mxfp4(self.dtype, self.row(row), self.row_scales(row), codes, exponents);
    }
}

/// Bytes that a row keeps apart from its blocks.
fn scale_bytes(dtype: DType, cols: usize) -> usize {
    if dtype == DType::Mxfp4Hf { cols / 32 } else { 0 }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Matrix({:?}, {} x {})", self.dtype, self.rows, self.cols)
    }
}
