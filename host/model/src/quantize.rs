//! Quantising float matrices at load, by rounding to the nearest code.

use half::{bf16, f16};
use rayon::prelude::*;
use ws_core::{Error, Result};

use crate::blocks::half_scale;
use crate::{DType, Matrix};

type EncodeRow = fn(&[f32], &mut [u8]);

const ENCODERS: [(DType, EncodeRow); 6] = [
    (DType::F32, |row, out| each_block(row, out, |weight: &[f32; 1]| weight[0].to_le_bytes())),
    (DType::F16, |row, out| each_block(row, out, |weight: &[f32; 1]| half(weight[0]))),
    (DType::BF16, |row, out| each_block(row, out, bfloat16)),
    (DType::Q8_0, |row, out| each_block(row, out, q8_0)),
    (DType::Q4_0, |row, out| each_block(row, out, q4_0)),
    (DType::Mxfp4, |row, out| each_block(row, out, mxfp4)),
];

/// Converts matrices to one type.
#[derive(Clone, Copy)]
pub(crate) struct Encoder {
    pub(crate) dtype: DType,
    encode_row: EncodeRow,
}

impl Encoder {
    pub(crate) fn new(dtype: DType) -> Result<Self> {
        let wanted = if dtype.is_mxfp4() { DType::Mxfp4 } else { dtype };
        match ENCODERS.iter().find(|entry| entry.0 == wanted) {
            Some(&(dtype, encode_row)) => Ok(Self { dtype, encode_row }),
            None => {
                let known = DType::list(ENCODERS.map(|entry| entry.0));
                Err(Error::Argument(format!(
                    "cannot quantise to {dtype} at load; expected one of {known}"
                )))
            }
        }
    }

    /// Quantising twice would only add error, so block types are left alone. FP8 is the exception,
    /// because no backend has a kernel of its own for it.
    pub(crate) fn applies_to(self, matrix: &Matrix) -> bool {
        (matrix.dtype().is_float() || matrix.dtype() == DType::Fp8)
            && matrix.dtype() != self.dtype
            && matrix.cols().is_multiple_of(self.dtype.block_len())
    }

    /// Converts a matrix that this encoder applies to.
    pub(crate) fn convert(self, matrix: &Matrix) -> Matrix {
        let (rows, cols) = (matrix.rows(), matrix.cols());
        let row_bytes = cols / self.dtype.block_len() * self.dtype.block_bytes();
        let mut bytes = vec![0_u8; rows * row_bytes];
        bytes.par_chunks_mut(row_bytes).enumerate().for_each_init(
            || vec![0.0_f32; cols],
            |weights, (row, out)| {
                matrix.dequantize_row(row, weights);
                (self.encode_row)(weights, out);
            },
        );
        Matrix::packed(self.dtype, rows, cols, bytes.into())
    }
}

fn each_block<const LEN: usize, const BYTES: usize>(
    row: &[f32],
    out: &mut [u8],
    encode: impl Fn(&[f32; LEN]) -> [u8; BYTES],
) {
    for (weights, block) in row.as_chunks::<LEN>().0.iter().zip(out.as_chunks_mut::<BYTES>().0) {
        *block = encode(weights);
    }
}

fn half(value: f32) -> [u8; 2] {
    f16::from_f32(value).to_le_bytes()
}

fn bfloat16(weight: &[f32; 1]) -> [u8; 2] {
    bf16::from_f32(weight[0]).to_le_bytes()
}

/// The first weight of the greatest magnitude, with its sign.
fn signed_absmax(weights: &[f32; 32]) -> f32 {
    weights
        .iter()
        .fold(0.0_f32, |best, &weight| if weight.abs() > best.abs() { weight } else { best })
}

fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

fn join_nibbles(codes: [u8; 32], out: &mut [u8]) {
    for (j, byte) in out.iter_mut().enumerate() {
        *byte = codes[j] | (codes[j + 16] << 4);
    }
}

fn q8_0(weights: &[f32; 32]) -> [u8; 34] {
    let scale = signed_absmax(weights).abs() / 127.0;
    let inverse = reciprocal(scale);
    let mut block = [0; 34];
    block[..2].copy_from_slice(&half(scale));
    block[2..].copy_from_slice(&weights.map(|weight| (weight * inverse).round() as i8 as u8));
    block
}

/// The codes reach -8 but only 7, so the scale's sign puts the extreme weight at -8.
fn q4_0(weights: &[f32; 32]) -> [u8; 18] {
    let scale = signed_absmax(weights) / -8.0;
    let inverse = reciprocal(scale);
    let mut block = [0; 18];
    block[..2].copy_from_slice(&half(scale));
    join_nibbles(weights.map(|weight| ((weight * inverse + 8.5) as u8).min(15)), &mut block[2..]);
    block
}

/// The exponent puts the extreme weight between 4 and 8.
fn mxfp4(weights: &[f32; 32]) -> [u8; 17] {
    /// Halfway between neighbouring doubled magnitudes.
    const BOUNDS: [f32; 7] = [0.5, 1.5, 2.5, 3.5, 5.0, 7.0, 10.0];
    let exponent = ((signed_absmax(weights).abs().to_bits() >> 23) as u8).saturating_sub(2);
    let scale = half_scale(exponent);
    let codes = weights.map(|weight| {
        let doubled = weight.abs() / scale;
        let index = BOUNDS.iter().filter(|&&bound| doubled > bound).count() as u8;
        if weight < 0.0 && index > 0 { index | 8 } else { index }
    });
    let mut block = [exponent; 17];
    join_nibbles(codes, &mut block[1..]);
    block
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synth;

    fn first_row(matrix: &Matrix) -> Vec<f32> {
        let mut row = vec![0.0; matrix.cols()];
        matrix.dequantize_row(0, &mut row);
        row
    }

    #[test]
    fn each_target_keeps_weights_within_its_resolution() {
        let matrix = synth::matrix(DType::F32, 1, 1024, 1.0, 7);
        let bounds = [0.0, 0.001, 0.004, 0.008, 0.22, 0.26];
        for ((dtype, _), bound) in ENCODERS.into_iter().zip(bounds) {
            let converted = first_row(&Encoder::new(dtype).unwrap().convert(&matrix));
            for (found, expected) in converted.iter().zip(first_row(&matrix)) {
                assert!((found - expected).abs() <= bound, "{dtype}: {found} for {expected}");
            }
        }
    }

    #[test]
    fn a_block_of_zeros_stays_zero() {
        let zeros = Matrix::from_f32(1, 32, &[0.0; 32]);
        for (dtype, _) in ENCODERS {
            assert_eq!(
                first_row(&Encoder::new(dtype).unwrap().convert(&zeros)),
                [0.0; 32],
                "{dtype}"
            );
        }
    }
}
