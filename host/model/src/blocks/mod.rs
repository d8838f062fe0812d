//! The block codecs. They run over every weight of a model, so they work on fixed-size arrays,
//! which the compiler vectorises, and never allocate.

mod fp8;
mod grids;
mod integer;
pub mod low_bit;
mod mxfp4;

use half::f16;
use half::slice::HalfFloatSliceExt;

pub(crate) use self::integer::unpack as unpack_integers;
pub(crate) use self::mxfp4::{half_scale, unpack as unpack_mxfp4};
use crate::DType;

/// Weights that are unpacked on the stack at a time: a whole number of blocks of every type.
const RUN: usize = 256;

/// Decodes whole blocks. `exponents` is for [`DType::Mxfp4Hf`].
pub(crate) fn dequantize(dtype: DType, bytes: &[u8], exponents: &[u8], out: &mut [f32]) {
    match dtype {
        DType::F32 => {
            for (weight, bytes) in out.iter_mut().zip(bytes.as_chunks::<4>().0) {
                *weight = f32::from_le_bytes(*bytes);
            }
        }
        DType::BF16 => {
            for (weight, bytes) in out.iter_mut().zip(bytes.as_chunks::<2>().0) {
                *weight = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
            }
        }
        DType::F16 => dequantize_halves(bytes, out),
        DType::Mxfp4 | DType::Mxfp4Hf => mxfp4::dequantize(dtype, bytes, exponents, out),
        DType::Fp8 => fp8::dequantize(bytes, out),
        _ => dequantize_integers(dtype, bytes, out),
    }
}

/// Copies through a buffer, because the hardware conversion needs aligned input and a file may not
/// be aligned.
fn dequantize_halves(bytes: &[u8], out: &mut [f32]) {
    let mut aligned = [f16::ZERO; RUN];
    for (bytes, out) in bytes.chunks(2 * RUN).zip(out.chunks_mut(RUN)) {
        for (half, bytes) in aligned.iter_mut().zip(bytes.as_chunks::<2>().0) {
            *half = f16::from_le_bytes(*bytes);
        }
        aligned[..out.len()].convert_to_f32_slice(out);
    }
}

fn dequantize_integers(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    let (mut quants, mut scales, mut mins) = ([0; RUN], [0.0; RUN / 16], [0.0; RUN / 16]);
    let run_bytes = RUN / dtype.block_len() * dtype.block_bytes();
    for (bytes, out) in bytes.chunks(run_bytes).zip(out.chunks_mut(RUN)) {
        unpack_integers(dtype, bytes, &mut quants, &mut scales, &mut mins);
        let groups = out.as_chunks_mut::<16>().0.iter_mut().zip(quants.as_chunks::<16>().0);
        for ((out, quants), (scale, min)) in groups.zip(scales.iter().zip(&mins)) {
            for (weight, &quant) in out.iter_mut().zip(quants) {
                *weight = f32::from(quant) * scale + min;
            }
        }
    }
}

/// GGUF's order for 32 nibbles: byte `j` holds `j` below and `j + 16` above.
#[inline(always)]
fn split_nibbles(bytes: &[u8]) -> [u8; 32] {
    let mut codes = [0; 32];
    for (j, byte) in bytes[..16].iter().enumerate() {
        codes[j] = byte & 15;
        codes[j + 16] = byte >> 4;
    }
    codes
}
