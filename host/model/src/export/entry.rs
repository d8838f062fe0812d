//! A tensor that is yet to be written, in pieces that threads encode one at a time.

use crate::{DType, Matrix};

/// A BF16 number as a file holds it.
pub(super) type Bf16Bytes = [u8; 2];

/// About the most numbers in a piece of a plain matrix.
const PIECE_LEN: usize = 1 << 22;
/// Rows that are transposed together, so that each write fills a cache line.
const BAND: usize = 32;
/// Weights that share a scale in MXFP4.
const MXFP4_BLOCK: usize = 32;

pub(super) struct Entry {
    pub(super) name: String,
    /// The slowest axis first.
    pub(super) shape: Vec<usize>,
    /// In the order of their bytes.
    pub(super) pieces: Vec<Piece>,
}

pub(super) enum Piece {
    Values(Vec<f32>),
    Rows(Matrix),
    /// Matrices of one shape, whose rows are interleaved and then transposed.
    Columns(Vec<Matrix>),
    /// The codes of MXFP4 matrices of one shape, whose rows are interleaved: two in each byte.
    Codes(Vec<Matrix>),
    /// Their exponents: one byte for each block.
    Scales(Vec<Matrix>),
}

impl Entry {
    pub(super) fn values(name: String, shape: &[usize], values: &[f32]) -> Self {
        Self { name, shape: shape.to_vec(), pieces: vec![Piece::Values(values.to_vec())] }
    }

    /// Matrices of one width, stacked vertically.
    pub(super) fn rows(name: String, parts: &[&Matrix]) -> Self {
        let cols = parts[0].cols();
        let step = PIECE_LEN.div_ceil(cols);
        let mut pieces = Vec::new();
        for part in parts {
            for first in (0..part.rows()).step_by(step) {
                pieces.push(Piece::Rows(part.select(first, step.min(part.rows() - first), 1)));
            }
        }
        Self { name, shape: vec![parts.iter().map(|part| part.rows()).sum(), cols], pieces }
    }

    /// A stack with one [`Piece::Columns`] for each expert.
    pub(super) fn transposed(name: String, experts: Vec<Vec<Matrix>>) -> Self {
        let parts = &experts[0];
        let shape = vec![experts.len(), parts[0].cols(), parts.len() * parts[0].rows()];
        Self { name, shape, pieces: experts.into_iter().map(Piece::Columns).collect() }
    }

    /// `NAME_blocks` and `NAME_scales`, with one piece for each expert's MXFP4 matrices.
    pub(super) fn mxfp4(name: &str, experts: Vec<Vec<Matrix>>) -> [Self; 2] {
        let parts = &experts[0];
        let (rows, blocks) = (parts.len() * parts[0].rows(), parts[0].cols() / MXFP4_BLOCK);
        [
            Self {
                name: format!("{name}_blocks"),
                shape: vec![experts.len(), rows, blocks, MXFP4_BLOCK / 2],
                pieces: experts.iter().cloned().map(Piece::Codes).collect(),
            },
            Self {
                name: format!("{name}_scales"),
                shape: vec![experts.len(), rows, blocks],
                pieces: experts.into_iter().map(Piece::Scales).collect(),
            },
        ]
    }

    /// Its type's name in safetensors.
    pub(super) fn dtype(&self) -> &'static str {
        match self.pieces.first() {
            Some(Piece::Codes(_) | Piece::Scales(_)) => "U8",
            _ => "BF16",
        }
    }

    pub(super) fn size_bytes(&self) -> u64 {
        self.pieces.iter().map(Piece::size_bytes).sum()
    }
}

impl Piece {
    /// Its size in pairs of bytes. An MXFP4 expert's two widths are whole blocks, so none is split.
    fn count(&self) -> usize {
        let weights = |parts: &[Matrix]| parts.len() * parts[0].rows() * parts[0].cols();
        match self {
            Self::Values(values) => values.len(),
            Self::Rows(matrix) => matrix.rows() * matrix.cols(),
            Self::Columns(parts) => weights(parts),
            Self::Codes(parts) => weights(parts) / 4,
            Self::Scales(parts) => weights(parts) / (2 * MXFP4_BLOCK),
        }
    }

