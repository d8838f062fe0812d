//! MXFP4: 32 E2M1 codes that share a power of two.

use super::split_nibbles;
use crate::DType;

/// Twice a code's value. The magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12, and bit 3 is the sign.
/// Arithmetic vectorises where a table would not.
#[inline(always)]
fn doubled(code: u8) -> i8 {
    let index = code & 7;
    let magnitude = (index + index.saturating_sub(4) + 2 * index.saturating_sub(6)) as i8;
    if code & 8 == 0 { magnitude } else { -magnitude }
}

/// Half of `2^(exponent - 127)`, which is finite for every byte.
#[inline(always)]
pub(crate) fn half_scale(exponent: u8) -> f32 {
    let exponent = u32::from(exponent);
    f32::from_bits(if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 })
}

/// Calls `write` for each block, with the next of `outputs`, the codes in weight order and the
/// exponent.
#[inline(always)]
fn each_block<Output>(
    dtype: DType,
    bytes: &[u8],
    exponents: &[u8],
    outputs: impl Iterator<Item = Output>,
    write: impl Fn(Output, [u8; 32], u8),
) {
    match dtype {
        DType::Mxfp4 => {
            for (block, output) in bytes.as_chunks::<17>().0.iter().zip(outputs) {
                write(output, split_nibbles(&block[1..]), block[0]);
            }
        }
        DType::Mxfp4Hf => {
            let blocks = bytes.as_chunks::<16>().0.iter().zip(exponents);
            for ((block, &exponent), output) in blocks.zip(outputs) {
                let mut codes = [0; 32];
                for (pair, &byte) in codes.as_chunks_mut::<2>().0.iter_mut().zip(block) {
                    let wide = u16::from(byte);
                    *pair = ((wide | (wide << 4)) & 0x0f0f).to_le_bytes();
                }
                write(output, codes, exponent);
            }
        }
        _ => panic!("{dtype} is not MXFP4"),
    }
}

/// Writes one code to each byte of `codes`, and one exponent for each block.
pub(crate) fn unpack(
    dtype: DType,
    bytes: &[u8],
    scales: &[u8],
    codes: &mut [u8],
    exponents: &mut [u8],
) {
    let outputs = codes.as_chunks_mut::<32>().0.iter_mut().zip(exponents);
    each_block(dtype, bytes, scales, outputs, |output, codes, exponent| {
        *output.0 = codes;
        *output.1 = exponent;
    });
}

pub(super) fn dequantize(dtype: DType, bytes: &[u8], scales: &[u8], out: &mut [f32]) {
    each_block(
        dtype,
        bytes,
        scales,
        out.as_chunks_mut::<32>().0.iter_mut(),
        |out, codes, exponent| {
            let scale = half_scale(exponent);
            for (weight, &code) in out.iter_mut().zip(&codes) {
                *weight = f32::from(doubled(code)) * scale;
            }
        },
    );
}