    pub(super) fn size_bytes(&self) -> u64 {
        (self.count() * size_of::<Bf16Bytes>()) as u64
    }

    /// The piece's bytes, made in `buffer`, which grows if it must.
    pub(super) fn encode<'a>(&self, buffer: &'a mut Vec<Bf16Bytes>) -> &'a [u8] {
        let count = self.count();
        if buffer.len() < count {
            buffer.resize(count, [0; 2]);
        }
        let out = &mut buffer[..count];
        match self {
            Self::Values(values) => round(values, out),
            Self::Rows(matrix) => {
                let mut floats = vec![0.0; matrix.cols()];
                for (row, out) in out.chunks_mut(matrix.cols()).enumerate() {
                    encode_row(matrix, row, &mut floats, out);
                }
            }
            Self::Columns(parts) => transpose(parts, out),
            Self::Codes(parts) => each_mxfp4_row(parts, out, |codes, _, out| {
                for (byte, [low, high]) in out.iter_mut().zip(codes.as_chunks::<2>().0) {
                    *byte = low | (high << 4);
                }
            }),
            Self::Scales(parts) => {
                each_mxfp4_row(parts, out, |_, exponents, out| out.copy_from_slice(exponents));
            }
        }
        buffer[..count].as_flattened()
    }
}

/// Calls `write` with the codes and exponents of each interleaved row, and its share of `out`.
fn each_mxfp4_row(
    parts: &[Matrix],
    out: &mut [Bf16Bytes],
    write: impl Fn(&[u8], &[u8], &mut [u8]),
) {
    let (out, cols) = (out.as_flattened_mut(), parts[0].cols());
    let row_bytes = out.len() / (parts.len() * parts[0].rows());
    let (mut codes, mut exponents) = (vec![0; cols], vec![0; cols / MXFP4_BLOCK]);
    for (output, out) in out.chunks_exact_mut(row_bytes).enumerate() {
        parts[output % parts.len()].mxfp4_row(output / parts.len(), &mut codes, &mut exponents);
        write(&codes, &exponents, out);
    }
}

/// `out` is `[cols, parts * rows]`.
fn transpose(parts: &[Matrix], out: &mut [Bf16Bytes]) {
    let (cols, outputs) = (parts[0].cols(), parts.len() * parts[0].rows());
    let mut floats = vec![0.0; cols];
    let mut band: Vec<Bf16Bytes> = vec![[0; 2]; BAND * cols];
    for first in (0..outputs).step_by(BAND) {
        let end = outputs.min(first + BAND);
        for (output, row) in (first..end).zip(band.chunks_mut(cols)) {
            encode_row(&parts[output % parts.len()], output / parts.len(), &mut floats, row);
        }
        for (col, line) in out.chunks_mut(outputs).enumerate() {
            for (row, number) in line[first..end].iter_mut().enumerate() {
                *number = band[row * cols + col];
            }
        }
    }
}

/// `floats` is scratch space for one row.
fn encode_row(matrix: &Matrix, row: usize, floats: &mut [f32], out: &mut [Bf16Bytes]) {
    if matrix.dtype() == DType::BF16 {
        out.as_flattened_mut().copy_from_slice(matrix.row(row));
    } else {
        matrix.dequantize_row(row, floats);
        round(floats, out);
    }
}

/// Rounds to the nearest BF16, ties to even. Unlike `half`'s conversion, this vectorises.
fn round(values: &[f32], out: &mut [Bf16Bytes]) {
    for (number, value) in out.iter_mut().zip(values) {
        let bits = value.to_bits();
        let nearest = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
        let bits = if value.is_nan() { bits | 0x0040_0000 } else { nearest };
        *number = ((bits >> 16) as u16).to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn rounding_agrees_with_the_half_crate() {
        for high in 0..=u32::from(u16::MAX) {
            let values = [0, 0x7fff, 0x8000, 0x8001].map(|low| f32::from_bits((high << 16) | low));
            let mut found = [[0; 2]; 4];
            round(&values, &mut found);
            assert_eq!(found, values.map(|value| bf16::from_f32(value).to_le_bytes()));
        }
    }
}
